//! New channels take the place of the old. Only the connections that they treat differently notice.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use zcstore_control::Footprint;
use zcstore_protocol::ConnectionId;
use zcstore_protocol::control::{Cause, Fault, Role, Text, shown_name};
use zcstore_transport::ChannelListener;

use super::Relay;
use super::state::{Source, State, Tenant, TenantId, UplinkId};
use crate::search::{Search, TargetId};
use crate::uplink::Uplink;
use crate::{Channel, ChannelId, Channels, TargetDialers};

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
            reloaded.closed.extend(channels.into_values().filter_map(|it| it.listener));
            return reloaded;
        }
        if !self.unwelcomed.is_empty() {
            let is_up = |key: &_| {
                self.uplinks.iter().any(|(id, it)| id.key == *key && it.offer().is_some())
            };
            self.unwelcomed = channels.values().map(|it| it.key).filter(|it| !is_up(it)).collect();
        }
        self.replace_uplinks(targets);
        // A channel that returns is the same tenant again, so that its clients still wait for their
        // older connections to let go.
        let mut former: BTreeMap<_, _> =
            self.tenants.iter().map(|(&id, it)| (it.channel.clone(), id)).collect();
        let mut renamed = BTreeSet::new();
        for (name, channel) in channels {
            let id = former.remove(&name).unwrap_or_else(|| self.add_tenant(name));
            renamed.extend(Some(id).filter(|id| self.tenants[id].name != channel.tenant));
            self.update_tenant(id, channel);
        }
        self.retired_tenants = former.into_values().collect();
        for id in &self.retired_tenants {
            if let Some(listener) = self.tenants.get_mut(id).and_then(|it| it.listener.take()) {
                self.reactor.forget(Source::Channel(*id), listener.event());
                self.fair_share.remove_own(Footprint::listener());
                reloaded.closed.push(listener);
            }
        }
        for id in self.connections.keys().copied().collect::<Vec<_>>() {
            if let Some(reason) = self.review_connection(id, &renamed) {
                let fault = Fault::new(Role::Relay, Cause::Denied, reason);
                reloaded
                    .ended
                    .push(format!("{id} ({}): ended, since {fault}", self.connections[&id].peer()));
                self.drain(id, &fault);
                self.advance(id);
            }
        }
        let served = self.tenants.values().filter(|it| it.listener.is_some());
        let names: BTreeSet<_> = served.map(|it| shown_name(it.name.as_str())).collect();
        self.meters.iter().for_each(|it| it.retain(|tenant, _| names.contains(tenant)));
        reloaded
    }

    fn replace_uplinks(&mut self, targets: Vec<TargetDialers>) {
        self.retired_uplinks = self.uplinks.keys().copied().collect();
        self.targets.clear();
        for TargetDialers { address, dialers } in targets {
            let unused = TargetId(self.target_ids.len() as u64);
            let target = *self.target_ids.entry(address.clone()).or_insert(unused);
            self.targets.push((target, address));
            for (key, dialer) in dialers {
                let id = UplinkId { target, key };
                self.retired_uplinks.remove(&id);
                self.uplinks.entry(id).or_insert_with(|| {
                    self.reactor.revisit(Source::Uplink(id));
                    Uplink::new(dialer, self.fabrics.clone(), self.now)
                });
            }
        }
        self.record_link_state();
        self.must_review_waiting = true;
    }

    fn add_tenant(&mut self, channel: ChannelId) -> TenantId {
        let (id, (name, holder, allowed)) = (self.next_tenant, <(Text, Arc<str>, _)>::default());
        self.next_tenant.0 += 1;
        self.tenants.insert(
            id,
            Tenant { name, holder, channel, allowed, key: None, listener: None, closing: 0 },
        );
        id
    }

    fn update_tenant(
        &mut self,
        id: TenantId,
        Channel { tenant: name, key, allowed, listener }: Channel,
    ) {
        let Some(tenant) = self.tenants.get_mut(&id) else { return };
        tenant.holder = format!("tenant '{}'", shown_name(name.as_str())).into();
        (tenant.name, tenant.allowed, tenant.key) = (name, allowed, key);
        if let Some(listener) = listener {
            self.reactor.watch(Source::Channel(id), listener.event());
            self.fair_share.add_own(Footprint::listener());
            tenant.listener = Some(listener);
        }
        tenant.listener.iter_mut().for_each(|it| it.set_allowed(allowed));
    }

    /// Returns why a connection cannot go on, if so.
    fn review_connection(
        &mut self,
        id: ConnectionId,
        renamed: &BTreeSet<TenantId>,
    ) -> Option<&'static str> {
        let connection = self.connections.get_mut(&id).filter(|it| !it.state.is_ending())?;
        let tenant = &self.tenants[&connection.tenant];
        // No target has it yet, so any link will do.
        if tenant.listener.is_some()
            && (connection.state.is_handshake() || matches!(connection.state, State::Waiting))
        {
            if connection.uplink.key != tenant.key {
                connection.search = Search::default();
            }
            connection.uplink = UplinkId { target: self.targets[0].0, key: tenant.key };
        }
        if tenant.listener.is_none() {
            Some("has removed this channel")
        } else if renamed.contains(&connection.tenant) {
            Some("has given this channel to another tenant")
        } else if !connection.channel.is_among(tenant.allowed) {
            Some("no longer admits this user to this channel")
        } else if connection.uplink.key != tenant.key {
            Some("has changed the key of this channel")
        } else {
            self.retired_uplinks
                .contains(&connection.uplink)
                .then_some("has removed this connection's target")
        }
    }

    /// Forgets the tenants and the links that a reload has removed, once nothing uses them.
    pub(super) fn remove_retired(&mut self) {
        if self.retired_tenants.is_empty() && self.retired_uplinks.is_empty() {
            return;
        }
        let (tenants, uplinks): (BTreeSet<_>, BTreeSet<_>) =
            self.connections.values().map(|it| (it.tenant, it.uplink)).unzip();
        let is_unused = |id: &TenantId| !tenants.contains(id) && self.tenants[id].closing == 0;
        for id in self.retired_tenants.extract_if(.., is_unused).collect::<Vec<_>>() {
            self.tenants.remove(&id);
            self.reactor.forget(Source::Channel(id), None);
        }
        for id in self.retired_uplinks.extract_if(.., |id| !uplinks.contains(id)) {
            if let Some(uplink) = self.uplinks.remove(&id) {
                uplink.close(&mut self.reactor, Source::Uplink(id));
            }
        }
    }
}
