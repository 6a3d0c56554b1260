//! From a connection's `Open` to its answer: find the volume, attach the fabric, apply to the
//! volume's claims, and wait for them.

use std::sync::Arc;

use jiff::Timestamp;
use zcstore_control::{ConnectionTables, Footprint};
use zcstore_protocol::control::link::{Answer, Call, OpenTrailer};
use zcstore_protocol::control::{
    Access, Admission, Blob, Cause, Fault, Features, Lineage, Role, Text, Trailer,
};
use zcstore_protocol::limits::MAX_CONNECTIONS;
use zcstore_transport::TargetAttachment;

use super::Target;
use super::state::{
    Connection, ConnectionKey, LinkId, LivenessCheck, Message, Outcome, Source, State,
};
use crate::claims::{ClaimRequest, Claims, Consequences, Step, Writer};
use crate::qos::Share;

impl Target {
    /// Acts on a call for a connection that the target does not know.
    pub(super) fn open(&mut self, key: ConnectionKey, call: Call) -> Result<(), Fault> {
        let Call::Open { tenant, volume, transport, access, more, .. } = call else {
            return Err(Fault::out_of_turn(Role::Relay));
        };
        let Some(relay) = self.links.get_mut(&key.0) else { return Ok(()) };
        if relay.connections >= MAX_CONNECTIONS {
            let excess = format_args!("opened more than {MAX_CONNECTIONS} connections");
            self.end_link(key.0, Some(Fault::new(Role::Relay, Cause::Protocol, excess)));
            return Ok(());
        }
        let granted = self.catalog.open(tenant, &volume, access, relay.origin.key)?;
        let fabric = self.fabrics.iter().find(|it| it.transport() == transport).cloned();
        let fabric = fabric.ok_or_else(|| {
            Fault::new(
                Role::Relay,
                Cause::Unsupported,
                format_args!("asked for {transport}, which is not offered"),
            )
        })?;
        let charge = self.fair_share.charge(
            &granted.holder,
            Footprint::attachment(transport),
            self.catalog.tenant_count(),
        )?;

        let first_release = OpenTrailer { features: Features::NONE, client: None, process: None };
        let OpenTrailer { features, client, process } = more.0.unwrap_or(first_release);
        let (features, route) = (features & relay.features, relay.link.route());
        let process = process.map(|it| format!("{it}, ")).unwrap_or_default();
        let since = Timestamp::try_from((self.settings.wall_clock)()).unwrap_or_default();
        let request = ClaimRequest {
            writer: match access {
                _ if granted.bounds.geometry.read_only => None,
                Access::Exclusive(id) => Some(Writer::Exclusive(id)),
                _ => Some(Writer::Shared),
            },
            client: client.filter(|_| features.contains(Features::FENCING)),
            description: format!(
                "{} ({process}through the relay at {}, since {since:.0})",
                granted.holder, route.peer
            ),
        };
        relay.connections += 1;
        let connection = Connection {
            state: State::Attaching(request),
            access: granted,
            features,
            transport,
            tables: ConnectionTables::default(),
            attachment: None,
            has_job: false,
            has_served: false,
            is_closed: false,
            _charge: charge,
        };
        self.connections.insert(key, connection);
        self.start_job(key, move || Outcome::Attached(fabric.attach(&route)));
        Ok(())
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
        let State::Attaching(request) =
            std::mem::replace(&mut connection.state, State::Claiming(invitation))
        else {
            unreachable!("only a connection that is attaching gets here");
        };
        let (name, volume) = (connection.access.volume_name.clone(), &connection.access.volume);
        let new = || Claims::new(volume.identity().id, volume.stored_claim());
        let claims = self.claims.entry(name.clone()).or_insert_with(new);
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
        self.advance_claims(&name);
        Ok(())
    }

    pub(super) fn on_link_alive(&mut self, id: LinkId) {
        let Some(relay) = self.links.get_mut(&id) else { return };
        let answered: Vec<_> =
            relay.checks.extract_if(.., |it| relay.link.has_answered(it.probe)).collect();
        for LivenessCheck { waiting, awaited, .. } in answered {
            let Some(connection) = self.connections.get(&waiting) else { continue };
            let name = connection.access.volume_name.clone();
            self.claims.get_mut(&name).into_iter().for_each(|it| it.note_alive(waiting, awaited));
            self.advance_claims(&name);
        }
    }

    pub(super) fn on_claim_stored(&mut self, volume: &Arc<str>) {
        self.claims.get_mut(volume).into_iter().for_each(Claims::note_stored);
        self.advance_claims(volume);
    }

    /// Admits the connections to a volume that have nothing left to wait for.
    pub(super) fn advance_claims(&mut self, volume: &Arc<str>) {
        while let Some(step) = self.claims.get_mut(volume).and_then(Claims::next_step) {
            match step {
                Step::Store(key, record) => {
                    let (mailbox, name) = (self.mailbox.sender(), volume.clone());
                    let done = Box::new(move || mailbox.send(Message::ClaimStored(name)));
                    self.connections[&key].access.volume.store_claim(record, done);
                }
                Step::Admit(key, admission) => self.admit(key, admission),
            }
        }
    }

    fn admit(&mut self, key: ConnectionKey, admission: Option<Admission>) {
        let Some(Connection { state, access, .. }) = self.connections.get_mut(&key) else { return };
        let State::Claiming(invitation) = std::mem::replace(state, State::Ready) else {
            unreachable!("a connection that has ended no longer waits");
        };
        let (run, handovers) =
            (self.settings.incarnation.0, self.claims[&access.volume_name].handovers());
        let opened = Answer::Opened {
            geometry: access.bounds.present_geometry(),
            invitation,
            lineage: Lineage { run, handovers, ..access.volume.identity().lineage },
            volume: Text::of(&access.volume_name),
            is_urgent: access.share.as_ref().is_some_and(Share::is_reserved),
            admission: Trailer(admission),
        };
        self.answer(key, opened);
    }
}
