//! Finds a waiting connection its target, and another if that one refuses.

use std::time::Duration;

use zcstore_protocol::ConnectionId;
use zcstore_protocol::control::link::Call;
use zcstore_protocol::control::{
    Access, Cause, Fault, Intent, Location, Role, TargetSummary, Text, Transport,
};

use super::Relay;
use super::state::{Connection, State, UplinkId};
use crate::search::{Candidate, Finding, Wanted};

/// How long a target may take to say whether it has a volume, once another has said that it does.
const LOCATE_TIME: Duration = Duration::from_millis(200);

impl Relay {
    /// The link for a waiting connection's `Open`, once that is known.
    pub(super) fn choose_path(&mut self, id: ConnectionId) -> Result<Option<UplinkId>, Fault> {
        let Some(Connection { uplink, request: Some(request), .. }) = self.connections.get(&id)
        else {
            return Ok(None);
        };
        let (key, client) = (uplink.key, request.client);
        let wanted = match (request.access, client.intent, &self.targets[..]) {
            (Access::ObserveTarget(index), ..) => {
                let unknown = || {
                    Fault::new(Role::Relay, Cause::Invalid, format_args!("has no target {index}"))
                };
                let via = UplinkId {
                    target: self.targets.get(usize::from(index)).ok_or_else(unknown)?.0,
                    key,
                };
                return self.uplinks[&via]
                    .offer()
                    .map(|_| Some(via))
                    .ok_or_else(|| self.uplinks[&via].unreachable());
            }
            (.., [(target, _)]) => {
                let via = UplinkId { target: *target, key };
                return self.uplinks[&via].outdated().map_or(Ok(Some(via)), Err);
            }
            (Access::Observe, ..) => Wanted::Any,
            (_, Intent::Resume(admission), _) => Wanted::Volume(admission.volume),
            _ => Wanted::Name,
        };
        self.ask_targets(id);
        let is_suspect = |target| {
            self.uplinks[&UplinkId { target, key }].suspect_until.is_some_and(|it| self.now < it)
        };
        let targets = self.targets.iter().map(|(id, address)| Candidate {
            id: *id,
            address,
            is_suspect: is_suspect(*id),
        });
        let chosen = self.connections[&id].search.choose(&targets.collect::<Vec<_>>(), wanted)?;
        Ok(chosen.map(|target| UplinkId { target, key }))
    }

    /// Asks each target that is up and has not been asked, and forgets what one that is down has said.
    fn ask_targets(&mut self, id: ConnectionId) {
        let Some(Connection { tenant, uplink, request: Some(request), search, locate_by, .. }) =
            self.connections.get_mut(&id)
        else {
            return;
        };
        let locate = Call::Locate {
            tenant: self.tenants[tenant].name.clone(),
            volume: request.volume.clone(),
            access: request.access,
        };
        let mut unasked = Vec::new();
        for &(target, _) in &self.targets {
            let via = UplinkId { target, ..*uplink };
            match (self.uplinks[&via].offer(), search.findings.get(&target)) {
                (Some(_), None | Some(Finding::Outdated(_))) => {
                    search.findings.insert(target, Finding::Asked);
                    unasked.push(via);
                    locate_by.get_or_insert(self.now + LOCATE_TIME);
                }
                (Some(_), Some(_)) | (None, Some(Finding::Refused(_))) => {}
                (None, _) => drop(match self.uplinks[&via].outdated() {
                    Some(fault) => search.findings.insert(target, Finding::Outdated(fault)),
                    None => search.findings.remove(&target),
                }),
            }
        }
        unasked.into_iter().for_each(|via| self.call_on(via, id, locate.clone()));
    }

    pub(super) fn on_located(
        &mut self,
        via: UplinkId,
        id: ConnectionId,
        answer: Result<Location, Fault>,
    ) {
        let connection = self.connections.get_mut(&id).filter(|it| it.uplink.key == via.key);
        if let Some(finding @ Finding::Asked) =
            connection.and_then(|it| it.search.findings.get_mut(&via.target))
        {
            *finding = answer.map_or_else(Finding::Missing, Finding::Found);
            self.must_review_waiting = true;
        }
    }

    /// The target has refused an `Open`. Returns whether the connection waits for another try.
    pub(super) fn try_another_path(
        &mut self,
        id: ConnectionId,
        cause: Cause,
        reason: &Text,
    ) -> bool {
        let Some(Connection { state: State::Opening(offer), uplink, search, avoids_shm, .. }) =
            self.connections.get_mut(&id)
        else {
            return false;
        };
        let via = *uplink;
        match cause {
            // The target has made nothing of the call, so the same id can be opened again.
            Cause::OtherFabric
                if offer.fabric.transport() == Transport::Shm && offer.network_fabric.is_some() =>
            {
                *avoids_shm = true
            }
            Cause::Locked | Cause::Unreachable | Cause::System | Cause::OtherFabric
                if search.findings.contains_key(&via.target) =>
            {
                search.findings.insert(
                    via.target,
                    Finding::Refused(self.uplinks[&via].fault(cause, reason.as_str())),
                );
                self.call_on(via, id, Call::Close);
            }
            // It may have recorded the epoch, so the client must try again, and better elsewhere.
            Cause::Disconnected | Cause::Io | Cause::NoSpace => {
                if let Some(Finding::Found(Location { is_shared: true, .. })) =
                    search.findings.get(&via.target)
                    && let Some(uplink) = self.uplinks.get_mut(&via)
                {
                    uplink.suspect_until = Some(self.now + self.settings.control_timeout);
                }
                return false;
            }
            _ => return false,
        }
        self.wait_again(id);
        self.must_review_waiting = true;
        true
    }

    /// Why a connection that has waited for one of several targets gets none.
    pub(super) fn no_path(&self, connection: &Connection) -> Option<Fault> {
        let is_silent = |it: &&(_, String)| {
            matches!(connection.search.findings.get(&it.0), None | Some(Finding::Asked))
        };
        let silent: Vec<_> =
            self.targets.iter().filter(is_silent).map(|it| it.1.as_str()).collect();
        let reason = format!(
            "at {} is not answering the relay, and no other has the volume",
            silent.join(" or ")
        );
        let outdated = connection.search.outdated(self.targets.iter().map(|target| target.0));
        (self.targets.len() > 1 && !silent.is_empty())
            .then(|| outdated.unwrap_or(Fault::new(Role::Target, Cause::Unreachable, reason)))
    }

    pub(super) fn summarize_target(&self, id: ConnectionId, index: u16) -> Option<TargetSummary> {
        let (target, address) = self.targets.get(usize::from(index))?;
        let uplink = self.uplinks.get(&UplinkId { target: *target, ..self.uplink_of(id)? })?;
        Some(TargetSummary { address: Text::of(address), is_up: uplink.offer().is_some() })
    }
}
