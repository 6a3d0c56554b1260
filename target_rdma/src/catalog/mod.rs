//! A target's volumes, tenants and keys, and who may use which. A reload replaces it whole.

mod absent;
mod comparing;
mod volume;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use zcstore_control::Quota;
use zcstore_metrics::Registry;
use zcstore_protocol::control::{Access, Cause, Fault, Role, Text, shown_name};
use zcstore_protocol::{Geometry, KeyName};
use zcstore_transport::link::Key;

pub use self::volume::{ServedVolume, VolumeKey};
use crate::qos::Share;

/// What a target serves, and to whom.
#[derive(Default)]
pub struct Catalog {
    volumes: BTreeMap<Arc<str>, Arc<ServedVolume>>,
    tenants: BTreeMap<String, Tenant>,
    keys: BTreeMap<KeyName, Key>,
    /// A link with one of these speaks for any tenant that has no key of its own.
    shared_keys: BTreeSet<KeyName>,
}

/// One tenant's rights.
#[derive(Default)]
pub struct Tenant {
    /// If it has any, it is served only on a link with one of them.
    pub keys: Vec<Key>,
    /// Whether one of its key files could not be read. No other key takes the place of that one.
    pub lacks_key: bool,
    /// Its volumes.
    pub grants: Vec<Grant>,
    /// The most that it may hold.
    pub quota: Quota,
}

impl Tenant {
    fn has_own_key(&self) -> bool {
        self.lacks_key || !self.keys.is_empty()
    }
}

/// A place among all the names that tenants can ask for: a tenant, and how many of its names are done.
#[derive(Default)]
pub struct Bookmark(String, usize);

/// A tenant's right to use one volume.
#[derive(Clone)]
pub struct Grant {
    pub(crate) name: Arc<str>,
    pub(crate) served: Arc<ServedVolume>,
    pub(crate) read_only: bool,
    pub(crate) share: Option<Share>,
}

impl Grant {
    pub(crate) fn geometry(&self) -> Geometry {
        let geometry = self.served.volume.geometry();
        Geometry {
            capacity: self.served.capacity.get(),
            read_only: geometry.read_only || self.read_only,
            ..geometry
        }
    }
}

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
        Grant { name, served, read_only: false, share: None }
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

    pub(crate) fn named_volumes(&self) -> impl Iterator<Item = (&str, &Arc<ServedVolume>)> {
        self.volumes.iter().map(|(name, served)| (&**name, served))
    }

    /// A volume by the name that people are shown.
    pub(crate) fn volume(&self, name: &str) -> Option<&Arc<ServedVolume>> {
        self.volumes.get(name).or_else(|| self.volumes.get("").filter(|_| name == shown_name("")))
    }

    /// Whether the grant's name still leads to its volume.
    pub(crate) fn has_volume_of(&self, grant: &Grant) -> bool {
        self.volumes.get(&grant.name).is_some_and(|it| it.key == grant.served.key)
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
                meters.meter(name, &grant.name);
                granted.insert((shown_name(name), shown_name(&grant.name)));
            }
        }
        meters.events().retain_volumes(|name| self.volume(name).is_some());
        meters.retain(|tenant, volume| granted.contains(&(tenant, volume)));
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
        find_grant(&tenant.grants, volume, access)
            .map_err(|why| Fault::new(Role::Target, Cause::NoSuchVolume, why))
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

fn find_grant<'a>(grants: &'a [Grant], volume: &Text, access: Access) -> Result<&'a Grant, String> {
    let may_guess = volume.as_str().is_empty() && (grants.len() == 1 || access.is_observer());
    let named = grants.iter().find(|grant| &*grant.name == volume.as_str());
    let named =
        named.or_else(|| grants.iter().find(|grant| shown_name(&grant.name) == volume.as_str()));
    let found = named.or(grants.first().filter(|_| may_guess));
    found.ok_or_else(|| {
        let names: Vec<_> = grants.iter().map(|it| format!("'{}'", it.name)).collect();
        match (volume.as_str(), names.join(", ").as_str()) {
            (_, "") => "has no volume for this tenant".into(),
            (_, "''") => format!("has no volume '{volume}', only its default one"),
            ("", names) => {
                format!("has several volumes for this tenant; give --volume one of {names}")
            }
            (_, names) => format!("has no volume '{volume}' for this tenant, only {names}"),
        }
    })
}
