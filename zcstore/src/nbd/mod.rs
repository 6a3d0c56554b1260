//! `zcstore nbd`: a volume as a Network Block Device on a Unix socket.
//!
//! A request comes in through `client.rs`, is cut up by `job.rs`, goes through the volume in
//! `engine.rs`, and is answered by `client.rs` again. `export.rs` is the loop that turns them.
//! `door.rs` and `handshake.rs` let clients in, and `backend.rs` keeps the connection alive.

mod backend;
mod client;
mod door;
mod engine;
mod export;
#[cfg(fuzzing)]
pub mod fuzzing;
mod handshake;
mod job;
mod pool;
mod recovery;
mod wire;

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use zcstore_cli::{say_ready, stop_on_signal, units};
use zcstore_client::Access;
use zcstore_os::Waker;

use self::door::Door;
use self::export::Export;
use self::handshake::Offer;
use crate::connect::ConnectFlags;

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

    /// How long requests wait for a relay or target that has been lost
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = units::duration)]
    reconnect_timeout: Duration,

    #[command(flatten)]
    connect: ConnectFlags,
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let access = match (flags.read_only, flags.shared) {
        (true, _) => Access::ReadOnly,
        (false, true) => Access::ReadWrite,
        (false, false) => Access::Exclusive,
    };
    let (connection, options) = flags.connect.open(access)?;
    let offer = Offer::new(options.volume.unwrap_or_default(), connection.geometry());
    let kind = if offer.read_only { "read-only" } else { "writable" };
    let ready = format!("ready on {}, {} bytes, {kind}", flags.socket.display(), offer.capacity);

    let (waker, stop) = (Waker::new()?, stop_on_signal()?);
    let door = Door::open(&flags.socket, offer, options.control_timeout, waker.clone())?;
    let export =
        Export::new(connection, flags.reconnect_timeout, options.io_timeout, door, waker, stop)?;
    say_ready(ready);
    export.run()
}
