//! A target's volumes, tenants and keys, and who may use which. A reload replaces it whole.
//!
//! A pool stands among the volumes under the name `POOL/`. Its own volumes are not in the catalog.

mod comparing;
mod grant;
mod stand_in;
mod volume;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use zcstore_control::Quota;
use zcstore_metrics::Registry;
use zcstore_nvme::auth::Hosts;
use zcstore_protocol::KeyName;
use zcstore_protocol::control::{
    Access, Cause, Fault, Role, Text, VolumeId, pool_prefix, shown_name,
};
use zcstore_transport::link::Key;

pub use self::grant::{Grant, PoolRights};
pub use self::volume::{ServedPool, ServedVolume, VolumeKey};

/// What a target serves, and to whom.
#[derive(Default)]
pub struct Catalog {
    volumes: BTreeMap<Arc<str>, Arc<ServedVolume>>,
    /// The names among those that stand for pools.
    pools: BTreeSet<Arc<str>>,
    tenants: BTreeMap<String, Tenant>,
    keys: BTreeMap<KeyName, Key>,
    /// A link with one of these speaks for any tenant that has no key of its own.
    shared_keys: BTreeSet<KeyName>,
    /// Each acts for its tenant, whatever keys that has for links.
    pub nvme_hosts: Arc<Hosts>,
}

/// One tenant's rights.
#[derive(Default)]
pub struct Tenant {
    /// If it has any, it is served only on a link with one of them.
    pub keys: Vec<Key>,
    /// Whether one of its key files could not be read. No other key takes the place of that one.
    pub lacks_key: bool,
    /// Its volumes, and then its pools.
    pub grants: Vec<Grant>,
    /// The most that it may hold.
    pub quota: Quota,
}

impl Tenant {
    /// Its grant for a name. For a pool's volume, that is the pool's.
    pub(crate) fn grant(&self, volume: &Text, access: Access) -> Result<&Grant, Fault> {
        grant::find(&self.grants, volume, access)
    }

    /// The name under which it has the volume with this id, unless that is in a pool.
    pub(crate) fn name_of(&self, id: VolumeId) -> Option<Text> {
        let has_id =
            |grant: &&Grant| grant.pool.is_none() && grant.served.volume.identity().id == id;
        self.grants.iter().find(has_id).map(|grant| Text::of(&grant.name))
    }

    fn has_own_key(&self) -> bool {
        self.lacks_key || !self.keys.is_empty()
    }
}

/// A place among all the names that tenants can ask for: a tenant, and how many of its names are done.
#[derive(Default)]
pub struct Bookmark(String, usize);

