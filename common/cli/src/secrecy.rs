//! The flag with which both ends of a link give up encryption.

use clap::Args;
use zcstore_protocol::control::Secrecy;

/// Whether `tcp` is encrypted on links that have a key.
#[derive(Args, Debug)]
pub struct SecrecyFlag {
    /// With a key, send data over tcp unencrypted, if the other end has this flag too
    ///
    /// Anyone who can read or write the network between them can then read or change the data.
    #[arg(long)]
    plaintext: bool,
}

impl SecrecyFlag {
    /// What the user has said.
    pub fn secrecy(&self) -> Secrecy {
        if self.plaintext { Secrecy::Waived } else { Secrecy::Required }
    }
}
