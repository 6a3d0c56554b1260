//! The three exports, and what they share: their flags, their disk and their metrics.
//!
//! An export only translates its protocol into calls on a [`Disk`]. Each has these files, beside
//! those that its protocol needs:
//!
//! | File | Job |
//! |---|---|
//! | `mod` | the flags, and starting up |
//! | `export` | the main thread, and stopping |
//! | `device` | the disk as its user sees it |
//! | `request` | one request of the protocol |
//! | `worker` | the data path, from requests to the disk's queue and back |

pub mod nbd;
pub mod ublk;
pub mod vhost;

mod counters;
mod health;
mod socket;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use zcstore_cli::{MetricsFlags, prepare_for_writeback, units};
use zcstore_client::{Access, Disk, DiskOptions, Request, StateFile};
use zcstore_client_flags::blame_flags;

pub use self::counters::{Counters, Recorder};
pub use self::health::HealthPage;
pub use self::socket::SocketFlags;
use crate::connect::DiskFlags;

/// How long an export that is stopping waits for its last flush.
const FLUSH_TIME: Duration = Duration::from_millis(600);

#[derive(Debug, Args)]
pub struct ExportFlags {
    /// Export the volume read-only; other clients can still write it
    #[arg(long, conflicts_with = "shared")]
    read_only: bool,

    /// Let other clients write the volume too; mounting an ordinary file system twice destroys it
    #[arg(long)]
    shared: bool,

    /// Disconnect any client that is writing the volume, and become its only writer
    ///
    /// Use this flag to replace a client that has hung. Do not leave it in a service's
    /// configuration, where every start would take the volume from whoever has it.
    #[arg(long, conflicts_with_all = ["read_only", "shared"])]
    take_over: bool,

    /// The file in which the export keeps its identity, so that it can resume after a restart
    /// (default: the socket's path plus .state; for ublk, /run/zcstore-ublk/NAME.state)
    #[arg(long, value_name = "FILE")]
    pub state: Option<PathBuf>,

    #[command(flatten)]
    disk: DiskFlags,

    #[command(flatten)]
    pub metrics: MetricsFlags,
}

impl ExportFlags {
    /// Starts the log, and returns the library's options.
    pub fn start(&self) -> DiskOptions {
        let access = match (self.read_only, self.shared) {
            (true, _) => Access::ReadOnly,
            (false, true) => Access::ReadWrite,
            (false, false) => Access::Exclusive,
        };
        let mut options = self.disk.start(access);
        options.take_over = self.take_over;
        prepare_for_writeback();
        options
    }

    /// The same for an export under a kernel, which takes an error far worse than a wait.
    pub fn start_patient(&self) -> DiskOptions {
        let mut options = self.start();
        options.reconnect_timeout = self.disk.reconnect_timeout.unwrap_or(Duration::MAX);
        options
    }
}

pub fn open_disk(options: &DiskOptions, state: &Path) -> anyhow::Result<Disk> {
    let disk = match StateFile::open(state) {
        Ok(state) => Disk::open_with_state(options, state),
        // It may bear the locks that keep a running guest's memory safe.
        Err(error) if !options.start_afresh && state.exists() => Err(error),
        Err(error) => {
            log::warn!(
                "{error}. Running without a state file: after a restart, this export will be a new client"
            );
            Disk::open(options)
        }
    };
    disk.map_err(blame_flags)
}

/// What an export prints once it serves at `path`.
pub fn ready_line(path: &Path, disk: &Disk) -> String {
    let geometry = disk.geometry();
    let kind = if geometry.read_only { "read-only" } else { "writable" };
    format!("ready on {}, {} bytes, {kind}", path.display(), geometry.capacity)
}

/// Closes a disk that nothing uses any more, once its changes are safe.
pub fn flush_and_close(disk: Disk) -> anyhow::Result<()> {
    let flush = || -> anyhow::Result<()> {
        let (mut queue, mut completions) = (disk.open_queue(1)?, Vec::new());
        queue.submit(Request::flush())?;
        queue.wait(&mut completions, FLUSH_TIME);
        Ok(completions.pop().context("the volume does not answer")?.result?)
    };
    if !disk.is_flushed() {
        flush().context("some changes have not been flushed")?;
    }
    disk.close().unwrap_or_else(|error| log::warn!("{error}"));
    Ok(())
}

/// Parses `--logical-block-size`.
pub fn sector_size(text: &str) -> Result<u32, String> {
    match units::size(text)? {
        size @ (512 | 1024 | 2048 | 4096) => Ok(size as u32),
        _ => Err("a logical block has 512, 1024, 2048 or 4096 bytes".into()),
    }
}
