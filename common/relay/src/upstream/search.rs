//! Finds a connection its target, and another if that one refuses.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use zcstore_protocol::control::link::Call;
use zcstore_protocol::control::{
    Access, Cause, Client, Fault, Features, Host, Intent, Location, Process, Role, Text, Transport,
};
use zcstore_protocol::{ConnectionId, KeyName};
use zcstore_transport::{RelayFabric, Route};

use super::ranking::{self, Candidate, Finding, TargetId, Wanted};
use super::uplinks::{UplinkId, Uplinks};

/// How long a target may take to say whether it has a volume, once another has said that it does.
const LOCATE_TIME: Duration = Duration::from_millis(200);

/// What a client asks for. The fields are those of [`Call::Open`].
#[derive(Clone)]
pub struct Request {
    pub tenant: Text,
    pub volume: Text,
    pub io_timeout: Duration,
    pub access: Access,
    /// The client's own.
    pub features: Features,
    pub client: Client,
    pub process: Option<Process>,
    pub host: Host,
    pub allows_scratch: bool,
}

impl Request {
    fn access_at_target(&self) -> Access {
        if self.access.is_observer() { Access::Observe } else { self.access }
    }
}

/// A connection's way to its target.
#[derive(Clone)]
pub struct Path {
    pub via: UplinkId,
    pub fabric: Arc<dyn RelayFabric>,
    pub route: Route,
    /// Those that both ends of the link have.
    pub features: Features,
    /// Whether other targets can serve the volume too.
    pub is_multi_target: bool,
}

pub struct Search {
    pub request: Request,
    id: ConnectionId,
    key: Option<KeyName>,
    /// Empty unless there is a choice of targets.
    findings: BTreeMap<TargetId, Finding>,
    /// Until then, every target that has been asked is waited for.
    patient_until: Option<Instant>,
    /// Until then, it waits for links that have yet to come up for the first time.
    starting_until: Option<Instant>,
    /// The volume is not served over `shm`.
    avoids_shm: bool,
}

impl Search {
    pub fn new(id: ConnectionId, key: Option<KeyName>, request: Request) -> Self {
        let (findings, patient_until, starting_until, avoids_shm) = Default::default();
        Self { request, id, key, findings, patient_until, starting_until, avoids_shm }
    }

    /// With another key it starts afresh, since targets may answer that one differently.
    pub fn use_key(&mut self, key: Option<KeyName>) {
        if key != self.key {
            *self = Self::new(self.id, key, self.request.clone());
        }
    }

