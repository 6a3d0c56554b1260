//! The flags with which the two ends choose and tune an RDMA device.

use anyhow::Context;
use clap::{Args, value_parser};
use zcstore_protocol::control::Transport;
use zcstore_transport::Fabric;
use zcstore_transport::verbs::{Nic, Options};
use zcstore_verbs::Mtu;

use crate::{CommonFlags, TransportFlags, Usage, units};

/// Why `doca` cannot be used in a build without that feature.
pub const NO_DOCA: &str = "this build has no DOCA back end, which --transport doca and --representor \
    need; install the DOCA SDK and build with `cargo build --release --workspace --features doca`";

/// The RDMA flags of both servers, and of a direct client.
#[derive(Args, Debug, Default, PartialEq)]
#[command(next_help_heading = Self::HEADING)]
pub struct RdmaFlags {
    /// The device to use for RDMA, if it differs from --device, as on a BlueField relay
    #[arg(long, value_name = "DEVICE")]
    pub(crate) rdma_device: Option<String>,

    /// The RDMA device's port to use (default: the first active port)
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..))]
    pub(crate) ib_port: Option<u8>,

    /// The index of the local RDMA address (GID) to use, as `zcstore doctor` lists it (default: the
    /// best match for the peer's address)
    #[arg(long, value_name = "N")]
    pub(crate) gid_index: Option<u8>,

    /// The InfiniBand partition key, such as 0x8001; give both ends the same key
    /// (default: the first in the port's table)
    #[arg(long, value_name = "KEY", value_parser = pkey)]
    pub(crate) pkey: Option<u16>,

    /// The largest RDMA path MTU to use: 256, 512, 1024, 2048 or 4096 (default: the port's MTU)
    #[arg(long, value_name = "BYTES", value_parser = mtu)]
    pub(crate) mtu: Option<Mtu>,

    /// The traffic class of outgoing packets: DSCP × 4, plus the ECN bits (default: 0)
    #[arg(long, value_name = "0-255")]
    pub(crate) traffic_class: Option<u8>,

    /// The service level of outgoing packets, which selects their virtual lane or VLAN priority
    /// (default: 0)
    #[arg(long, value_name = "0-15", value_parser = value_parser!(u8).range(..=15))]
    pub(crate) service_level: Option<u8>,
}

impl RdmaFlags {
    /// Where `--help` lists them.
    pub const HEADING: &str = "RDMA options";

    /// Refuses flags that contradict each other, without opening a device.
    pub fn check(&self, common: &CommonFlags) -> anyhow::Result<()> {
        if cfg!(feature = "doca") && common.fabric.named() == Some(Transport::Doca) {
            return Ok(());
        }
        Ok(self.fabric(&common.fabric).map(drop)?)
    }

    /// The one that is named for RDMA, if any.
    pub(crate) fn device<'a>(&'a self, flags: &'a TransportFlags) -> Option<&'a String> {
        self.rdma_device.as_ref().or(flags.device.as_ref())
    }

    /// What the flags mean, once `doca` has been ruled out.
    pub fn fabric(&self, flags: &TransportFlags) -> Result<Fabric, Usage> {
        match (flags.named(), self.device(flags)) {
            (Some(Transport::Doca), _) => Err(Usage::new(NO_DOCA)),
            (Some(Transport::Verbs), device) | (None, device @ Some(_)) => {
                let mut options = Options::default();
                (options.device, options.port) = (device.cloned(), self.ib_port);
                (options.gid_index, options.pkey) = (self.gid_index, self.pkey);
                options.mtu = self.mtu;
                options.traffic_class = self.traffic_class.unwrap_or(0);
                options.service_level = self.service_level.unwrap_or(0);
                Ok(Fabric::Verbs(options))
            }
            (Some(transport), Some(device)) => Err(Usage::new(format!(
                "--transport {transport} would not use the device {device}; leave one of them out"
            ))),
            (_, None) if *self != Self::default() => {
                Err(Usage::new("the RDMA options need --device, or --transport verbs"))
            }
            (Some(Transport::Shm), None) => Ok(Fabric::Shm),
            (Some(Transport::Tcp), None) => Ok(Fabric::Tcp),
            (None, None) => Ok(Fabric::Auto),
        }
    }

    /// Opens the device, if the flags mean `verbs`.
    pub fn open(&self, common: &CommonFlags) -> anyhow::Result<Option<Nic>> {
        let Fabric::Verbs(options) = self.fabric(&common.fabric)? else { return Ok(None) };
        Nic::open(options, &common.cpus()).map(Some).context("cannot use verbs")
    }
}

fn mtu(text: &str) -> Result<Mtu, String> {
    let mtu = units::size(text).ok().and_then(|bytes| Mtu::from_bytes(bytes.try_into().ok()?));
    mtu.ok_or("an RDMA MTU is 256, 512, 1024, 2048 or 4096; a 1500-byte link carries 1024".into())
}

/// Without its `0x`, a key such as 8001 could be meant in either base.
fn pkey(text: &str) -> Result<u16, &'static str> {
    let key = text
        .to_ascii_lowercase()
        .strip_prefix("0x")
        .and_then(|it| u16::from_str_radix(it, 16).ok());
    key.ok_or("a partition key is up to four hexadecimal digits after 0x, such as 0x8001")
}
