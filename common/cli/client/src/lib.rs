//! The flags of every client. They are apart from the other flags, so that no server links the
//! client library.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod direct;
mod given;

use std::time::Duration;

use clap::Args;
use zcstore_cli::{ChannelFlag, TransportFlags, Usage, units};
use zcstore_client::{Error, Options};

use crate::direct::DirectFlags;
pub use crate::direct::{DIRECT_HEADING, needs_target};
use crate::given::GivenFlags;

/// Which volume to use, and how to reach it.
#[derive(Args, Debug)]
pub struct ClientFlags {
    #[command(flatten)]
    given: GivenFlags,

    /// The volume to use: NAME, POOL/NAME or POOL/NAME@SNAPSHOT (default: the tenant's only volume)
    #[arg(long, value_name = "NAME")]
    volume: Option<String>,

    /// Treat the connection as lost if requests are in flight and the relay or the target sends
    /// nothing for this long
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = units::positive_duration)]
    io_timeout: Duration,

    #[command(flatten, next_help_heading = "Through a relay")]
    channel: ChannelFlag,

    /// Also trust a relay that runs as this user
    ///
    /// A client gives its relay access to its I/O buffers. Without this flag, the client trusts
    /// only a relay that runs as the client's own user, as root or as the user zcstore.
    #[arg(long, value_name = "USER")]
    relay_user: Option<String>,

    #[command(flatten)]
    direct: DirectFlags,
}

impl ClientFlags {
    /// The library's options for them.
    pub fn options(
        &self,
        fabric: &TransportFlags,
        control_timeout: Duration,
    ) -> Result<Options, Usage> {
        let mut options = Options::default();
        options.volume.clone_from(&self.volume);
        options.io_timeout = self.io_timeout;
        options.control_timeout = control_timeout;
        options.direct = self.direct.options(fabric, &self.given)?;
        if options.direct.is_none() {
            options.channel = self.channel.name.to_string();
            options.relay_user.clone_from(&self.relay_user);
            options.device.clone_from(&fabric.device);
        } else if self.given.has("channel") {
            return Err(Usage::new(
                "--command-channel-name names a relay's channel, and --target uses no relay; leave \
                 it out, and name a tenant with --tenant",
            ));
        } else if self.relay_user.is_some() {
            return Err(Usage::new("--target uses no relay; leave out --relay-user"));
        }
        Ok(options)
    }
}

/// Tells a direct client's RDMA device where the queues will be polled.
pub fn note_cpus(options: &mut Options, cpus: Vec<usize>) {
    if let Some(direct) = &mut options.direct {
        direct.cpus = cpus;
    }
}

/// An argument that the library refuses came from a flag.
pub fn blame_flags(error: Error) -> anyhow::Error {
    match error {
        Error::Invalid(what) => Usage::new(what).into(),
        error => error.into(),
    }
}
