//! The discovery log: each volume of a host's tenant, at each port that the host can use.

use std::net::SocketAddr;
use std::time::Duration;

use zcstore_nvme::{DiscoveryEntry, Fabric, Nqn, Port};
use zcstore_protocol::control::Text;

use super::HostOrigin;
use crate::catalog::{Grant, VolumeKey};
use crate::control::relay_link::LinkId;
use crate::control::{Source, Target};

/// How long a list waits for a pool. After that, it has what that pool held when it last answered.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(5);

impl Target {
    /// Answers a controller that waits for its list, once its pools have been read since it asked.
    pub(super) fn go_on_listing(&mut self, id: LinkId) {
        let Some(association) = self.nvme.associations.get(&id) else { return };
        let Some(since) = association.listing_since else { return };
        let origin = association.origin.clone();
        let pools = self.usable_grants(&origin).filter(|grant| grant.pool.is_some());
        let pools: Vec<VolumeKey> = pools.map(|grant| grant.served.key).collect();
        let unread = pools.into_iter().filter(|&pool| !self.read_pool_since(pool, since)).count();
        if unread > 0 && self.now - since < PATIENCE {
            return self.reactor.set_deadline(Source::Nvme(id), Some(self.now + POLL));
        }
        let entries = self.entries_for(&origin);
        if let Some(association) = self.nvme.associations.get_mut(&id) {
            association.listing_since = None;
            association.controller.list(entries, self.now);
            self.reactor.revisit(Source::Nvme(id));
        }
    }

    /// Tells the hosts that keep a discovery controller that a tenant's list, or any, may have changed.
    pub(in crate::control) fn announce_subsystems(&mut self, tenant: Option<&Text>) {
        for (&id, association) in &mut self.nvme.associations {
            if association.io.is_none()
                && tenant.is_none_or(|tenant| tenant.as_str() == association.origin.entry.tenant)
            {
                association.controller.note_change();
                self.reactor.revisit(Source::Nvme(id));
            }
        }
    }

    fn usable_grants(&self, origin: &HostOrigin) -> impl Iterator<Item = &Grant> + use<'_> {
        let tenant = self.catalog.tenant(&Text::of(&origin.entry.tenant));
        let grants = tenant.into_iter().flat_map(|tenant| &tenant.grants);
        grants.filter(|grant| grant.pool.is_none_or(|rights| rights.may_use))
    }

    fn entries_for(&self, origin: &HostOrigin) -> Vec<DiscoveryEntry> {
        let mut subsystems = Vec::new();
        for grant in self.usable_grants(origin) {
            let volume = &self.volumes[&grant.served.key];
            match grant.pool {
                None => subsystems
                    .extend(volume.location().id.and_then(|id| Nqn::of_volume(&grant.name, id))),
                Some(_) => subsystems.extend(volume.survey.ids.iter().filter_map(|(name, id)| {
                    Nqn::of_volume(&format!("{}{name}", grant.name), *id)
                })),
            }
        }
        let needs_tls = origin.entry.tls_key.is_some();
        let ports = self.nvme.listeners.iter().map(|listener| listener.port());
        let ports = ports.filter(|port| !needs_tls || port.fabric == Fabric::Tcp);
        let ports = Vec::from_iter(ports.filter_map(|port| as_seen_from(port, origin)));
        let entries = |subsystem: Nqn| {
            ports.iter().map(move |&port| DiscoveryEntry {
                subsystem: subsystem.clone(),
                port,
                needs_tls,
            })
        };
        subsystems.into_iter().flat_map(entries).collect()
    }
}

/// The address by which a host can reach a port, as far as we know one.
fn as_seen_from(port: Port, origin: &HostOrigin) -> Option<Port> {
    let (listened, reached) = (port.address.ip(), origin.route.local.ip());
    match listened.is_unspecified() {
        true if listened.is_ipv4() && reached.is_ipv6() => None,
        true => Some(Port { address: SocketAddr::new(reached, port.address.port()), ..port }),
        false => (!listened.is_loopback() || origin.route.is_local()).then_some(port),
    }
}
