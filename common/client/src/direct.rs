//! Connecting to targets without a relay.

use std::time::Duration;

use zcstore_protocol::control::{Secrecy, Text};
use zcstore_protocol::limits::MAX_TEXT_BYTES;
use zcstore_relay::{DirectSettings, PrivateRelay};
use zcstore_transport::link::{Key, check_targets};
use zcstore_transport::{Fabric, WriteMode, open_fabrics};

use crate::Error;

/// How to reach the targets without a relay. Start from [`Direct::to`], change fields, and put it in
/// [`Options::direct`](crate::Options::direct).
///
/// Each connection or disk then keeps its own link to every target, on threads of its own. The
/// program holds the key, so it can be any tenant that the key may be.
///
/// ```no_run
/// use zcstore_client::{Direct, Disk, DiskOptions};
///
/// let mut direct = Direct::to(["storage:7420"]);
/// direct.key = Some(std::fs::read_to_string("zcstore.key")?.parse()?);
/// let mut options = DiskOptions::default();
/// options.connection.direct = Some(direct);
/// let disk = Disk::open(&options)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Direct {
    /// Each as `HOST:PORT`, in order of preference.
    pub targets: Vec<String>,
    /// Which tenant of the targets to be; `None` for the default tenant.
    pub tenant: Option<String>,
    /// The key that the targets know this client by. Parse it from the text of a key file.
    pub key: Option<Key>,
    /// With a key, leave `tcp` unencrypted if the target says so too.
    pub plaintext: bool,
    /// How data travels.
    pub fabric: Fabric,
    /// Whether writes are pushed or pulled.
    pub write_mode: WriteMode,
    /// Where the queues will be polled, if that is known. It only decides a warning about NUMA.
    #[doc(hidden)]
    pub cpus: Vec<usize>,
}

impl Direct {
    /// The default tenant of these targets, with no key.
    pub fn to(targets: impl IntoIterator<Item: Into<String>>) -> Self {
        let (tenant, key, plaintext, fabric, write_mode, cpus) = Default::default();
        let targets = targets.into_iter().map(Into::into).collect();
        Self { targets, tenant, key, plaintext, fabric, write_mode, cpus }
    }

    pub(crate) fn start_relay(&self, control_timeout: Duration) -> Result<PrivateRelay, Error> {
        let Self { targets, tenant, key, plaintext, fabric, write_mode, cpus } = self.clone();
        if targets.is_empty() {
            return Err(Error::invalid("a direct client needs at least one target"));
        }
        check_targets(&targets).map_err(Error::Invalid)?;
        tenant.as_deref().map_or(Ok(()), check_tenant).map_err(Error::invalid)?;
        let settings = DirectSettings {
            targets,
            tenant: Text::of(tenant.unwrap_or_default()),
            key,
            secrecy: if plaintext { Secrecy::Waived } else { Secrecy::Required },
            fabrics: open_fabrics(fabric, write_mode, &cpus).map_err(Error::resources)?,
            control_timeout,
        };
        PrivateRelay::start(settings).map_err(Error::resources)
    }
}

/// Refuses only names that would reach the target as another. The target judges the rest.
fn check_tenant(name: &str) -> Result<(), &'static str> {
    match name.len() {
        0 => Err("the tenant's name is empty; leave it out to be the default tenant"),
        1..=MAX_TEXT_BYTES => Ok(()),
        _ => Err("the tenant's name is too long; write it as the target's configuration does"),
    }
}
