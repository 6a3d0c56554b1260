//! `zcstore nbd`: a volume as a Network Block Device on a Unix socket.
//!
//! A request comes in through `client`, gets its `buffers`, goes to the disk in `worker`, and is
//! answered by `client` again. `export` runs them all on one thread, and `listener` and `handshake`
//! let clients in.

mod buffers;
mod client;
mod device;
mod export;
#[cfg(fuzzing)]
pub mod fuzzing;
mod handshake;
mod header;
mod listener;
mod mapper;
mod reply;
mod request;
mod worker;

use std::sync::Arc;

use clap::Args;
use zcstore_cli::stop_on_signal;
use zcstore_client::Options;
use zcstore_os::Waker;

use self::export::Export;
use self::listener::Listener;
use super::disk::ExportedDisk;
use super::flags::SocketFlags;
use super::health::HealthPage;
use super::polling;

const EXAMPLE: &str = "\
Example:
  # Export the volume, then fill it from a qcow2 image once the export is ready
  zcstore nbd --socket /tmp/disk.sock &
  qemu-img convert -n image.qcow2 'nbd+unix:///?socket=/tmp/disk.sock'";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLE)]
pub struct Flags {
    #[command(flatten)]
    export: SocketFlags,
}

pub fn run(Flags { export: flags }: &Flags) -> anyhow::Result<()> {
    let mut options = flags.common.start();
    // NBD clients lose their sockets with the export, so none outlives it.
    options.start_afresh = true;
    let health = Arc::new(HealthPage::default());
    flags.common.metrics.serve_page(health.clone())?;
    let disk = ExportedDisk::open(&options, flags.open_state(&options)?, &health)?;
    serve(flags, &options.connection, &disk).and(disk.close())
}

fn serve(flags: &SocketFlags, options: &Options, disk: &ExportedDisk) -> anyhow::Result<()> {
    let (stop, waker) = (stop_on_signal()?, Waker::new()?);
    let name = options.volume.as_deref().unwrap_or_default();
    let listener = Listener::new(flags.listen()?, name, options.control_timeout, waker.clone());
    let mut export = Export::new(disk, options.io_timeout, listener, waker, stop)?;
    disk.say_ready(&flags.socket);
    polling::run(&mut export)
}
