//! A tenant's right to one volume or pool, and which of its rights a name asks for.

use std::sync::Arc;

use zcstore_metrics::{Meter, Registry};
use zcstore_protocol::Geometry;
use zcstore_protocol::control::{Access, Cause, Fault, Name, Role, Text, pool_prefix, shown_name};

use super::{ServedVolume, VolumeKey};
use crate::qos::Share;

/// A tenant's right to use one volume, or a pool.
#[derive(Clone)]
pub struct Grant {
    pub(crate) name: Arc<str>,
    pub(crate) served: Arc<ServedVolume>,
    pub(crate) read_only: bool,
    pub(crate) share: Option<Share>,
    /// If it is for a pool, or for a volume of one.
    pub(crate) pool: Option<PoolRights>,
}

#[derive(Clone, Copy)]
pub struct PoolRights {
    /// That of what stands for the pool.
    pub key: VolumeKey,
    pub max_bytes: Option<u64>,
    pub may_use: bool,
    pub may_manage: bool,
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

    /// Where a tenant's use of it is counted.
    pub(crate) fn meter(&self, tenant: &Text, meters: &Registry) -> Arc<Meter> {
        match self.pool {
            Some(_) => meters.transient_meter(tenant.as_str(), &self.name),
            None => meters.meter(tenant.as_str(), &self.name),
        }
    }

    /// From a pool's grant, that for one of its volumes.
    pub(crate) fn for_volume(&self, name: &Name, served: Arc<ServedVolume>) -> Self {
        let read_only = self.is_read_only_for(name);
        Self { name: name.to_string().into(), served, read_only, ..self.clone() }
    }

    /// Whether it lets the volume of an `earlier` grant only be read.
    pub(crate) fn is_read_only_as(&self, earlier: &Self) -> bool {
        Name::parse_any(&earlier.name).map_or(self.read_only, |name| self.is_read_only_for(&name))
    }

    /// Whoever may make a draft may fill it.
    pub(crate) fn is_read_only_for(&self, name: &Name) -> bool {
        self.read_only && !name.is_draft()
    }
}

fn refusal(cause: Cause, why: impl std::fmt::Display) -> Fault {
    Fault::new(Role::Target, cause, why)
}

pub fn find<'a>(grants: &'a [Grant], volume: &Text, access: Access) -> Result<&'a Grant, Fault> {
    let prefix = pool_prefix(volume.as_str());
    let in_pool = grants
        .iter()
        .find_map(|grant| Some((grant, grant.pool?)).filter(|_| Some(&*grant.name) == prefix));
    match in_pool {
        Some((grant, _)) if access.is_observer() => Ok(grant),
        Some((grant, rights)) => check_use(rights, volume).map(|()| grant),
        None => {
            find_volume(grants, volume, access).map_err(|why| refusal(Cause::NoSuchVolume, why))
        }
    }
}

fn check_use(rights: PoolRights, volume: &Text) -> Result<(), Fault> {
    let name = Name::parse_any(volume.as_str());
    let name = name.map_err(|rule| {
        refusal(Cause::NoSuchVolume, format_args!("has no volume '{volume}': {rule}"))
    })?;
    let is_allowed = if name.is_draft() { rights.may_manage } else { rights.may_use };
    if is_allowed {
        return Ok(());
    }
    let why = format_args!(
        "does not let this tenant use pool '{}'; add it to the tenant's `pools`",
        name.pool()
    );
    Err(refusal(Cause::Denied, why))
}

fn find_volume<'a>(
    grants: &'a [Grant],
    volume: &Text,
    access: Access,
) -> Result<&'a Grant, String> {
    let has_only_one = matches!(grants, [Grant { pool: None, .. }]);
    let may_guess = volume.as_str().is_empty() && (has_only_one || access.is_observer());
    let named = grants.iter().find(|grant| &*grant.name == volume.as_str());
    let named =
        named.or_else(|| grants.iter().find(|grant| shown_name(&grant.name) == volume.as_str()));
    let found = named.or(grants.first().filter(|_| may_guess));
    found.ok_or_else(|| {
        let quoted = |grant: &Grant| {
            format!("'{}{}'", grant.name, if grant.pool.is_some() { "NAME" } else { "" })
        };
        let names = Vec::from_iter(grants.iter().map(quoted)).join(", ");
        let wanted = match pool_prefix(volume.as_str()) {
            Some(prefix) => format!("pool '{}'", Text::of(prefix.trim_end_matches('/'))),
            None => format!("volume '{volume}'"),
        };
        match (volume.as_str(), names.as_str()) {
            (_, "") => "has no volume for this tenant".into(),
            (_, "''") => format!(
                "has no {wanted}, only its default {}",
                if wanted.starts_with("pool") { "volume" } else { "one" }
            ),
            ("", names) => {
                format!("has several volumes for this tenant; give --volume one of {names}")
            }
            (_, names) => format!("has no {wanted} for this tenant, only {names}"),
        }
    })
}
