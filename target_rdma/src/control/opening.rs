//! From a connection's `Open` to its answer: find the volume, attach the fabric, apply to the
//! volume's claims, and wait for them.

use std::sync::Arc;

use jiff::Timestamp;
use zcstore_admin::Claim;
use zcstore_control::{Charge, ConnectionTables, Footprint, JobGroup};
use zcstore_metrics::OpenConnection;
use zcstore_os::host;
use zcstore_protocol::Bounds;
use zcstore_protocol::control::link::{Answer, Call};
use zcstore_protocol::control::{
    Access, Admission, Blob, Cause, Fault, Features, Intent, Role, Text, Transport, shown_name,
};
use zcstore_protocol::limits::MAX_CONNECTIONS;
use zcstore_transport::TargetAttachment;

use super::Target;
use super::locking::unavailable;
use super::state::{
    Connection, ConnectionKey, Initiator, LinkId, LivenessCheck, Message, Outcome, Source, State,
    VolumeState,
};
use crate::catalog::{Grant, VolumeKey};
use crate::claims::{ClaimRequest, Claims, Consequences, Step, Writer};
use crate::qos::Share;

impl Target {
    /// Acts on a call for a connection that the target does not know.
    pub(super) fn open(&mut self, key: ConnectionKey, call: Call) -> Result<(), Fault> {
        let Call::Open {
            tenant,
            volume,
            transport,
            io_timeout,
            access,
            features,
            client,
            process,
            ..
        } = call
        else {
            return Err(Fault::out_of_turn(Role::Relay));
        };
        let Some(relay) = self.links.get(&key.0) else { return Ok(()) };
        if relay.connections >= MAX_CONNECTIONS {
            let excess = format_args!("opened more than {MAX_CONNECTIONS} connections");
            self.end_link(key.0, Some(Fault::new(Role::Relay, Cause::Protocol, excess)));
            return Ok(());
        }
        let grant = self.catalog.grant(&tenant, &volume, access, relay.origin.key)?.clone();
        let fabric = self.fabrics.iter().find(|it| it.transport() == transport).cloned();
        let fabric = fabric.ok_or_else(|| {
            Fault::new(
                Role::Relay,
                Cause::Unsupported,
                format_args!("asked for {transport}, which is not offered"),
            )
        })?;
        features.require(Features::REQUIRED, Role::Initiator)?;
        let (route, link_key, client) = (relay.link.route(), relay.origin.key, Some(client));
        let mut geometry = grant.geometry();
        let (writer, claim) = match access {
            Access::ReadWrite if !geometry.read_only => (Some(Writer::Shared), Claim::Shared),
            Access::Exclusive(id) if !geometry.read_only => {
                (Some(Writer::Exclusive(id)), Claim::Exclusive)
            }
            _ => (None, Claim::ReadOnly),
        };
        geometry.read_only = writer.is_none();
        let holder: Arc<str> = format!("tenant '{}'", shown_name(tenant.as_str())).into();
        let since = Timestamp::try_from((self.settings.wall_clock)()).unwrap_or_default();
        let description = format!(
            "{holder} ({}through the relay at {}, since {since:.0})",
            process.map(|it| format!("{it}, ")).unwrap_or_default(),
            route.peer
        );
        let request = ClaimRequest { writer, client, description };
        let initiator = Initiator {
            job_group: job_group(&tenant),
            tenant,
            holder,
            relay: route.peer,
            key: link_key,
            process,
            client: request.client_id(),
            is_resuming: client.is_some_and(|it| matches!(it.intent, Intent::Resume(_))),
        };
        let is_counted = !access.is_observer();
        if is_counted {
            self.check_shared(&grant, transport)?;
        }
        let charge = self.charge_connection(&initiator, &grant, &request, transport, is_counted)?;
        let meter = self.meters.meter(initiator.tenant.as_str(), &grant.name);
        let connection = Connection {
            state: State::Attaching(request),
            number: self.next_number,
            since: self.now,
            bounds: Bounds { capacity: grant.served.capacity.clone(), ..Bounds::new(geometry, []) },
            presence: is_counted.then(|| OpenConnection::new(meter)),
            initiator,
            grant,
            claim,
            transport,
            tables: ConnectionTables::default(),
            attachment: None,
            has_job: false,
            was_admitted: false,
            has_served: false,
            is_closed: false,
            _charge: charge,
        };
        self.next_number.0 += 1;
        self.links.get_mut(&key.0).into_iter().for_each(|it| it.connections += 1);
        self.volumes
            .get_mut(&connection.volume())
            .into_iter()
            .for_each(|it| _ = it.connections.insert(key));
        self.connections.insert(key, connection);
        self.start_job(key, move || Outcome::Attached(fabric.attach(&route, io_timeout)));
        Ok(())
    }

    fn check_shared(&self, grant: &Grant, transport: Transport) -> Result<(), Fault> {
        let volume = &self.volumes[&grant.served.key];
        // The relay could not take a client's memory away from us if we froze.
        if volume.locking.is_some() && transport == Transport::Shm {
            let reason = "does not serve a volume on Ceph over shm; use --transport tcp";
            return Err(Fault::new(Role::Target, Cause::OtherFabric, reason));
        }
        // Asking again would take seconds, which the client can spend on another target.
        volume
            .problem()
            .filter(|it| it.cause == Cause::Unreachable)
            .map_or(Ok(()), |it| Err(unavailable(&it)))
    }

