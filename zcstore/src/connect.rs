//! The flags of the subcommands that are clients.

use std::time::Duration;

use clap::Args;
use zcstore_cli::{LogFlag, TransportFlags, Usage, units};
use zcstore_client::{Access, DiskOptions, Options};
use zcstore_client_flags::ClientFlags;

#[derive(Debug, Args)]
pub struct ConnectFlags {
    #[command(flatten)]
    client: ClientFlags,

    #[command(flatten)]
    pub fabric: TransportFlags,

    /// How long to wait for the relay to appear, and for each step of connection set-up and
    /// teardown
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::positive_duration)]
    control_timeout: Duration,

    #[command(flatten)]
    log: LogFlag,
}

impl ConnectFlags {
    /// Starts the log, and returns the library's options.
    pub fn start(&self) -> Result<Options, Usage> {
        self.log.start();
        self.client.options(&self.fabric, self.control_timeout)
    }
}

/// The flags of the subcommands that outlast a lost relay or target.
#[derive(Debug, Args)]
pub struct DiskFlags {
    /// How long to hold requests while the relay or the target is unreachable, before failing them
    /// (default: 60s; no limit for vhost and ublk)
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub reconnect_timeout: Option<Duration>,

    #[command(flatten)]
    connect: ConnectFlags,
}

impl DiskFlags {
    /// Starts the log, and returns the library's options.
    pub fn start(&self, access: Access) -> Result<DiskOptions, Usage> {
        let mut options = DiskOptions::default();
        options.connection = self.connect.start()?;
        options.connection.access = access;
        options.reconnect_timeout = self.reconnect_timeout.unwrap_or(options.reconnect_timeout);
        Ok(options)
    }
}