impl Catalog {
    /// These volumes for the default tenant, with no scheduler.
    pub fn of<'a>(volumes: impl IntoIterator<Item = (&'a str, Arc<ServedVolume>)>) -> Self {
        let mut catalog = Self::default();
        let grants = volumes.into_iter().map(|(name, it)| catalog.add_volume(name, it)).collect();
        catalog.add_tenant("", Tenant { grants, ..Tenant::default() });
        catalog
    }

    /// Adds a volume, and returns a grant to read and write it that the scheduler does not limit.
    pub(crate) fn add_volume(&mut self, name: &str, served: Arc<ServedVolume>) -> Grant {
        let name: Arc<str> = name.into();
        self.volumes.insert(name.clone(), served.clone());
        Grant { name, served, read_only: false, share: None, pool: None }
    }

    /// The same for a pool. The grant has no rights in it yet.
    pub(crate) fn add_pool(
        &mut self,
        name: &str,
        served: Arc<ServedVolume>,
        max_bytes: Option<u64>,
    ) -> Grant {
        let rights = PoolRights { key: served.key, max_bytes, may_use: false, may_manage: false };
        self.pools.insert(name.into());
        Grant { pool: Some(rights), ..self.add_volume(name, served) }
    }

    pub(crate) fn add_tenant(&mut self, name: &str, tenant: Tenant) {
        self.keys.extend(tenant.keys.iter().map(|key| (key.name(), key.clone())));
        self.tenants.insert(name.into(), tenant);
    }

    /// Admits links with this key, for every tenant that has none of its own.
    pub fn add_shared_key(&mut self, key: Key) {
        self.shared_keys.insert(key.name());
        self.keys.insert(key.name(), key);
    }

    pub(crate) fn volumes(&self) -> impl Iterator<Item = &Arc<ServedVolume>> {
        self.volumes.values()
    }

    /// Without the pools.
    pub(crate) fn named_volumes(&self) -> impl Iterator<Item = (&str, &Arc<ServedVolume>)> {
        let volumes = self.volumes.iter().filter(|(name, _)| !self.pools.contains(*name));
        volumes.map(|(name, served)| (&**name, served))
    }

    /// Each pool's name, without its slash, and what stands for it.
    pub(crate) fn pools(&self) -> impl Iterator<Item = (&str, &Arc<ServedVolume>)> {
        self.pools.iter().map(|name| (name.trim_end_matches('/'), &self.volumes[name]))
    }

    /// What stands for the pool that a name is in.
    pub(crate) fn pool_of(&self, name: &str) -> Option<&Arc<ServedVolume>> {
        self.volumes.get(self.pools.get(pool_prefix(name)?)?)
    }

    /// A volume by the name that people are shown.
    pub(crate) fn volume(&self, name: &str) -> Option<&Arc<ServedVolume>> {
        let found = self.volumes.get(name).filter(|_| !self.pools.contains(name));
        found.or_else(|| self.volumes.get("").filter(|_| name == shown_name("")))
    }

    /// Whether the grant's name still leads to its volume, or to its pool.
    pub(crate) fn has_volume_of(&self, grant: &Grant) -> bool {
        match grant.pool {
            Some(rights) => self.pool_of(&grant.name).is_some_and(|pool| pool.key == rights.key),
            None => {
                self.volumes.get(&grant.name).is_some_and(|served| served.key == grant.served.key)
            }
        }
    }

    pub(crate) fn keys(&self) -> Arc<[Key]> {
        self.keys.values().cloned().collect()
    }

    pub(crate) fn has_key(&self, key: KeyName) -> bool {
        self.keys.contains_key(&key)
    }

    pub(crate) fn tenant_count(&self) -> usize {
        self.tenants.len()
    }

    pub(crate) fn tenant(&self, name: &Text) -> Option<&Tenant> {
        self.tenants.get(name.as_str())
    }

    /// Leaves a meter for each grant and no other. A counter is there from the start, at zero.
    pub(crate) fn update_meters(&self, meters: &Registry) {
        let mut granted = BTreeSet::new();
        for (name, tenant) in &self.tenants {
            for grant in &tenant.grants {
                if grant.pool.is_none() {
                    meters.meter(name, &grant.name);
                }
                granted.insert((shown_name(name), shown_name(&grant.name)));
            }
        }
        meters.events().retain_volumes(|name| self.volume(name).or(self.pool_of(name)).is_some());
        meters.retain(|tenant, volume| {
            [Some(volume), pool_prefix(volume)]
                .iter()
                .flatten()
                .any(|name| granted.contains(&(tenant, name)))
        });
    }

    pub(crate) fn quota(&self, tenant: &Text) -> Quota {
        self.tenant(tenant).map(|tenant| tenant.quota).unwrap_or_default()
    }

    /// Finds the grant for a connection whose link has proved `key`.
    pub(crate) fn grant(
        &self,
        tenant: &Text,
        volume: &Text,
        access: Access,
        key: Option<KeyName>,
    ) -> Result<&Grant, Fault> {
        let tenant = self
            .authenticate(tenant.as_str(), key)
            .map_err(|why| Fault::new(Role::Target, Cause::Denied, why))?;
        tenant.grant(volume, access)
    }

    /// The next tenant and name that a link with `key` can ask for. The first name of each is empty.
    pub(crate) fn next_name(
        &self,
        mark: &mut Bookmark,
        key: Option<KeyName>,
    ) -> Option<(Text, Text)> {
        let later = self.tenants.range(mark.0.clone()..);
        for (name, tenant) in later.filter(|(name, _)| self.admits(name, key)) {
            let done = if *name == mark.0 { mark.1 } else { 0 };
            let volumes = tenant.grants.iter().map(|grant| shown_name(&grant.name));
            if let Some(volume) = std::iter::once("").chain(volumes).nth(done) {
                *mark = Bookmark(name.clone(), done + 1);
                return Some((Text::of(name), Text::of(volume)));
            }
        }
        None
    }

    /// Whether a link that has proved `key` speaks for this tenant.
    pub(crate) fn admits(&self, tenant: &str, key: Option<KeyName>) -> bool {
        self.authenticate(tenant, key).is_ok()
    }

    fn authenticate(&self, name: &str, key: Option<KeyName>) -> Result<&Tenant, String> {
        let Some(tenant) = self.tenants.get(name) else {
            return Err(match (name, self.tenants.contains_key("")) {
                ("", _) => "serves only the tenants of its --config; name one with --tenant".into(),
                (_, true) => {
                    format!("has no tenant '{name}', only its default one; leave out --tenant")
                }
                (_, false) => format!("has no tenant '{name}' in its --config"),
            });
        };

        match &tenant.keys[..] {
            own if own.iter().any(|own| key == Some(own.name())) => Ok(tenant),
            _ if tenant.lacks_key => {
                Err(format!("cannot read a key file of tenant '{name}'; see the target's log"))
            }
            [] if key.is_none_or(|key| self.shared_keys.contains(&key)) => Ok(tenant),
            [] => Err(format!("does not serve tenant '{name}' with another tenant's key")),
            _ => Err(format!(
                "serves tenant '{name}' only with its own key; give that key as a direct client's \
                 --psk-file, or as psk-file in a relay's --tenant"
            )),
        }
    }
}
