//! A target's volumes and tenants, and who may use which. It can change while the target runs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use zcstore_control::JobGroup;
use zcstore_metrics::{OpenConnection, Registry};
use zcstore_os::Memory;
use zcstore_protocol::control::{Access, Cause, Fault, Role, Summary, Text, shown_name};
use zcstore_protocol::{Bounds, Capacity, Geometry, KeyName};
use zcstore_volume::Volume;

use crate::qos::Share;

/// What a target serves, and to whom.
pub struct Catalog {
    volumes: BTreeMap<Arc<str>, ServedVolume>,
    tenants: BTreeMap<String, Tenant>,
    /// The keys that are no tenant's own; `None` for any that the listener takes.
    shared_keys: Option<BTreeSet<KeyName>>,
    meters: Registry,
}

struct ServedVolume {
    volume: Arc<dyn Volume>,
    read_only: bool,
    capacity: Capacity,
}

struct Tenant {
    key: Option<KeyName>,
    grants: Vec<Grant>,
    job_group: JobGroup,
}

/// A tenant's right to use one volume.
#[derive(Clone, Debug)]
pub struct Grant {
    pub(crate) volume: Arc<str>,
    pub(crate) read_only: bool,
    pub(crate) share: Option<Share>,
}

/// What one connection may do with its volume.
pub struct VolumeAccess {
    pub tenant: Text,
    /// The tenant, as messages name it.
    pub holder: Arc<str>,
    pub job_group: JobGroup,
    pub volume_name: Arc<str>,
    pub volume: Arc<dyn Volume>,
    /// With no regions.
    pub bounds: Bounds,
    pub share: Option<Share>,
    /// An observer is not counted, and opens no queue.
    pub presence: Option<OpenConnection>,
}

impl Grant {
    /// One that the scheduler does not limit.
    pub fn new(volume: &str, read_only: bool) -> Self {
        Self { volume: volume.into(), read_only, share: None }
    }
}

impl Catalog {
    /// One volume for the default tenant, with no scheduler.
    pub fn single(volume: Arc<dyn Volume>, read_only: bool, meters: Registry) -> Self {
        let mut catalog = Self::new(None, meters);
        let added = catalog
            .add_volume("", volume, read_only)
            .and_then(|()| catalog.set_tenant("", None, vec![Grant::new("", false)]));
        added.expect("an empty catalog takes both");
        catalog
    }

    /// An empty one. A link with one of `shared_keys` speaks for any tenant that has no key.
    pub fn new(shared_keys: Option<BTreeSet<KeyName>>, meters: Registry) -> Self {
        Self { volumes: BTreeMap::new(), tenants: BTreeMap::new(), shared_keys, meters }
    }

    /// Adds a volume, unless its name is taken.
    pub fn add_volume(
        &mut self,
        name: &str,
        volume: Arc<dyn Volume>,
        read_only: bool,
    ) -> Result<(), String> {
        if self.volumes.contains_key(name) {
            return Err(format!("there is a volume '{name}' already"));
        }
        let capacity = Capacity::new(volume.geometry().capacity);
        self.volumes.insert(name.into(), ServedVolume { volume, read_only, capacity });
        Ok(())
    }

    /// Adds a tenant, or replaces its key and grants for the connections that it opens later.
    pub fn set_tenant(
        &mut self,
        name: &str,
        key: Option<KeyName>,
        grants: Vec<Grant>,
    ) -> Result<(), String> {
        grants.iter().try_for_each(|grant| self.served(&grant.volume).map(drop))?;
        // A counter is there from the start, at zero.
        grants.iter().for_each(|grant| drop(self.meters.meter(name, &grant.volume)));
        let job_group =
            self.tenants.get(name).map_or(JobGroup(self.tenants.len() as u64), |it| it.job_group);
        self.tenants.insert(name.into(), Tenant { key, grants, job_group });
        Ok(())
    }

    /// Removes a volume, and every grant of it.
    pub(crate) fn remove_volume(&mut self, name: &str) -> Result<Arc<dyn Volume>, String> {
        let volume = self.served(name)?.volume.clone();
        self.volumes.remove(name);
        self.tenants.values_mut().for_each(|it| it.grants.retain(|grant| &*grant.volume != name));
        Ok(volume)
    }

