//! The flags of a client that needs no relay.

use std::path::PathBuf;

use clap::Args;
use zcstore_cli::{RdmaFlags, SecrecyFlag, TransportFlags, Usage, WriteModeFlag, read_key};
use zcstore_client::Direct;
use zcstore_protocol::control::{Secrecy, Transport};
use zcstore_transport::link::target_address;

use crate::given::GivenFlags;

/// Where `--help` lists these flags.
pub const DIRECT_HEADING: &str = "Without a relay";

/// The ids of the flags that say what a relay would otherwise be told.
const NEED_TARGET: [&str; 10] = [
    "tenant",
    "psk_file",
    "plaintext",
    "write_mode",
    "ib_port",
    "gid_index",
    "pkey",
    "mtu",
    "traffic_class",
    "service_level",
];

#[derive(Args, Debug)]
#[command(next_help_heading = DIRECT_HEADING)]
#[command(mut_arg("rdma_device", |flag| flag.hide(true)))]
#[command(mut_args(|flag| match flag.get_help_heading() {
    Some(RdmaFlags::HEADING) => flag.hide_short_help(true),
    _ => flag,
}))]
pub struct DirectFlags {
    /// Connect directly to the target at this address; repeat it for several targets, in order of
    /// preference
    #[arg(long, alias = "storage-server", value_name = "HOST:PORT", value_parser = target_address)]
    target: Vec<String>,

    /// Connect as this tenant of the target's configuration
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,

    /// Authenticate to the target with the pre-shared key in this file
    #[arg(long, value_name = "FILE")]
    psk_file: Option<PathBuf>,

    #[command(flatten)]
    secrecy: SecrecyFlag,

    #[command(flatten)]
    write_mode: WriteModeFlag,

    #[command(flatten)]
    rdma: RdmaFlags,
}

impl DirectFlags {
    /// `None` if the client uses a relay.
    pub fn options(
        &self,
        fabric: &TransportFlags,
        given: &GivenFlags,
    ) -> Result<Option<Direct>, Usage> {
        if given.has("rdma_device") {
            return Err(Usage::new("--rdma-device is for a relay on a BlueField; give --device"));
        }
        if self.target.is_empty() {
            return match NEED_TARGET.into_iter().find(|id| given.has(id)) {
                Some("tenant") => Err(Usage::new(
                    "--tenant needs --target; through a relay, give the tenant's channel as \
                     --command-channel-name",
                )),
                Some(id) => Err(needs_target(&id.replace('_', "-"))),
                None => Ok(None),
            };
        }
        if fabric.named() == Some(Transport::Doca) {
            return Err(Usage::new(
                "--transport doca needs a relay on the BlueField; leave out --target, or give \
                 --transport verbs",
            ));
        }
        if let Some((name, settings)) = self.tenant.as_ref().and_then(|text| text.split_once(','))
            && settings.contains('=')
        {
            return Err(Usage::new(format!(
                "only a relay's --tenant takes settings; give --tenant {name}, and its key as \
                 --psk-file FILE"
            )));
        }
        let mut direct = Direct::to(&self.target);
        direct.tenant.clone_from(&self.tenant);
        direct.key = self.psk_file.as_deref().map(read_key).transpose()?;
        direct.plaintext = self.secrecy.secrecy() == Secrecy::Waived;
        direct.fabric = self.rdma.fabric(fabric)?;
        direct.write_mode = self.write_mode.write_mode;
        Ok(Some(direct))
    }
}

/// The refusal of a flag that would be ignored by a client of a relay.
pub fn needs_target(flag: &str) -> Usage {
    Usage::new(format!("--{flag} needs --target; with a relay, give the flag to comch_to_rdma"))
}
