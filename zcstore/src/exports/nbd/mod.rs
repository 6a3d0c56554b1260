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
use zcstore_cli::stop_on_signal_with;
use zcstore_client::Options;
use zcstore_os::Waker;

use self::export::Export;
use self::listener::Listener;
use super::disk::ExportedDisk;
use super::flags::SocketFlags;
use super::health::HealthPage;
use super::polling;
use super::users::{Lifetime, Users};

const EXAMPLE: &str = "\
Example:
  # Export the volume, then fill it from a qcow2 image once the export is ready
  zcstore nbd --target 127.0.0.1:7420 --socket /tmp/disk.sock &
  qemu-img convert -n image.qcow2 'nbd+unix:///?socket=/tmp/disk.sock'";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLE)]
pub struct Flags {
    #[command(flatten)]
    export: SocketFlags,
}

pub fn run(Flags { export: flags }: &Flags) -> anyhow::Result<()> {
    let options = flags.common.start()?;
    let health = Arc::new(HealthPage::default());
    flags.common.metrics.serve_page(health.clone())?;
    let (state, mut users) = flags.open_state(&options, Lifetime::Unknown)?;
    let disk = ExportedDisk::open_for(users.exist(), options.clone(), state, &health)?;
    let served = serve(flags, &options.connection, &disk, &mut users);
    if users.exist() {
        log::info!("{} stays, since a client may reconnect", disk.state_path().display());
        return served.and(disk.suspend());
    }
    served.and(disk.close())
}

fn serve(
    flags: &SocketFlags,
    options: &Options,
    disk: &ExportedDisk,
    users: &mut Users,
) -> anyhow::Result<()> {
    let (stop, waker) = (stop_on_signal_with(disk.loss_check())?, Waker::new()?);
    let name = options.volume.as_deref().unwrap_or_default();
    let listener = Listener::new(flags.listen()?, name, options.control_timeout, waker.clone());
    let mut export = Export::new(disk, users, options.io_timeout, listener, waker, stop)?;
    disk.say_ready(&flags.socket);
    polling::run(&mut export)
}
