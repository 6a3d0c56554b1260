//! New channels take the place of the old. Only the connections that they treat differently notice.

use std::collections::{BTreeMap, BTreeSet};

use zcstore_control::{Consequences, Footprint};
use zcstore_protocol::control::{Cause, Fault, Role, shown_name};
use zcstore_transport::ChannelListener;

use super::{Relay, Source};
use crate::connection::{Connection, Ending, Event, Tenant, TenantId};
use crate::settings::{Channel, ChannelId, Channels};

/// What came of a reload. Dropping it may block, since that closes channels.
pub struct Reloaded {
    /// A line for each connection that is being ended.
    pub ended: Vec<String>,
    closed: Vec<Box<dyn ChannelListener>>,
}

/// Why a connection cannot go on, and whether the edit plainly takes its access away.
type Objection = (Fault, bool);

impl Relay {
    /// What a reload to `next` would do.
    pub fn foresee(&self, next: &Channels) -> Consequences {
        let mut consequences = Consequences::default();
        for (connection, (fault, is_meant)) in self.objections(next) {
            let name = format_args!("{} ({})", connection.core.id, connection.core.peer());
            // One that has no volume loses nothing.
            consequences.end(name, fault, is_meant || connection.describe(&self.shared).is_none());
        }
        consequences
    }

    /// Until a target has a connection, any link will do for it. One whose channel gets another key
    /// stays on its link, until the target withdraws the former key.
    fn objections(&self, next: &Channels) -> impl Iterator<Item = (&Connection, Objection)> {
        // Where more than one channel comes or goes, the file may be half saved, or have a typo.
        let served = self.shared.tenants.values().filter(|tenant| tenant.listener.is_some());
        let served: BTreeSet<_> = served.map(|tenant| &tenant.channel).collect();
        let loses_one = served.symmetric_difference(&next.channels.keys().collect()).count() == 1;
        let objection = move |connection: &Connection| {
            let (tenant, via) =
                (&self.shared.tenants[&connection.core.tenant], connection.uplink());
            let Some(channel) = next.channels.get(&tenant.channel) else {
                return Some(("has removed this channel", loses_one));
            };
            if channel.tenant != tenant.name {
                Some(("has given this channel to another tenant", false))
            } else if !connection.core.channel.is_among(channel.allowed) {
                Some(("no longer admits this user to this channel", true))
            } else if via?.key.is_some() != channel.key.is_some() {
                Some(("has given this channel its first key, or taken its key away", false))
            } else {
                let (_, address) =
                    self.shared.uplinks.with_key(via?.key).find(|&(link, _)| Some(link) == via)?;
                let is_kept = next.targets.iter().any(|target| target.address == address);
                (!is_kept).then_some(("has removed this connection's target", false))
            }
        };
        self.connections.values().filter(|connection| !connection.is_ending()).filter_map(
            move |connection| {
                let (why, is_meant) = objection(connection)?;
                Some((connection, (Fault::new(Role::Relay, Cause::Denied, why), is_meant)))
            },
        )
    }

    /// Takes `next` in place of its channels and targets.
    pub fn reload(&mut self, next: Channels) -> Reloaded {
        let mut reloaded = Reloaded { ended: self.foresee(&next).ended, closed: Vec::new() };
        let endings: Vec<_> = self
            .objections(&next)
            .map(|(connection, (fault, _))| (connection.core.id, fault))
            .collect();
        let Channels { channels, targets } = next;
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
        for (name, channel) in channels {
            let id = former.remove(&name).unwrap_or_else(|| {
                self.last_tenant.0 += 1;
                self.last_tenant
            });
            self.update_tenant(id, name, channel);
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

        for (id, fault) in endings {
            self.deliver(id, Event::End(Ending::Drain(fault)));
        }
        if let Some(meters) = &self.shared.meters {
            let served = self.shared.tenants.values().filter(|tenant| tenant.listener.is_some());
            let names: BTreeSet<_> =
                served.map(|tenant| shown_name(tenant.name.as_str())).collect();
            meters.retain(|tenant, _| names.contains(tenant));
        }
        reloaded
    }

    /// Adds the tenant if it is new.
    fn update_tenant(&mut self, id: TenantId, channel: ChannelId, settings: Channel) {
        let Channel { tenant: name, key, allowed, listener } = settings;
        let tenant =
            self.shared.tenants.entry(id).or_insert(Tenant { channel, ..Tenant::default() });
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
