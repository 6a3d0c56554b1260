//! `zcstore nbd`: a volume as a Network Block Device on a Unix socket.
//!
//! It only translates: reconnecting, ordering and partial blocks are the [`Disk`]'s. A request comes
//! in through `client`, gets its buffers in `job`, goes to the disk in `engine`, and is answered by
//! `client` again. `export` is the loop that runs them, and `listener` and `handshake` let clients
//! in.

mod client;
mod engine;
mod export;
#[cfg(fuzzing)]
pub mod fuzzing;
mod handshake;
mod job;
mod listener;
mod pool;
mod wire;

use std::path::PathBuf;

use clap::Args;
use zcstore_cli::{blame_flags, say_ready, stop_on_signal};
use zcstore_client::{Access, Disk, DiskOptions, Error, StateFile};
use zcstore_os::Waker;

use self::export::Export;
use self::listener::Listener;
use crate::connect::DiskFlags;

#[derive(Debug, Args)]
pub struct Flags {
    /// The Unix socket to listen on
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,

    /// Refuse every change, and claim nothing
    #[arg(long, conflicts_with = "shared")]
    read_only: bool,

    /// Let others write the volume too; two mounts of one ordinary file system destroy it
    #[arg(long)]
    shared: bool,

    /// Fence the volume's present writer, and claim the volume
    #[arg(long, conflicts_with_all = ["read_only", "shared"])]
    take_over: bool,

    /// Where to keep what makes a restarted export the same client [default: the socket's path
    /// with .state added]
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,

    #[command(flatten)]
    disk: DiskFlags,
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let access = match (flags.read_only, flags.shared) {
        (true, _) => Access::ReadOnly,
        (false, true) => Access::ReadWrite,
        (false, false) => Access::Exclusive,
    };
    let mut options = flags.disk.start(access);
    // NBD clients lose their sockets with the export, so none outlives it.
    (options.take_over, options.start_afresh) = (flags.take_over, true);
    Listener::check_free(&flags.socket)?;
    let disk = open_disk(flags, &options).map_err(blame_flags)?;
    let (geometry, options) = (disk.geometry(), options.connection);
    let kind = if geometry.read_only { "read-only" } else { "writable" };
    let ready = format!("ready on {}, {} bytes, {kind}", flags.socket.display(), geometry.capacity);

    let (waker, stop) = (Waker::new()?, stop_on_signal()?);
    let name = options.volume.unwrap_or_default();
    let listener =
        match Listener::open(&flags.socket, &name, options.control_timeout, waker.clone()) {
            Ok(listener) => listener,
            Err(error) => {
                // This removes a state file that nothing needs.
                let _ = disk.close();
                return Err(error);
            }
        };
    let export = Export::new(disk, options.io_timeout, listener, waker, stop)?;
    say_ready(ready);
    export.run()
}

fn open_disk(flags: &Flags, options: &DiskOptions) -> Result<Disk, Error> {
    let beside_socket = || {
        let mut name = flags.socket.clone().into_os_string();
        name.push(".state");
        name.into()
    };
    match StateFile::open(flags.state.clone().unwrap_or_else(beside_socket)) {
        Ok(state) => Disk::open_with_state(options, state),
        Err(error) => {
            log::warn!(
                "{error}. Running without a state file: after a restart, this export will be a new client"
            );
            Disk::open(options)
        }
    }
}
