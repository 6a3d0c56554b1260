//! `zcstore ublk`: a volume as a block device of this machine.
//!
//! The kernel copies each request's data to or from a buffer that is lent to the
//! [`Disk`](zcstore_client::Disk), and a `worker` for each queue only translates the request. The main
//! thread (`export`) makes or recovers the device, and stops it. `name` ties a device to its export,
//! and `users` finds out whether it can be removed.

mod device;
mod export;
mod name;
mod request;
mod users;
mod worker;

use std::sync::Arc;

use anyhow::{Context, bail};
use clap::{Args, value_parser};
use zcstore_cli::{CpuList, say, say_ready, stop_on_signal};
use zcstore_ublk::{Device, DeviceId, Driver};

use self::export::{Export, Settings};
use self::name::Name;
use crate::exports::{Counters, ExportFlags, open_disk, ready_line, sector_size};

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
    /// requests, and exit
    #[arg(long, conflicts_with = "recover")]
    remove: bool,

    /// The number of device queues, each with its own worker thread (default: one for each CPU in
    /// --cpu, or else one)
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=256))]
    queues: Option<u16>,

    /// Pin the worker threads to these CPUs, as in 0,2-3; may be repeated
    #[arg(long = "cpu", value_name = "N")]
    cpus: Vec<CpuList>,

    /// The device's sector size: 512, 1024, 2048 or 4096
    #[arg(long, value_name = "SIZE", default_value = "512", value_parser = sector_size)]
    logical_block_size: u32,

    #[command(flatten)]
    export: ExportFlags,
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let mut options = flags.export.start_patient();
    let mut driver = Driver::open()?;
    let name =
        flags.name.clone().unwrap_or_else(|| Name::of_volume(options.connection.volume.as_deref()));
    let state =
        std::path::absolute(flags.export.state.clone().unwrap_or_else(|| name.state_path()))?;
    let _lock = name.lock()?;
    let left_behind = device::find_left_behind(&mut driver, &name, flags.id.map(DeviceId))?;
    if flags.remove {
        let device = left_behind.with_context(|| {
            format!("no export called '{name}' has left a device behind; check --name")
        })?;
        device::remove(&mut driver, &device)?;
        say(format_args!("removed {}", device.id.path().display()));
        return Ok(());
    }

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
        Some(device) if state.metadata().map_or(true, |it| it.len() == 0) => {
            bail!("{}: its state file {} has gone", advise(device), state.display())
        }
        Some(_) => {}
        None => options.start_afresh = true,
    }
    let counters = Arc::new(Counters::default());
    flags.export.metrics.serve_page(counters.clone())?;
    let disk = open_disk(&options, &state)
        .map_err(|error| left_behind.iter().fold(error, |error, it| error.context(advise(it))))?;
    let _shown = counters.health.show(&disk);

    let cpus = CpuList::concat(&flags.cpus);
    let settings = Settings {
        name: &name,
        id: flags.id.map(DeviceId),
        queues: flags.queues.unwrap_or(cpus.len().max(1) as u16),
        cpus: &cpus,
        logical_block_size: flags.logical_block_size,
    };
    let stop = stop_on_signal()?;
    let export = Export::start(driver, disk.clone(), &settings, left_behind, &counters)?;
    say_ready(ready_line(&export.id().path(), &disk));
    export.run(&stop)
}
