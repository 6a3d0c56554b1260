//! `zcstore ublk`: a volume as a block device of this machine.
//!
//! The kernel copies each request's data to or from a buffer that is lent to the
//! [`Disk`](zcstore_client::Disk), and a `worker` for each queue only translates the request. The main
//! thread (`export`) makes or recovers the device, and stops it. `name` ties a device to its export,
//! and `in_use` finds out whether it can be removed.

mod device;
mod export;
mod in_use;
mod name;
mod request;
mod worker;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use clap::{Args, value_parser};
use zcstore_cli::{CpuList, say, stop_on_signal_with};
use zcstore_client::{Cause, DiskOptions, Error};
use zcstore_client_flags::note_cpus;
use zcstore_ublk::{Device, DeviceId, Driver};

use self::export::{Export, Settings};
use self::name::Name;
use super::counters::Counters;
use super::disk::{ExportedDisk, MAY_STAY_CLAIMED};
use super::flags::ExportFlags;
use super::health::HealthPage;
use super::namesake;
use super::sector::{self, SectorFlag};
use super::state::{State, holds_state};

const EXAMPLES: &str = "\
Examples:
  # Make the volume data a block device
  sudo modprobe ublk_drv
  sudo zcstore ublk --volume data

  # Restart an export that was killed, while its device stays mounted
  sudo zcstore ublk --volume data --recover";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// The name that tells this export from others on the machine (default: the name that --volume
    /// gives, or else "default")
    ///
    /// With the udev rule from zcstore's package, the device also appears as
    /// /dev/disk/by-id/zcstore-NAME.
    #[arg(id = "device_name", long = "name", value_name = "NAME")]
    name: Option<Name>,

    /// The device's number, the N in /dev/ublkbN (default: the lowest free number)
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..1 << 20))]
    id: Option<u32>,

    /// Resume serving the device that an earlier export of this name left behind, or create a new
    /// device if there is none
    ///
    /// When an export is killed, or is stopped while its device is in use, the device stays and the
    /// kernel holds its requests.
    #[arg(long)]
    recover: bool,

    /// Remove the device that an earlier export of this name left behind, fail its waiting
    /// requests, release that export's claim, and exit
    #[arg(long, conflicts_with = "recover")]
    remove: bool,

    /// The number of device queues, each with its own worker thread (default: one for each CPU in
    /// --cpu, or else one)
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=256))]
    queues: Option<u16>,

    /// Pin the worker threads to these CPUs, as in 0,2-3; may be repeated
    #[arg(long = "cpu", value_name = "N")]
    cpus: Vec<CpuList>,

    #[command(flatten)]
    sector: SectorFlag,

    #[command(flatten)]
    export: ExportFlags,
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let mut options = flags.export.start_patient()?;
    note_cpus(&mut options.connection, CpuList::concat(&flags.cpus));
    let mut driver = Driver::open()?;
    let name =
        flags.name.clone().unwrap_or_else(|| Name::of_volume(options.connection.volume.as_deref()));
    let _lock = name.lock()?;
    let left_behind = device::find_left_behind(&mut driver, &name, flags.id.map(DeviceId))?;
    let state_path = |options: &DiskOptions| {
        let file_name = format!("ublk-{name}.state");
        flags.export.state.in_state_folder(&file_name, &name.volatile_state_path(), options)
    };
    if flags.remove {
        if let Some(device) = &left_behind {
            device::remove(&mut driver, device)?;
            say(format_args!("removed {}", device.id.path().display()));
        }
        let had_state = state_path(&options).and_then(|path| release(path, options)).map_err(|error| {
            anyhow!("{error:#}; unless --remove is repeated with the export's own flags, {MAY_STAY_CLAIMED}")
        })?;
        ensure!(
            left_behind.is_some() || had_state,
            "no export called '{name}' has left a device behind; check --name"
        );
        return Ok(());
    }
    if flags.name.is_none() && left_behind.is_none() {
        let shorten = |volume: &str| Name::of_volume(Some(volume)).to_string();
        namesake::refuse(&options.connection, "--name", shorten)?;
    }

    let state = state_path(&options)?;
    let advise = |device: &Device| {
        format!(
            "{} still waits for the export '{name}'; to give it up, run `zcstore ublk --remove --name {name}`",
            device.id.path().display()
        )
    };
    match &left_behind {
        Some(device) if !flags.recover => {
            bail!("{}. To go on serving it, add --recover", advise(device))
        }
        // A new client could not tell whether this is still the volume that is mounted.
        Some(device) if !holds_state(&state) => {
            bail!("{}: its state file {} has gone", advise(device), state.display())
        }
        _ => {}
    }
    let counters = Arc::new(Counters::default());
    flags.export.metrics.serve_page(counters.clone())?;
    let (state, health) = (State::open(state), &counters.health);
    let disk = match &left_behind {
        Some(device) => state
            .and_then(|state| ExportedDisk::open(&options, state, health))
            .with_context(|| advise(device))?,
        None => ExportedDisk::open_for(false, options, state?, health)?,
    };
    let served = serve(flags, &name, &disk, &mut driver, left_behind, &counters);
    served.and(if device::has_live_device(&mut driver, &name) {
        disk.leave()
    } else {
        disk.close()
    })
}

fn serve(
    flags: &Flags,
    name: &Name,
    disk: &ExportedDisk,
    driver: &mut Driver,
    left_behind: Option<Device>,
    counters: &Arc<Counters>,
) -> anyhow::Result<()> {
    let check_loss = disk.loss_check();
    let stop = stop_on_signal_with(|| {
        check_loss()?;
        bail!("the device may be left behind; remove it with --remove")
    })?;
    let logical_block_size = match left_behind {
        Some(device) => {
            let size = driver.limits(device.id)?.logical_block_size;
            sector::check(size, disk.smallest_write(), "give the device up with --remove")?;
            size
        }
        None => flags.sector.choose(disk.smallest_write())?,
    };
    let cpus = CpuList::concat(&flags.cpus);
    let settings = Settings {
        name,
        id: flags.id.map(DeviceId),
        queues: flags.queues.unwrap_or(cpus.len().max(1) as u16),
        cpus: &cpus,
        logical_block_size,
    };
    let export = Export::start(driver, disk, &settings, left_behind, counters)?;
    disk.say_ready(&export.id().path());
    export.run(&stop)
}

/// Ends the client in the state file as a clean stop would have. Returns whether there was one.
fn release(state: PathBuf, mut options: DiskOptions) -> anyhow::Result<bool> {
    use Cause::{Claimed, Evicted, OtherVolume, OtherWriter, Rebooted, Superseded, TakenOver};
    if !holds_state(&state) {
        return Ok(false);
    }
    options.take_over = false;
    let error = match ExportedDisk::open(&options, State::open(state)?, &HealthPage::default()) {
        Ok(disk) => return disk.close().map(|()| true),
        Err(error) => error,
    };
    match error.downcast_ref().map(Error::cause) {
        Some(Claimed | Evicted | OtherVolume | OtherWriter | Rebooted | Superseded | TakenOver) => {
            log::info!("the export has no claim left to release: {error}");
            Ok(true)
        }
        _ => Err(error),
    }
}
