//! From a connection's `Open` to its answer: find the volume, attach the fabric, and apply for
//! admission.

use std::collections::BTreeSet;

use zcstore_admin::Claim;
use zcstore_control::Footprint;
use zcstore_metrics::OpenConnection;
use zcstore_protocol::control::link::{Answer, Call};
use zcstore_protocol::control::{
    Access, Admission, Blob, Cause, Client, Fault, Features, Intent, Name, Role, Text, Transport,
    shown_name,
};
use zcstore_protocol::limits::MAX_CONNECTIONS;
use zcstore_protocol::{Bounds, Geometry};

use super::Target;
use super::connection::{Connection, ConnectionKey, Event, Initiator, Outcome, State};
use super::links::with_key;
use super::pooled::{PooledKey, Waiter};
use super::volumes::VolumeState;
use crate::admission::{self, Applicant, unavailable};
use crate::catalog::Grant;
use crate::qos::Share;

const ONLY_SCRATCH: &str = "has only a scratch volume, which is for benchmarks and keeps no data; \
    start it with --backing-file FILE, or with --memory SIZE if a restart may discard the data";

/// A connection that has been asked for, and whose grant has been found.
pub struct Opening {
    pub key: ConnectionKey,
    pub initiator: Initiator,
    pub client: Client,
    pub grant: Grant,
    pub asked_for: Text,
    pub claim: Claim,
    pub could_write: bool,
    pub bounds: Bounds,
    pub transport: Transport,
    /// It is no observer.
    pub is_counted: bool,
    pub controller: Option<admission::Controller>,
}

impl Target {
    pub(super) fn on_call(&mut self, key: ConnectionKey, call: Call) {
        let relay = &self.links[&key.0];
        match call {
            Call::Locate { tenant, volume, access } => {
                let location = self.locate(&tenant, &volume, access, relay.peer.key);
                self.answer(key, Answer::Located(location));
            }
            Call::List => self.list(key),
            call if self.connections.contains_key(&key) => {
                self.events.push_back((key, Event::Call(call)))
            }
            Call::Close => {
                self.parked.remove(&key);
                self.answer(key, Answer::Closed)
            }
            Call::Open { .. } if relay.connections >= MAX_CONNECTIONS => {
                let excess = format_args!("opened more than {MAX_CONNECTIONS} connections");
                self.end_link(key.0, Some(Fault::new(Role::Relay, Cause::Protocol, excess)));
            }
            call => {
                if let Err(fault) = self.open(key, call) {
                    self.refuse_open(key, &fault);
                }
            }
        }
    }

    pub(super) fn refuse_open(&mut self, key: ConnectionKey, fault: &Fault) {
        if fault.cause() != Cause::OtherFabric {
            self.meters.events().note_refusal(fault.cause());
        }
        let address = self.links[&key.0].link.route().peer;
        self.report_failure(key, format_args!("a new connection from {address}"), fault);
    }

