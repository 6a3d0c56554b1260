//! How one catalog's tenants differ from the next one's.

use std::collections::BTreeSet;

use zcstore_protocol::KeyName;
use zcstore_transport::link::Key;

use super::{Catalog, Tenant};

impl Catalog {
    /// Whether `next` lacks one of these tenants, and has all the others and no more.
    pub(crate) fn differs_by_one_tenant_from(&self, next: &Self) -> bool {
        self.tenants.len() == next.tenants.len() + 1
            && next.tenants.keys().all(|name| self.tenants.contains_key(name))
    }

    /// Whether `next` has one NVMe host fewer, or other terms for one.
    pub(crate) fn differs_by_one_host_from(&self, next: &Self) -> bool {
        let hosts = self.nvme_hosts.listed.iter();
        hosts.filter(|(name, host)| next.nvme_hosts.listed.get(name) != Some(host)).count() == 1
    }

    /// Whether a tenant keeps some of its `former` keys, gets no other, and has lost none by accident.
    pub(crate) fn has_only_fewer_keys(&self, former: &Self, name: &str) -> bool {
        let (Some(now), Some(before)) = (self.tenants.get(name), former.tenants.get(name)) else {
            return false;
        };
        let keys = self.keys_of(now);
        !now.lacks_key && !keys.is_empty() && keys.is_subset(&former.keys_of(before))
    }

    fn keys_of(&self, tenant: &Tenant) -> BTreeSet<KeyName> {
        match tenant.has_own_key() {
            true => tenant.keys.iter().map(Key::name).collect(),
            false => self.shared_keys.clone(),
        }
    }

    /// Where `next` admits more peers by leaving something out, as a file that is cut short does.
    pub(crate) fn exposures_by(&self, next: &Self) -> impl Iterator<Item = String> {
        let weakened = self.nvme_hosts.listed.iter().filter_map(|(name, former)| {
            let host = next.nvme_hosts.get(name).filter(|host| !host.lacks_key)?;
            let has_lost_key = (former.tls_key.is_some() && host.tls_key.is_none())
                || (former.dhchap_key.is_some()
                    && host.dhchap_key.is_none()
                    && host.tls_key.is_none());
            has_lost_key.then(|| format!("serve NVMe host {name} without a key that it needs now"))
        });
        let exposed =
            next.tenants.iter().filter_map(|(name, tenant)| match self.tenants.get(name) {
                None if name.is_empty() => Some(
                    "give every volume to the default tenant, since no [[tenant]] is left".into(),
                ),
                Some(former) if former.has_own_key() && !tenant.has_own_key() => {
                    Some(format!("serve tenant '{name}' without a key of its own"))
                }
                _ => None,
            });
        exposed.chain(weakened)
    }
}
