//! New channels take the place of the old. Only the connections that they treat differently notice.

use std::collections::{BTreeMap, BTreeSet};

use zcstore_control::Footprint;
use zcstore_protocol::control::{Cause, Fault, Role, shown_name};
use zcstore_transport::ChannelListener;

use super::{Relay, Source};
use crate::connection::{Connection, Ending, Event, Shared, Tenant, TenantId};
use crate::settings::{Channel, ChannelId, Channels};

/// What came of a reload. Dropping it may block, since that closes channels.
#[derive(Default)]
pub struct Reloaded {
    /// A line for each connection that is being ended.
    pub ended: Vec<String>,
    closed: Vec<Box<dyn ChannelListener>>,
}

impl Relay {
    pub(crate) fn reload(&mut self, Channels { channels, targets }: Channels) -> Reloaded {
        let mut reloaded = Reloaded::default();
        if self.shutdown.has_begun() {
            reloaded.closed.extend(channels.into_values().filter_map(|channel| channel.listener));
            return reloaded;
        }
        let uplinks = &mut self.shared.uplinks;
        if !self.unwelcomed.is_empty() {
            let is_down = |&key: &_| !uplinks.with_key(key).any(|(via, _)| uplinks.is_up(via));
            self.unwelcomed =
                channels.values().map(|channel| channel.key).filter(is_down).collect();
        }
        uplinks.replace(targets, self.shared.now);
        self.on_links_changed();

        // A channel that returns is the same tenant again, so that its clients still wait for their
        // older connections to let go.
        let mut former: BTreeMap<_, _> =
            self.shared.tenants.iter().map(|(&id, tenant)| (tenant.channel.clone(), id)).collect();
        let mut renamed = BTreeSet::new();
        for (name, channel) in channels {
            let id = former.remove(&name).unwrap_or_else(|| {
                self.last_tenant.0 += 1;
                self.last_tenant
            });
            if self.update_tenant(id, name, channel) {
                renamed.insert(id);
            }
        }
        self.retired_tenants = former.into_values().collect();
        for &id in &self.retired_tenants {
            if let Some(listener) =
                self.shared.tenants.get_mut(&id).and_then(|tenant| tenant.listener.take())
            {
                self.reactor.forget(Source::Channel(id), listener.event());
                self.shared.fair_share.remove_own(Footprint::listener());
                reloaded.closed.push(listener);
            }
        }

        self.broadcast(|connection, shared| {
            let fault =
                Fault::new(Role::Relay, Cause::Denied, objection(connection, shared, &renamed)?);
            let (id, peer) = (connection.core.id, connection.core.peer());
            reloaded.ended.push(format!("{id} ({peer}): ended, since {fault}"));
            Some(Event::End(Ending::Drain(fault)))
        });
        if let Some(meters) = &self.shared.meters {
            let served = self.shared.tenants.values().filter(|tenant| tenant.listener.is_some());
            let names: BTreeSet<_> =
                served.map(|tenant| shown_name(tenant.name.as_str())).collect();
            meters.retain(|tenant, _| names.contains(tenant));
        }
        reloaded
    }

    /// Adds the tenant if it is new. Returns whether its name has changed.
    fn update_tenant(&mut self, id: TenantId, channel: ChannelId, settings: Channel) -> bool {
        let Channel { tenant: name, key, allowed, listener } = settings;
        let tenant =
            self.shared.tenants.entry(id).or_insert(Tenant { channel, ..Tenant::default() });
        let is_renamed = tenant.name != name;
        tenant.holder = format!("tenant '{}'", shown_name(name.as_str())).into();
        (tenant.name, tenant.allowed, tenant.key) = (name, allowed, key);
        if let Some(listener) = listener {
            self.reactor.watch(Source::Channel(id), listener.event());
            self.shared.fair_share.add_own(Footprint::listener());
            tenant.listener = Some(listener);
        }
        if let Some(listener) = &mut tenant.listener {
            listener.set_allowed(allowed);
        }
        is_renamed
    }

    /// Forgets the tenants that a reload has removed, once nothing uses them.
    pub(super) fn remove_retired_tenants(&mut self) {
        self.retired_tenants.retain(|&id| {
            let is_used = self.shared.tenants[&id].closing > 0
                || self.connections.values().any(|connection| connection.core.tenant == id);
            if !is_used {
                self.shared.tenants.remove(&id);
                self.reactor.forget(Source::Channel(id), None);
            }
            is_used
        });
    }
}

/// Why a connection cannot go on after a reload, if so. Until a target has it, any link will do.
fn objection(
    connection: &Connection,
    shared: &Shared,
    renamed: &BTreeSet<TenantId>,
) -> Option<&'static str> {
    let (core, via) = (&connection.core, connection.uplink());
    let tenant = &shared.tenants[&core.tenant];
    if connection.is_ending() {
        None
    } else if tenant.listener.is_none() {
        Some("has removed this channel")
    } else if renamed.contains(&core.tenant) {
        Some("has given this channel to another tenant")
    } else if !core.channel.is_among(tenant.allowed) {
        Some("no longer admits this user to this channel")
    } else if via?.key != tenant.key {
        Some("has changed the key of this channel")
    } else {
        shared.uplinks.is_retired(via?).then_some("has removed this connection's target")
    }
}