    fn open(&mut self, key: ConnectionKey, call: Call) -> Result<(), Fault> {
        let Call::Open {
            tenant,
            mut volume,
            transport,
            io_timeout,
            access,
            features,
            mut client,
            process,
            host,
            allows_scratch,
        } = call.clone()
        else {
            return Err(Fault::out_of_turn(Role::Relay));
        };
        features.require(Features::REQUIRED, Role::Initiator)?;
        let (route, link_key) = (self.links[&key.0].link.route(), self.links[&key.0].peer.key);
        if link_key.is_some() && transport == Transport::Tcp {
            self.links[&key.0].features.require(self.settings.secrecy.needs(), Role::Relay)?;
        }
        // It had its tenant's only volume, and there may be a second by now.
        if let (Intent::Resume(admission), "") = (client.intent, volume.as_str())
            && let Some(name) =
                self.catalog.tenant(&tenant).and_then(|own| own.name_of(admission.volume))
        {
            volume = name;
        }
        let mut grant = self.catalog.grant(&tenant, &volume, access, link_key)?.clone();
        let fabric = self.fabrics.iter().find(|fabric| fabric.transport() == transport).cloned();
        let fabric = fabric.ok_or_else(|| {
            let reason = format_args!("asked for {transport}, which is not offered");
            Fault::new(Role::Relay, Cause::Unsupported, reason)
        })?;
        if grant.pool.is_some() && !access.is_observer() {
            let name = Name::parse_any(volume.as_str())
                .map_err(|rule| Fault::new(Role::Initiator, Cause::Invalid, rule))?;
            let (pool, pooled) = (&self.volumes[&grant.served.key], (grant.served.key, name));
            self.check_draft(&pooled, &tenant)?;
            let Some(served) = self.pooled_volume(&pooled) else {
                check_usable(pool, transport)?;
                let user =
                    format!("tenant '{}' on host '{}'", shown_name(tenant.as_str()), host.name);
                self.parked.insert(key, call);
                self.wait_for_pooled(pooled, Waiter::Connection(key), user);
                return Ok(());
            };
            grant = grant.for_volume(&pooled.1, served.clone());
        }

        let mut geometry = grant.geometry();
        let stands_by = matches!(client.intent, Intent::StandBy { .. });
        let claim = match access {
            Access::ReadWrite if !geometry.read_only => Claim::Shared,
            Access::Exclusive(_) if !geometry.read_only => Claim::Exclusive,
            _ => Claim::ReadOnly,
        };
        geometry.read_only = claim == Claim::ReadOnly;
        if !geometry.read_only && grant.served.volume.is_scratch() && !allows_scratch {
            self.links[&key.0].features.require(Features::SCRATCH, Role::Relay)?;
            return Err(Fault::new(Role::Target, Cause::Denied, ONLY_SCRATCH));
        }

        let could_write =
            !std::mem::replace(&mut geometry.read_only, stands_by || claim == Claim::ReadOnly);
        let claim = if stands_by { Claim::ReadOnly } else { claim };
        if let Intent::StandBy { adopts, .. } = &mut client.intent {
            // A reader must not be able to keep writers out.
            adopts.take_if(|_| !could_write);
        }

        let is_resuming = matches!(client.intent, Intent::Resume(_));
        let initiator = Initiator {
            key: link_key,
            process,
            is_resuming,
            ..Initiator::new(tenant, route.peer, host, client.id)
        };
        let (connection, applicant) = self.prepare_connection(Opening {
            key,
            initiator,
            client,
            grant,
            asked_for: volume,
            claim,
            could_write,
            bounds: Bounds::new(geometry, []),
            transport,
            is_counted: !access.is_observer(),
            controller: None,
        })?;
        self.links.add_connection(key.0, || {
            let tenants = self.catalog.tenant_count();
            self.fair_share.charge(&connection.initiator.holder, Footprint::peer(), tenants)
        })?;
        self.start_job(&connection, move || Outcome::Attached(fabric.attach(&route, io_timeout)));
        self.add_connection(connection, State::Attaching(applicant));
        Ok(())
    }

    /// Checks that a connection can be afforded, and makes it.
    pub(super) fn prepare_connection(
        &self,
        opening: Opening,
    ) -> Result<(Connection, Applicant), Fault> {
        let Opening {
            key, initiator, client, grant, claim, transport, is_counted, controller, ..
        } = opening;
        let since = self.date();
        let applicant = Applicant {
            client,
            right: claim,
            tenant: shown_name(initiator.tenant.as_str()).into(),
            host: initiator.host.clone(),
            since,
            description: format!(
                "{} ({}, since {since:.0})",
                initiator.holder,
                initiator.whereabouts()
            ),
            controller,
        };
        let volume = &self.volumes[&grant.served.key];
        let mut cost = Footprint::attachment(transport);
        if is_counted {
            check_usable(volume, transport)?;
            cost = cost.with_connection();
        }
        let charge = match volume.admissions.would_replace(&applicant) {
            // A tenant that has used its quota must still be able to replace a lost connection.
            true => self.fair_share.charge(&initiator.holder, cost, self.catalog.tenant_count())?,
            false => self.charge(&initiator, cost)?,
        };
        let connection = Connection {
            key,
            number: self.next_number,
            since: self.now,
            bounds: Bounds { capacity: grant.served.capacity.clone(), ..opening.bounds },
            presence: is_counted
                .then(|| OpenConnection::new(grant.meter(&initiator.tenant, &self.meters))),
            initiator,
            grant,
            asked_for: opening.asked_for,
            claim,
            could_write: opening.could_write,
            transport,
            unheld: BTreeSet::new(),
            was_admitted: false,
            has_served: false,
            _charge: charge,
        };
        Ok((connection, applicant))
    }

