//! From an initiator's `Open` to its answer: wait for the link and for predecessors, ask the
//! target, and attach the fabric.

use zcstore_control::Footprint;
use zcstore_metrics::OpenConnection;
use zcstore_protocol::control::channel::Answer;
use zcstore_protocol::control::link;
use zcstore_protocol::control::{Access, BootId, Cause, Client, ClientId, Fault, Features, Role};
use zcstore_protocol::{Bounds, ConnectionId, limits};

use super::Relay;
use super::closing::ABANDON_TIME;
use super::state::{Connection, OpenRequest, OpenVolume, Outcome, State, TenantId, on_fabric};

impl Relay {
    pub(super) fn open(&mut self, id: ConnectionId, request: OpenRequest) -> Result<(), Fault> {
        request.features.require(Features::REQUIRED, Role::Initiator)?;
        limits::io_timeout(request.io_timeout).map_err(|it| it.blame(Role::Initiator))?;
        let Some(connection) = self.connections.get_mut(&id) else { return Ok(()) };
        let (tenant, client) = (connection.tenant, request.client);
        let holder = &self.tenants[&tenant].holder;
        connection.peer_charge =
            Some(self.fair_share.charge(holder, Footprint::peer(), self.tenants.len())?);
        self.supersede(tenant, client, request.host.boot)?;
        self.clients.insert((tenant, (client.id, request.host.boot), id));
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.request = Some(request);
        }
        self.begin_step(id, State::Waiting);
        self.pending.remove(id);
        self.waiting.insert(id);
        self.ask_target(id)
    }

    /// Ends a client's older connections at this relay, unless it has a newer one.
    fn supersede(&mut self, tenant: TenantId, client: Client, boot: BootId) -> Result<(), Fault> {
        let superseded =
            Fault::new(Role::Relay, Cause::Superseded, "has a newer connection of the same client");
        let others: Vec<_> = self.connections_of(tenant, (client.id, boot)).collect();
        let epoch_of = |id| Some(self.connections.get(id)?.request.as_ref()?.client.epoch);
        if others.iter().any(|id| epoch_of(id) >= Some(client.epoch)) {
            return Err(superseded);
        }
        for other in others {
            self.fail(other, &superseded);
            if let Some(it) = self.connections.get_mut(&other) {
                it.has_successor = true;
                if it.may_be_abandoned() && matches!(it.state, State::Fencing) {
                    it.deadline = it.deadline.into_iter().chain([self.now + ABANDON_TIME]).min();
                }
            }
            self.advance(other);
        }
        Ok(())
    }

    fn connections_of(
        &self,
        tenant: TenantId,
        client: (ClientId, BootId),
    ) -> impl Iterator<Item = ConnectionId> {
        let [first, last] = [0, u64::MAX].map(|id| (tenant, client, ConnectionId(id)));
        self.clients.range(first..=last).map(|it| it.2)
    }

    pub(super) fn review_waiting(&mut self) {
        while std::mem::take(&mut self.must_review_waiting) {
            for id in self.waiting.clone() {
                self.ask_target(id).unwrap_or_else(|fault| self.fail(id, &fault));
                self.advance(id);
            }
        }
    }

    /// Passes a waiting connection's `Open` on, unless it has to wait longer.
    fn ask_target(&mut self, id: ConnectionId) -> Result<(), Fault> {
        if !self.waiting.contains(&id) {
            return Ok(());
        }
        let Some(via) = self.choose_path(id)? else { return Ok(()) };
        let Some(&Connection {
            state: State::Waiting,
            tenant,
            avoids_shm,
            request: Some(ref request),
            ..
        }) = self.connections.get(&id)
        else {
            return Ok(());
        };
        let uplink = &self.uplinks[&via];
        let Some(mut offer) = uplink.offer().cloned() else { return Ok(()) };
        offer.fabric = offer.network_fabric.clone().filter(|_| avoids_shm).unwrap_or(offer.fabric);
        // A client gets no answer while an older connection of its own may still use its memory.
        let has_predecessor = self
            .connections_of(tenant, (request.client.id, request.host.boot))
            .any(|other| other != id);
        if has_predecessor {
            return Ok(());
        }

        let Some(Connection {
            state,
            request: Some(request),
            channel,
            uplink,
            attachment_charge,
            ..
        }) = self.connections.get_mut(&id)
        else {
            return Ok(());
        };
        let (transport, entry) = (offer.fabric.transport(), &self.tenants[&tenant]);
        *attachment_charge = Some(self.fair_share.charge(
            &entry.holder,
            Footprint::attachment(transport),
            self.tenants.len(),
        )?);
        let &mut OpenRequest { features, io_timeout, access, client, .. } = request;
        let features = features & offer.features;
        let (process, host) = (channel.process(), request.host.clone());
        let (tenant, volume) = (entry.name.clone(), request.volume.clone());
        (*state, *uplink) = (State::Opening(offer), via);
        let access = if access.is_observer() { Access::Observe } else { access };
        self.waiting.remove(&id);
        self.call_target(
            id,
            link::Call::Open {
                tenant,
                volume,
                transport,
                io_timeout,
                access,
                features,
                client,
                process,
                host,
            },
        );
        Ok(())
    }

    pub(super) fn wait_again(&mut self, id: ConnectionId) {
        if let Some(connection) = self.connections.get_mut(&id) {
            (connection.state, connection.attachment_charge) = (State::Waiting, None);
            self.waiting.insert(id);
        }
    }

    /// Takes the target's answer to `Open`.
    pub(super) fn on_opened(
        &mut self,
        id: ConnectionId,
        answer: link::Answer,
    ) -> Result<(), Fault> {
        let half_step_ahead = self.now + self.step_timeout() / 2;
        let (
            link::Answer::Opened {
                geometry,
                invitation,
                lineage,
                volume: name,
                is_urgent,
                admission,
                has_lasting_claim,
            },
            Some(Connection {
                state,
                tenant,
                request: Some(request),
                volume,
                deadline,
                was_opened_late,
                ..
            }),
        ) = (answer, self.connections.get_mut(&id))
        else {
            return Err(Fault::out_of_turn(Role::Target));
        };
        let State::Opening(offer) = state else { return Err(Fault::out_of_turn(Role::Target)) };
        if !geometry.is_sound() {
            let reason = format_args!("has an unsound geometry: {geometry:?}");
            return Err(Fault::new(Role::Target, Cause::Protocol, reason));
        }
        let (offer, tenant) = (offer.clone(), self.tenants[tenant].name.as_str());
        let presence =
            self.meters.as_ref().map(|it| OpenConnection::new(it.meter(tenant, name.as_str())));
        let (transport, bounds) = (offer.fabric.transport(), Bounds::new(geometry, []));
        *volume = Some(OpenVolume { name, transport, bounds, is_urgent, presence });
        request.features = request.features & offer.features;
        let opened = Answer::Opened {
            features: request.features,
            geometry,
            transport,
            lineage,
            relay_features: Features::OURS,
            admission,
            has_lasting_claim,
        };
        *state = State::Attaching(opened.into());
        *was_opened_late = deadline.is_some_and(|it| it < half_step_ahead);
        let io_timeout = request.io_timeout;
        self.start_job(id, move || {
            Outcome::Attached(
                offer.fabric.attach(&offer.route, &invitation, io_timeout).map_err(on_fabric),
            )
        });
        Ok(())
    }
}