    /// Has every queue of a volume accept its present size. Returns that, if it has grown.
    pub(crate) fn update_capacity(&self, name: &str) -> Result<Option<u64>, String> {
        let ServedVolume { volume, capacity, .. } = self.served(name)?;
        Ok(Some(volume.geometry().capacity).filter(|&bytes| capacity.grow(bytes)))
    }

    fn served(&self, name: &str) -> Result<&ServedVolume, String> {
        self.volumes.get(name).ok_or_else(|| format!("there is no volume '{name}'"))
    }

    pub(crate) fn tenant_count(&self) -> usize {
        self.tenants.len()
    }

    /// The memory of every volume that has its own.
    pub(crate) fn pages(&self) -> Vec<Memory> {
        self.volumes.values().filter_map(|it| it.volume.pages().cloned()).collect()
    }

    /// Finds the volume for a connection whose link has proved `key`.
    pub(crate) fn open(
        &self,
        tenant: Text,
        volume: &Text,
        access: Access,
        key: Option<KeyName>,
    ) -> Result<VolumeAccess, Fault> {
        let Tenant { grants, job_group, .. } = self
            .tenant(&tenant, key)
            .map_err(|why| Fault::new(Role::Target, Cause::Denied, why))?;
        let grant = find_grant(grants, volume, access)
            .map_err(|why| Fault::new(Role::Target, Cause::NoSuchVolume, why))?;
        let served = &self.volumes[&grant.volume];
        let mut geometry = self.geometry(grant);
        geometry.read_only |= matches!(access, Access::ReadOnly | Access::Observe);
        let meter = self.meters.meter(tenant.as_str(), &grant.volume);
        Ok(VolumeAccess {
            holder: format!("tenant '{}'", shown_name(tenant.as_str())).into(),
            tenant,
            job_group: *job_group,
            volume_name: grant.volume.clone(),
            volume: served.volume.clone(),
            bounds: Bounds { capacity: served.capacity.clone(), ..Bounds::new(geometry, []) },
            share: grant.share.clone(),
            presence: (access != Access::Observe).then(|| OpenConnection::new(meter)),
        })
    }

    fn geometry(&self, grant: &Grant) -> Geometry {
        let ServedVolume { volume, read_only, capacity } = &self.volumes[&grant.volume];
        let geometry = volume.geometry();
        Geometry {
            capacity: capacity.get(),
            read_only: geometry.read_only || *read_only || grant.read_only,
            ..geometry
        }
    }

    fn tenant(&self, name: &Text, key: Option<KeyName>) -> Result<&Tenant, String> {
        let Some(tenant) = self.tenants.get(name.as_str()) else {
            return Err(match (name.as_str(), self.tenants.contains_key("")) {
                ("", _) => {
                    "serves only the tenants of its --config; give the relay a --tenant".into()
                }
                (_, true) => format!("has no tenant '{name}', only its default one"),
                (_, false) => format!("has no tenant '{name}' in its --config"),
            });
        };
        let is_shared = |key| self.shared_keys.as_ref().is_none_or(|keys| keys.contains(&key));
        match tenant.key {
            Some(own) if key != Some(own) => Err(format!(
                "serves tenant '{name}' only with its own key; give the relay's --tenant that psk-file"
            )),
            None if !key.is_none_or(is_shared) => {
                Err(format!("does not serve tenant '{name}' with another tenant's key"))
            }
            _ => Ok(tenant),
        }
    }

    /// One of a tenant's volumes, by number.
    pub(crate) fn summarize(&self, tenant: &Text, index: usize) -> Option<Summary> {
        let grant = self.tenants.get(tenant.as_str())?.grants.get(index)?;
        Some(Summary {
            tenant: tenant.clone(),
            volume: Text::of(&grant.volume),
            geometry: self.geometry(grant),
            is_durable: self.volumes[&grant.volume].volume.identity().lineage.is_durable,
            activity: self.meters.meter(tenant.as_str(), &grant.volume).activity(),
        })
    }
}

fn find_grant<'a>(grants: &'a [Grant], volume: &Text, access: Access) -> Result<&'a Grant, String> {
    let found = match volume.as_str() {
        "" => grants.first().filter(|_| grants.len() == 1 || access == Access::Observe),
        name => grants.iter().find(|grant| &*grant.volume == name),
    };
    found.ok_or_else(|| {
        let names: Vec<_> = grants.iter().map(|it| format!("'{}'", it.volume)).collect();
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
