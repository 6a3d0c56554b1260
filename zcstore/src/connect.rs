//! The flags of the subcommands that are clients.

use std::time::Duration;

use clap::Args;
use zcstore_cli::{ClientFlags, LogFlag, blame_flags, units};
use zcstore_client::{Access, Connection, Error, Options, Peer};

/// The claim of a program that was killed a moment ago lasts until the kernel has cleared it away.
const CLAIM_RETRIES: usize = 10;
const CLAIM_RETRY_INTERVAL: Duration = Duration::from_millis(150);

#[derive(Debug, Args)]
pub struct ConnectFlags {
    #[command(flatten)]
    client: ClientFlags,

    /// A BlueField's host function, to use DOCA Comch as the channel
    #[arg(short, long)]
    device: Option<String>,

    /// How long to wait for the relay, and for each step of set-up and teardown
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::positive_duration)]
    control_timeout: Duration,

    #[command(flatten)]
    log: LogFlag,
}

impl ConnectFlags {
    /// Starts the log, and returns the library's options.
    pub fn start(&self) -> Options {
        self.log.start();
        self.client.options(self.device.as_deref(), self.control_timeout)
    }

    /// The same, and connects.
    pub fn open(&self, access: Access) -> anyhow::Result<(Connection, Options)> {
        let mut options = self.start();
        options.access = access;
        Ok((connect(&options).map_err(blame_flags)?, options))
    }
}

fn connect(options: &Options) -> Result<Connection, Error> {
    let retries = if options.access == Access::Exclusive { CLAIM_RETRIES } else { 0 };
    for _ in 0..retries {
        match Connection::open(options) {
            Err(Error::Ended { peer: Peer::Target, .. }) => {
                std::thread::sleep(CLAIM_RETRY_INTERVAL)
            }
            outcome => return outcome,
        }
    }
    Connection::open(options)
}
