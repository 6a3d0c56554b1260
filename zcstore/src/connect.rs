//! The flags of the subcommands that are clients.

use std::time::Duration;

use clap::Args;
use zcstore_cli::{LogFlag, TransportFlags, Usage, units};
use zcstore_client::{Access, DiskOptions, Options};
use zcstore_client_flags::{ClientFlags, DIRECT_HEADING, needs_target};

const TRANSPORT: &str = "How data travels to and from the target";
const TRANSPORT_DETAILS: &str = "shm is shared memory on one machine, tcp works on any network, and \
    verbs is RDMA. With auto, the client uses RDMA if it is given a --device. Otherwise it uses shm \
    if the target runs as the same user on this machine, and tcp if not. doca needs a relay.";
const DEVICE: &str = "With --target, the RDMA device to use; without it, the DOCA device that leads \
    to a relay on a BlueField (a name, network interface or PCI address)";

#[derive(Debug, Args)]
#[command(mut_arg("transport", |flag| {
    let details = format!("{TRANSPORT}\n\n{TRANSPORT_DETAILS}");
    flag.help(TRANSPORT).long_help(details).help_heading(DIRECT_HEADING)
}))]
#[command(mut_arg("device", |flag| flag.help(DEVICE)))]
pub struct ConnectFlags {
    /// How long to wait for the relay or the target to appear, and for each step of connection
    /// set-up and teardown
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::positive_duration)]
    control_timeout: Duration,

    #[command(flatten)]
    pub log: LogFlag,

    #[command(flatten)]
    client: ClientFlags,

    // Otherwise the client's last heading would go on to all the flags that follow.
    #[command(flatten, next_help_heading = None::<&str>)]
    pub fabric: TransportFlags,
}

impl ConnectFlags {
    /// The library's options.
    pub fn options(&self) -> Result<Options, Usage> {
        let options = self.client.options(&self.fabric, self.control_timeout)?;
        if options.direct.is_none() && self.fabric.named().is_some() {
            return Err(needs_target("transport"));
        }
        Ok(options)
    }

    /// Starts the log of a command that soon ends, and returns the library's options.
    pub fn start(&self) -> Result<Options, Usage> {
        self.log.start_quietly();
        self.options()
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
    pub connect: ConnectFlags,
}

impl DiskFlags {
    /// Starts the log of a command that soon ends, and returns the library's options.
    pub fn start(&self, access: Access) -> Result<DiskOptions, Usage> {
        self.connect.log.start_quietly();
        self.options(access)
    }

    /// The library's options.
    pub fn options(&self, access: Access) -> Result<DiskOptions, Usage> {
        let mut options = DiskOptions::default();
        options.connection = self.connect.options()?;
        options.connection.access = access;
        options.reconnect_timeout = self.reconnect_timeout.unwrap_or(options.reconnect_timeout);
        Ok(options)
    }
}
