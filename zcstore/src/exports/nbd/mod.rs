//! `zcstore nbd`: a volume as a Network Block Device on a Unix socket.
//!
//! A request comes in through `client`, gets its buffers in `job`, goes to the disk in `worker`, and
//! is answered by `client` again. `export` runs them all on one thread, and `listener` and
//! `handshake` let clients in.

mod client;
mod device;
mod export;
#[cfg(fuzzing)]
pub mod fuzzing;
mod handshake;
mod job;
mod listener;
mod mapper;
mod pool;
mod reply;
mod request;
mod worker;

use std::sync::Arc;

use clap::Args;
use zcstore_cli::{say_ready, stop_on_signal};
use zcstore_os::Waker;

use self::export::Export;
use self::listener::Listener;
use crate::exports::{HealthPage, SocketFlags, ready_line};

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
    let (disk, socket) = flags.open(&options)?;
    let _shown = health.show(&disk);
    let (ready, options) = (ready_line(&flags.socket, &disk), options.connection);
    let (waker, stop) = (Waker::new()?, stop_on_signal()?);
    let name = options.volume.clone().unwrap_or_default();
    let listener = Listener::new(socket, &name, options.control_timeout, waker.clone());
    let export = Export::new(disk, &options, listener, waker, stop)?;
    say_ready(ready);
    export.run()
}