    /// When [`Self::choose`] may decide although nothing has happened.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        self.starting_until.or(self.patient_until).filter(|&until| now < until)
    }

    /// The path to open the connection on, or `None` to wait.
    pub fn choose(&mut self, uplinks: &mut Uplinks, now: Instant) -> Result<Option<Path>, Fault> {
        let Some(via) = self.choose_link(uplinks, now)? else { return Ok(None) };
        let finding = self.findings.get(&via.target);
        Ok(uplinks[via].offer().map(|offer| Path {
            via,
            fabric: match &offer.network_fabric {
                Some(fabric) if self.avoids_shm => fabric.clone(),
                _ => offer.fabric.clone(),
            },
            route: offer.route,
            features: offer.features,
            is_multi_target: matches!(finding, Some(Finding::Found(volume)) if volume.is_shared),
        }))
    }

    fn choose_link(
        &mut self,
        uplinks: &mut Uplinks,
        now: Instant,
    ) -> Result<Option<UplinkId>, Fault> {
        let (key, Request { access, client, .. }) = (self.key, &self.request);
        let wanted = match (*access, client.intent, uplinks.only(key)) {
            (Access::ObserveTarget(index), ..) => {
                let (via, _) = uplinks.with_key(key).nth(index.into()).ok_or_else(|| {
                    Fault::new(Role::Relay, Cause::Invalid, format_args!("has no target {index}"))
                })?;
                return if uplinks.is_up(via) {
                    Ok(Some(via))
                } else {
                    Err(uplinks[via].absence())
                };
            }
            (.., Some(via)) => return uplinks[via].refusal().map_or(Ok(Some(via)), Err),
            (Access::Observe, ..) => Wanted::Any,
            (_, Intent::Resume(admission), _) => Wanted::Volume(admission.volume),
            _ => Wanted::Name,
        };
        self.ask_targets(uplinks, now);
        // The target that has the volume's lock may be only a moment behind the first.
        let starting = uplinks.with_key(key).filter_map(|(via, _)| uplinks[via].starting_until);
        self.starting_until = starting.max().filter(|&until| now < until);
        if self.starting_until.is_some() {
            return Ok(None);
        }
        let is_patient = self.deadline(now).is_some();
        let chosen = ranking::choose(&self.candidates(uplinks, now), wanted, is_patient)?;
        Ok(chosen.map(|target| UplinkId { target, key }))
    }

    /// Asks each target that has come up, and forgets what one that is down has said.
    fn ask_targets(&mut self, uplinks: &mut Uplinks, now: Instant) {
        for via in uplinks.with_key(self.key).map(|(via, _)| via).collect::<Vec<_>>() {
            let finding = self.findings.entry(via.target).or_insert(Finding::Down);
            match (uplinks.is_up(via), &*finding) {
                (true, Finding::Down | Finding::Unfit(_)) => {
                    let Request { tenant, volume, .. } = self.request.clone();
                    let access = self.request.access_at_target();
                    uplinks.call(via, self.id, Call::Locate { tenant, volume, access });
                    *finding = Finding::Asked;
                    self.patient_until.get_or_insert(now + LOCATE_TIME);
                }
                (true, _) | (false, Finding::Refused(_)) => {}
                (false, _) => {
                    *finding = uplinks[via].refusal().map_or(Finding::Down, Finding::Unfit)
                }
            }
        }
    }

    fn candidates<'a>(&'a self, uplinks: &'a Uplinks, now: Instant) -> Vec<Candidate<'a>> {
        let candidate = |(via, address): (UplinkId, &'a str)| Candidate {
            id: via.target,
            address,
            is_suspect: uplinks[via].suspect_until.is_some_and(|until| now < until),
            finding: self.findings.get(&via.target).unwrap_or(&Finding::Down),
            listed: uplinks.look_up(via, &self.request.tenant, &self.request.volume),
        };
        uplinks.with_key(self.key).map(candidate).collect()
    }

    pub fn on_located(&mut self, via: UplinkId, answer: Result<Location, Fault>) {
        if let Some(finding @ Finding::Asked) = self.findings.get_mut(&via.target)
            && via.key == self.key
        {
            *finding = answer.map_or_else(Finding::Missing, Finding::Found);
        }
    }

    /// Asks the target of a path that has been chosen to open the connection.
    pub fn open(&self, path: &Path, uplinks: &mut Uplinks) {
        let Request {
            tenant,
            volume,
            io_timeout,
            features,
            client,
            process,
            host,
            allows_scratch,
            ..
        } = self.request.clone();
        let open = Call::Open {
            tenant,
            volume,
            transport: path.fabric.transport(),
            io_timeout,
            access: self.request.access_at_target(),
            features: features & path.features,
            client,
            process,
            host,
            allows_scratch,
        };
        uplinks.call(path.via, self.id, open);
    }

    /// That target has refused. The search goes on only if the target cannot have recorded the
    /// client's epoch, since the next one would take a recorded epoch for a newer connection's.
    pub fn on_refused(
        &mut self,
        path: &Path,
        fault: Fault,
        uplinks: &mut Uplinks,
        now: Instant,
    ) -> Result<(), Fault> {
        let via = path.via;
        let can_avoid_shm = path.fabric.transport() == Transport::Shm
            && uplinks[via].offer().is_some_and(|offer| offer.network_fabric.is_some());
        match fault.cause() {
            // The target has made nothing of the call, so the same id can be opened again.
            Cause::OtherFabric if can_avoid_shm => self.avoids_shm = true,
            cause if cause.is_passed_on() && self.findings.contains_key(&via.target) => {
                let refusal = uplinks[via].fault(cause, fault.reason.as_str());
                self.findings.insert(via.target, Finding::Refused(refusal));
                uplinks.call(via, self.id, Call::Close);
            }
            // It has failed to store a record. The client's next try had better go elsewhere.
            Cause::Disconnected | Cause::Io | Cause::NoSpace if path.is_multi_target => {
                uplinks.suspect(via, now);
                return Err(fault);
            }
            _ => return Err(fault),
        }
        Ok(())
    }

    /// Why no path has been found in time, if a target is missing.
    pub fn absence(&self, uplinks: &Uplinks, now: Instant) -> Option<Fault> {
        match uplinks.only(self.key) {
            Some(via) => (!uplinks.is_up(via)).then(|| uplinks[via].absence()),
            None => ranking::absence(&self.candidates(uplinks, now)),
        }
    }
}