    pub(super) fn add_connection(&mut self, connection: Connection, state: State) {
        self.next_number.0 += u64::from(connection.number == self.next_number);
        self.volume_mut(connection.volume()).connections.insert(connection.key);
        self.connections.insert(connection.key, (connection, state));
    }

    /// Only the tenant that is importing a draft knows of it, and only at that target.
    pub(super) fn check_draft(&self, key: &PooledKey, tenant: &Text) -> Result<(), Fault> {
        if key.1.is_draft() && self.drafts.get(key) != Some(tenant) {
            return Err(Fault::new(Role::Target, Cause::NoSuchVolume, "has given this import up"));
        }
        Ok(())
    }

    /// It applies only once it is attached, so that a take-over that cannot be served fences nobody.
    pub(super) fn apply(&mut self, connection: &Connection, applicant: Applicant) {
        if connection.presence.is_some() {
            self.tell_admissions(
                connection.volume(),
                admission::Event::Apply(connection.key, applicant),
            );
        } else {
            let admitted =
                Event::Admitted { admission: Admission::default(), has_lasting_claim: false };
            self.events.push_back((connection.key, admitted));
        }
    }

    pub(super) fn admit(
        &mut self,
        connection: &mut Connection,
        invitation: Blob,
        admission: Admission,
        has_lasting_claim: bool,
    ) {
        connection.was_admitted = true;
        self.volume_mut(connection.volume()).has_had_writer |= connection.is_writer();
        let Connection { grant, claim, bounds, .. } = &*connection;
        if let Some(presence) = &connection.presence {
            let key = match &connection.initiator.nvme {
                Some(origin) => origin.entry.to_string(),
                None => with_key(connection.initiator.key),
            };
            let claim =
                if connection.is_standby() { "on standby".into() } else { claim.to_string() };
            let (name, fabric) = (shown_name(&grant.name), connection.fabric());
            log::info!("{connection}: opened volume '{name}', {claim}, over {fabric}, {key}");
            if connection.initiator.is_resuming {
                presence.note_reconnect();
            }
        }
        let opened = Answer::Opened {
            geometry: Geometry { read_only: !connection.could_write, ..bounds.present_geometry() },
            invitation,
            lineage: grant.served.volume.identity().lineage,
            volume: Text::of(&grant.name),
            is_urgent: grant.share.as_ref().is_some_and(Share::is_reserved),
            admission,
            has_lasting_claim,
            is_scratch: grant.served.volume.is_scratch(),
        };
        self.answer(connection.key, opened);
    }
}

/// It takes a volume, or what stands for a pool.
pub fn check_usable(volume: &VolumeState, transport: Transport) -> Result<(), Fault> {
    volume.unavailability().map_or(Ok(()), Err)?;
    // The relay could not take a client's memory away from us if we froze.
    if volume.served.is_multi_target() && transport == Transport::Shm {
        let reason = "does not serve a volume on Ceph over shm; use --transport tcp";
        return Err(Fault::new(Role::Target, Cause::OtherFabric, reason));
    }
    // Asking again would take seconds, which the client can spend on another target.
    let unreachable = volume.problem().filter(|problem| problem.cause == Cause::Unreachable);
    unreachable.map_or(Ok(()), |problem| Err(unavailable(&problem)))
}
