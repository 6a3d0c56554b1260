//! The flags of a client that needs no relay.

use std::path::PathBuf;

use clap::Args;
use zcstore_cli::{RdmaFlags, SecrecyFlag, TransportFlags, Usage, WriteModeFlag, read_key};
use zcstore_client::Direct;
use zcstore_protocol::control::Secrecy;
use zcstore_transport::link::target_address;

#[derive(Args, Debug)]
#[command(next_help_heading = "Direct connection")]
pub struct DirectFlags {
    /// Connect straight to this target, with no relay; repeat it in order of preference
    #[arg(long, value_name = "HOST:PORT", value_parser = target_address)]
    target: Vec<String>,

    /// Which tenant of the target to be (default: the default tenant)
    #[arg(long, value_name = "NAME", requires = "target")]
    tenant: Option<String>,

    /// The file with the pre-shared key that the target knows this client by
    #[arg(long, value_name = "FILE", requires = "target")]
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
    pub fn options(&self, fabric: &TransportFlags) -> Result<Option<Direct>, Usage> {
        if self.target.is_empty() {
            return Ok(None);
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
