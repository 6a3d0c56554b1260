//! Which hosts are served, and how each proves who it is.

mod chap;
mod key;
mod psk;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

pub use self::chap::Chap;
pub use self::key::{Key, KeyKind};
pub(crate) use self::psk::TlsIdentity;
use crate::nqn::Nqn;

/// What one host has to prove, and whom it then acts for.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Host {
    /// Empty for the default tenant.
    pub tenant: String,
    /// It must use TLS with this key.
    pub tls_key: Option<Key>,
    /// It must pass DH-HMAC-CHAP with this one.
    pub dhchap_key: Option<Key>,
    /// The target proves this one, if the host asks.
    pub dhchap_controller_key: Option<Key>,
    /// One of its key files cannot be read, so it is kept out.
    pub lacks_key: bool,
}

/// What it has proved, for the log.
impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match (&self.tls_key, &self.dhchap_key) {
            (Some(_), Some(_)) => "with TLS and DH-HMAC-CHAP",
            (Some(_), None) => "with TLS",
            (None, Some(_)) => "with DH-HMAC-CHAP",
            (None, None) => "without a key",
        })
    }
}

/// The hosts that a target serves.
#[derive(Debug, Default)]
pub struct Hosts {
    /// Those of its configuration.
    pub listed: BTreeMap<Nqn, Arc<Host>>,
    /// Any other, if those are served.
    pub others: Option<Arc<Host>>,
    /// Those that need no DH-HMAC-CHAP for discovery, where nvme-cli sends no key.
    pub open_discovery: BTreeSet<Nqn>,
}

impl Hosts {
    /// What holds for the host of this name, if it is served.
    pub fn get(&self, name: &Nqn) -> Option<&Arc<Host>> {
        self.listed.get(name).or(self.others.as_ref())
    }

    /// Whether any has a key for TLS.
    pub fn has_tls(&self) -> bool {
        self.listed.values().any(|host| host.tls_key.is_some())
    }

    /// The key of a TLS session whose client gives this identity.
    pub(crate) fn tls_key(&self, identity: &[u8]) -> Option<Vec<u8>> {
        let identity = TlsIdentity::parse(identity)?;
        identity.derive(self.listed.get(&identity.host)?.tls_key.as_ref()?)
    }
}