    fn charge_connection(
        &self,
        initiator: &Initiator,
        grant: &Grant,
        request: &ClaimRequest,
        transport: Transport,
        is_counted: bool,
    ) -> Result<Charge, Fault> {
        let cost = Footprint::attachment(transport);
        let cost = if is_counted { cost.with_connection() } else { cost };
        // A tenant that has used its quota must still be able to replace a lost connection.
        if !self.volumes[&grant.served.key].claims.would_replace(request) {
            self.check_quota(initiator, cost)?;
        }
        self.fair_share.charge(&initiator.holder, cost, self.catalog.tenant_count())
    }

    /// It applies only now, so that a take-over that cannot be served fences nobody.
    pub(super) fn on_attached(
        &mut self,
        key: ConnectionKey,
        attachment: Arc<dyn TargetAttachment>,
        invitation: Blob,
    ) -> Result<(), Fault> {
        let Some(connection) = self.connections.get_mut(&key) else { return Ok(()) };
        connection.attachment = Some(attachment);
        let State::Attaching(request) = std::mem::replace(&mut connection.state, State::Ready)
        else {
            unreachable!("only a connection that is attaching gets here");
        };
        connection.state = State::Inspecting(request, invitation);
        let volume = connection.volume();
        match self.volumes.get_mut(&volume).and_then(|it| it.locking.as_mut()) {
            Some(locking) if connection.presence.is_some() => locking.apply(key),
            _ => return self.apply_for_claim(key),
        }
        self.advance_locking(volume);
        Ok(())
    }

    pub(super) fn apply_for_claim(&mut self, key: ConnectionKey) -> Result<(), Fault> {
        let Some(connection) = self.connections.get_mut(&key) else { return Ok(()) };
        let State::Inspecting(request, invitation) =
            std::mem::replace(&mut connection.state, State::Ready)
        else {
            unreachable!("only a connection that has been attached gets here");
        };
        connection.state = State::Claiming(invitation);
        let volume = connection.volume();
        let Some(VolumeState { claims, .. }) = self.volumes.get_mut(&volume) else { return Ok(()) };
        let Consequences { to_fence, to_probe } = claims.add(key, request)?;

        for awaited in to_probe {
            match self.links.get_mut(&awaited.0) {
                // Its relay would have closed a lost connection before it opened this one.
                _ if awaited.0 == key.0 => claims.note_alive(key, awaited),
                Some(relay) => {
                    relay.checks.retain(|it| self.connections.contains_key(&it.waiting));
                    let probe = relay.link.probe();
                    relay.checks.push(LivenessCheck { probe, waiting: key, awaited });
                    self.reactor.revisit(Source::Link(awaited.0));
                }
                None => {}
            }
        }
        for (other, fault) in to_fence {
            self.fail_and_fence(other, &fault);
        }
        self.advance_claims(volume);
        Ok(())
    }

    pub(super) fn on_link_alive(&mut self, id: LinkId) {
        let Some(relay) = self.links.get_mut(&id) else { return };
        let answered: Vec<_> =
            relay.checks.extract_if(.., |it| relay.link.has_answered(it.probe)).collect();
        for LivenessCheck { waiting, awaited, .. } in answered {
            let Some(connection) = self.connections.get(&waiting) else { continue };
            let volume = connection.volume();
            self.claims_of(volume).into_iter().for_each(|it| it.note_alive(waiting, awaited));
            self.advance_claims(volume);
        }
    }

    pub(super) fn on_claim_stored(&mut self, volume: VolumeKey) {
        self.claims_of(volume).into_iter().for_each(Claims::note_stored);
        self.advance_claims(volume);
        self.advance_locking(volume);
        self.close_if_unused(volume);
    }

    fn claims_of(&mut self, volume: VolumeKey) -> Option<&mut Claims<ConnectionKey>> {
        self.volumes.get_mut(&volume).map(|it| &mut it.claims)
    }

    /// Admits the connections to a volume that have nothing left to wait for.
    pub(super) fn advance_claims(&mut self, volume: VolumeKey) {
        while let Some(step) = self.claims_of(volume).and_then(Claims::next_step) {
            match step {
                Step::Store(key, record) => {
                    let mailbox = self.mailbox.sender();
                    let done = Box::new(move || mailbox.send(Message::ClaimStored(volume)));
                    self.connections[&key].grant.served.volume.store_claim(record, done);
                }
                Step::Admit(key, admission) => self.admit(key, admission),
            }
        }
    }

    fn admit(&mut self, key: ConnectionKey, admission: Option<Admission>) {
        let Some(connection) = self.connections.get_mut(&key) else { return };
        connection.was_admitted = true;
        if let Some(presence) = &connection.presence {
            let Connection { grant, claim, transport, .. } = &*connection;
            log::info!(
                "{connection}: opened volume '{}', {claim}, over {transport}",
                shown_name(&grant.name)
            );
            if connection.initiator.is_resuming {
                presence.note_reconnect();
            }
        }
        let Connection { state, grant, bounds, .. } = connection;
        let State::Claiming(invitation) = std::mem::replace(state, State::Ready) else {
            unreachable!("a connection that has ended no longer waits");
        };
        let opened = Answer::Opened {
            geometry: bounds.present_geometry(),
            invitation,
            lineage: grant.served.volume.identity().lineage,
            volume: Text::of(&grant.name),
            is_urgent: grant.share.as_ref().is_some_and(Share::is_reserved),
            admission: admission.unwrap_or_default(),
            has_lasting_claim: false,
        };
        self.answer(key, opened);
    }
}

/// The same for a tenant in every catalog.
fn job_group(tenant: &Text) -> JobGroup {
    JobGroup(u128::from_le_bytes(host::digest(tenant.as_str())) as u64)
}
