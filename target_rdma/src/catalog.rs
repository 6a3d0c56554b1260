//! A target's volumes and tenants, and who may use which.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use zcstore_metrics::{Meter, Presence, Registry};
use zcstore_os::Memory;
use zcstore_protocol::control::{Access, Lineage, Summary, Text};
use zcstore_protocol::{Geometry, KeyName};

use crate::qos::Share;
use crate::volume::Volume;
use crate::writers::{Permit, Writers};

/// What a target serves, and to whom.
pub struct Catalog {
    volumes: Vec<Served>,
    tenants: BTreeMap<String, Tenant>,
    /// The keys that are no tenant's own.
    shared_keys: Option<BTreeSet<KeyName>>,
}

struct Served {
    name: String,
    volume: Box<dyn Volume>,
    read_only: bool,
    writers: Writers,
}

struct Tenant {
    key: Option<KeyName>,
    grants: Vec<Grant>,
}

struct Grant {
    volume: usize,
    read_only: bool,
    share: Option<Share>,
    meter: Arc<Meter>,
}

/// One connection's hold on a volume.
pub struct Tenure {
    tenant: Text,
    volume: usize,
    pub volume_name: Text,
    pub geometry: Geometry,
    pub lineage: Lineage,
    pub share: Option<Share>,
    /// An observer is not counted, and opens no queue.
    pub presence: Option<Presence>,
    _permit: Option<Permit>,
}

impl Catalog {
    /// One volume for the default tenant, with no scheduler.
    pub fn single(volume: Box<dyn Volume>, read_only: bool, meters: &Registry) -> Self {
        let mut catalog = Self { volumes: Vec::new(), tenants: BTreeMap::new(), shared_keys: None };
        catalog.add_volume(String::new(), volume, read_only);
        catalog.add_tenant(String::new(), None, [(0, false, None)].into_iter(), meters);
        catalog
    }

    pub(crate) fn new(shared_keys: BTreeSet<KeyName>) -> Self {
        Self { volumes: Vec::new(), tenants: BTreeMap::new(), shared_keys: Some(shared_keys) }
    }

    pub(crate) fn add_volume(&mut self, name: String, volume: Box<dyn Volume>, read_only: bool) {
        self.volumes.push(Served { name, volume, read_only, writers: Writers::default() });
    }

    /// Each grant is a volume's place, whether the tenant may only read it, and its share there.
    pub(crate) fn add_tenant(
        &mut self,
        name: String,
        key: Option<KeyName>,
        grants: impl Iterator<Item = (usize, bool, Option<Share>)>,
        meters: &Registry,
    ) {
        let grants = grants.map(|(volume, read_only, share)| {
            let Served { name: volume_name, read_only: is_for_all, .. } = &self.volumes[volume];
            Grant {
                volume,
                read_only: read_only || *is_for_all,
                share,
                meter: meters.meter(&name, volume_name),
            }
        });
        let grants = grants.collect();
        self.tenants.insert(name, Tenant { key, grants });
    }

    /// The memory of every volume that has its own.
    pub(crate) fn pages(&self) -> Vec<Memory> {
        self.volumes.iter().filter_map(|it| it.volume.pages().cloned()).collect()
    }

    pub(crate) fn volume(&self, tenure: &Tenure) -> &dyn Volume {
        &*self.volumes[tenure.volume].volume
    }

    /// Admits a connection whose link has proved `key`, or says what the target has against it.
    pub(crate) fn open(
        &mut self,
        tenant: Text,
        volume: &Text,
        access: Access,
        key: Option<KeyName>,
    ) -> Result<Tenure, String> {
        let grants = &self.tenant(&tenant, key)?.grants;
        let name_of = |grant: &Grant| self.volumes[grant.volume].name.as_str();
        let place = match (volume.as_str(), &grants[..]) {
            ("", [_]) => Some(0),
            ("", _) => (access == Access::Observe).then_some(0),
            (name, _) => grants.iter().position(|grant| name_of(grant) == name),
        };
        let Some(place) = place else {
            let names =
                grants.iter().map(|it| format!("'{}'", name_of(it))).collect::<Vec<_>>().join(", ");
            return Err(match (volume.as_str(), name_of(&grants[0])) {
                (_, "") => format!("has no volume '{volume}', only its default one"),
                ("", _) => {
                    format!("has several volumes for this tenant; give --volume one of {names}")
                }
                _ => format!("has no volume '{volume}' for this tenant, only {names}"),
            });
        };

        let Grant { volume, read_only, ref share, ref meter } =
            self.tenants[tenant.as_str()].grants[place];
        let served = &mut self.volumes[volume];
        let (mut geometry, mut lineage) = (served.volume.geometry(), served.volume.lineage());
        geometry.read_only |= read_only || matches!(access, Access::ReadOnly | Access::Observe);
        let claim = if let Access::Exclusive(claim) = access { Some(claim) } else { None };
        let permit = (!geometry.read_only).then(|| served.writers.admit(claim)).transpose()?;
        lineage.handovers = served.writers.handovers;
        Ok(Tenure {
            tenant,
            volume,
            volume_name: Text::of(&served.name),
            geometry,
            lineage,
            share: share.clone(),
            presence: (access != Access::Observe).then(|| Presence::new(meter.clone())),
            _permit: permit,
        })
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

    /// One of the volumes of a connection's tenant, by number.
    pub(crate) fn summarize(&self, tenure: &Tenure, index: usize) -> Option<Summary> {
        let grant = self.tenants.get(tenure.tenant.as_str())?.grants.get(index)?;
        let Served { name, volume, .. } = &self.volumes[grant.volume];
        let geometry = volume.geometry();
        Some(Summary {
            tenant: tenure.tenant.clone(),
            volume: Text::of(name),
            geometry: Geometry { read_only: geometry.read_only || grant.read_only, ..geometry },
            is_durable: volume.lineage().is_durable,
            activity: grant.meter.activity(),
        })
    }
}
