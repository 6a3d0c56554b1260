//! `zcstore vhost`: a volume as a vhost-user-blk device.
//!
//! It lends the guest's memory to a [`Disk`](zcstore_client::Disk), and only translates descriptors.
//! The main thread (`export`) answers the front end's messages (`device`). Each `worker` polls some
//! of the virtqueues: `virtqueue` takes a request off its `vring` and notes it in `inflight`,
//! `chain` and `request` parse it, and `memory` turns its addresses into segments.
//!
//! For a guest that may migrate, `hand_over` moves the claim, `bookmark` says where each queue has
//! stopped, and `dirty_log` reports the pages that have changed.

mod absence;
mod balloon;
mod bookmark;
mod chain;
mod config;
mod device;
mod dirty_log;
mod export;
mod frontend;
mod full_disk;
#[cfg(fuzzing)]
pub mod fuzzing;
mod hand_over;
mod inflight;
mod memory;
mod memory_table;
mod messages;
mod page;
mod request;
mod virtqueue;
mod vring;
mod worker;
mod workers;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::anyhow;
use clap::{Args, ValueEnum, value_parser};
use zcstore_cli::{CpuList, stop_on_signal_with};
use zcstore_client::{Cause, Disk, Error, Options};
use zcstore_client_flags::note_cpus;
use zcstore_os::Waker;

use self::absence::Absence;
use self::balloon::BalloonGuard;
use self::config::{DeviceConfig, Serial};
use self::export::Export;
use self::hand_over::HandOver;
use self::page::Page;
use self::worker::Shared;
use self::workers::Workers;
use super::disk::ExportedDisk;
use super::flags::SocketFlags;
use super::namesake;
use super::sector::SectorFlag;
use super::users::{Lifetime, Users};

const EXAMPLE: &str = "\
Example:
  # Export the volume, then start a guest on it once the export is ready
  zcstore vhost --target 127.0.0.1:7420 --socket /tmp/disk.sock &
  qemu-system-x86_64 -accel kvm -m 4G -machine q35,memory-backend=memory \\
    -object memory-backend-memfd,id=memory,size=4G,share=on \\
    -chardev socket,id=disk0,path=/tmp/disk.sock,reconnect=1 \\
    -device vhost-user-blk-pci,chardev=disk0

QEMU 9.2 and later take reconnect-ms=1000 in place of reconnect=1.";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLE)]
pub struct Flags {
    #[command(flatten)]
    export: SocketFlags,
    /// The most virtqueues that the guest may use, up to 256; QEMU asks for one for each vCPU by
    /// default
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u16).range(1..=256))]
    queues: u16,
    /// Run a worker thread pinned to each of these CPUs, as in 0,2-3; may be repeated (default: one
    /// unpinned worker)
    #[arg(long = "cpu", value_name = "N")]
    cpus: Vec<CpuList>,

    /// The disk's serial number as the guest sees it, of up to 20 ASCII characters (default: the
    /// start of the name that --volume gives, unless another volume's name starts the same)
    #[arg(long, value_name = "TEXT")]
    serial: Option<Serial>,

    /// On RDMA, serve a guest that has a balloon or virtio-mem device; it corrupts its data if it
    /// ever gives memory back
    #[arg(long)]
    allow_balloon: bool,

    /// Let the guest be migrated, saved and restored; give this flag on every host
    ///
    /// The export then starts without the claim. It has that only from a request of its guest until
    /// the guest is paused, reset or moved.
    #[arg(long, conflicts_with_all = ["shared", "take_over"])]
    migratable: bool,

    /// What becomes of a write that finds the volume's storage full
    #[arg(long, value_name = "WHAT", default_value = "wait")]
    when_full: WhenFull,

    #[command(flatten)]
    sector: SectorFlag,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum WhenFull {
    /// It waits until there is room
    Wait,
    /// The guest gets an I/O error
    Fail,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let mut options = flags.export.common.start_patient()?;
    options.stands_by = flags.migratable;
    note_cpus(&mut options.connection, CpuList::concat(&flags.cpus));
    zcstore_os::host::raise_descriptor_limit();
    let page = Arc::new(Page::default());
    flags.export.common.metrics.serve_page(page.clone())?;

    let (state, mut users) = flags.export.open_state(&options, Lifetime::OfProcess)?;
    // A guest that is running has its serial number already, and needs its disk back.
    if flags.serial.is_none() && !users.exist() {
        namesake::refuse(&options.connection, "--serial", Serial::shorten)
            .inspect_err(|_| state.remove_if_new())?;
    }
    let disk = ExportedDisk::open_for(users.exist(), options.clone(), state, &page.counters.health)
        .map_err(suggest_migratable)?;
    let served = serve(flags, &options.connection, &disk, &mut users, page);
    if users.exist() {
        log::info!("{} stays, for the guest's next export", disk.state_path().display());
        return served.and(disk.leave());
    }
    served.and(disk.close())
}

/// The target suggests a take-over, which would fence a guest that is about to move here.
fn suggest_migratable(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref().map(Error::cause) {
        Some(Cause::Claimed | Cause::Locked) => anyhow!(
            "{error}. If that writer's guest is to migrate here, do none of this, and give \
             --migratable on both hosts"
        ),
        _ => error,
    }
}

fn serve(
    flags: &Flags,
    options: &Options,
    disk: &ExportedDisk,
    users: &mut Users,
    page: Arc<Page>,
) -> anyhow::Result<()> {
    let stop = stop_on_signal_with(disk.loss_check())?;
    let volume = options.volume.as_deref().unwrap_or_default();
    let config = DeviceConfig {
        queues: flags.queues,
        logical_block_size: flags.sector.choose(disk.smallest_write())?,
        serial: flags.serial.unwrap_or_else(|| Serial::of_volume(volume)),
    };
    let socket = flags.export.listen()?;
    let shared = Shared {
        counters: page.counters.clone(),
        attention: Waker::new()?,
        waits_for_space: flags.when_full == WhenFull::Wait,
        has_postponed: false.into(),
    };
    let workers =
        Arc::new(Workers::start(disk, &CpuList::concat(&flags.cpus), shared.into(), stop.clone())?);
    let hand_over = flags.migratable.then(|| {
        Arc::new(HandOver::new(Disk::clone(disk), workers.clone(), options.control_timeout).into())
    });
    let absence = Absence::new(options.control_timeout);
    let balloons = BalloonGuard::new(disk, flags.allow_balloon);
    disk.say_ready(&flags.export.socket);
    Export {
        disk,
        socket,
        config,
        workers,
        page,
        stop,
        users,
        absence,
        balloons,
        hand_over,
        left_at: None,
    }
    .run()
}
