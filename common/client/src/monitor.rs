//! A tenant's view of its volumes.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{Access, ClaimSummary, Summary, Transport, VolumeId};
use zcstore_protocol::limits::{MAX_TARGETS, MAX_TENANTS};
use zcstore_relay::PrivateRelay;

use crate::dial::Dialer;
use crate::disk::Purpose;
use crate::{Connection, Error, Geometry, Options};

/// How long one of several targets may take before it is left out.
const TARGET_TIMEOUT: Duration = Duration::from_secs(2);

/// Connections that only ask what their tenant has, and what that tenant is doing.
#[derive(Debug)]
pub struct Monitor {
    first: Connection,
    targets: Vec<TargetStatus>,
    /// If there are several targets: one to each that serves the tenant, with that one's address.
    observers: Vec<(String, Connection)>,
}

/// One of the targets of the relay, or of a direct client.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TargetStatus {
    /// As it was given.
    pub address: String,
    /// Whether it answered when the monitor was opened.
    pub is_up: bool,
    /// The fabric that is preferred for it, if it is up.
    pub transport: Option<&'static str>,
    /// Whether that fabric is encrypted. Only `tcp` can be.
    pub is_encrypted: bool,
    /// Why it is not up or does not serve the tenant, if that is known.
    pub problem: Option<String>,
}

/// A target through which a volume can be reached.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VolumePath {
    /// The target's address.
    pub target: String,
    /// Whether the volume is being served there. If not, the target is a standby.
    pub is_active: bool,
    /// Why the target cannot serve it now, if so.
    pub problem: Option<String>,
}

/// Who has the claim that keeps other writers from a volume.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClaimStatus {
    /// The client's tenant.
    pub tenant: String,
    /// The name of the client's machine. Empty if the client has not given one.
    pub host: String,
    /// When the client was last known to be connected, unless it is now.
    pub away_since: Option<SystemTime>,
}

impl ClaimStatus {
    pub(crate) fn new(ClaimSummary { tenant, host, away_since }: ClaimSummary) -> Self {
        let epoch = SystemTime::UNIX_EPOCH;
        let time = |seconds| epoch.checked_add(Duration::from_secs(seconds)).unwrap_or(epoch);
        Self {
            tenant: tenant.to_string(),
            host: host.to_string(),
            away_since: away_since.map(time),
        }
    }
}

/// One volume. The counts are the tenant's own, over all its connections.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VolumeStatus {
    /// Empty for a target's default tenant.
    pub tenant: String,
    /// Empty for a target's default volume.
    pub name: String,
    /// Its size, and whether the tenant may write it.
    pub geometry: Geometry,
    /// Connections that are open now.
    pub connections: u64,
    /// Requests at the target now.
    pub in_flight: u64,
    /// Reads that have succeeded since the target started.
    pub reads: u64,
    /// Their bytes.
    pub read_bytes: u64,
    /// Writes that have succeeded.
    pub writes: u64,
    /// Their bytes.
    pub written_bytes: u64,
    /// Requests that have failed.
    pub errors: u64,
    /// Requests that the scheduler has made wait.
    pub throttled: u64,
    /// Whether any tenant has it open for writing. It is never `None`.
    pub has_writer: Option<bool>,
    /// Whether several targets can serve it.
    pub is_shared: bool,
    /// The targets that have it and are up.
    pub paths: Vec<VolumePath>,
    /// The claim on it, as the target that has its lock sees that.
    pub claim: Option<ClaimStatus>,
    id: Option<VolumeId>,
    has_lock: bool,
}

impl Monitor {
    /// Connects. [`Options::access`] is ignored.
    pub fn open(options: &Options) -> Result<Self, Error> {
        Self::sharing(options, None)
    }

    pub(crate) fn sharing(
        options: &Options,
        mut relay: Option<Arc<PrivateRelay>>,
    ) -> Result<Self, Error> {
        let mut observe = |options: &Options, access| {
            let dialer = Dialer::sharing(options, &mut relay)?;
            Connection::start(options, Purpose::Monitor(access), dialer)
        };
        let first = observe(options, Access::Observe)?;
        let (mut targets, mut observers) = (list_targets(&first)?, Vec::new());
        if targets.len() > 1 {
            let options = Options {
                volume: None,
                control_timeout: options.control_timeout.min(TARGET_TIMEOUT),
                ..options.clone()
            };
            // A relay would log and count each question about a target that is down.
            let is_worth_asking = |target: &TargetStatus| target.is_up || options.direct.is_some();
            for (index, target) in
                (0..).zip(&mut targets).filter(|(_, target)| is_worth_asking(target))
            {
                match observe(&options, Access::ObserveTarget(index)) {
                    Ok(observer) if target.is_up => {
                        observers.push((target.address.clone(), observer))
                    }
                    // It has come up since it was listed.
                    Ok(_) => {}
                    Err(error) => {
                        target.is_up &= matches!(
                            error.cause(),
                            crate::Cause::Denied | crate::Cause::NoSuchVolume
                        );
                        target.problem = Some(error.to_string());
                    }
                }
            }
        }
        Ok(Self { first, targets, observers })
    }

    /// The name of the transport to the target that answered first.
    pub fn transport(&self) -> &str {
        self.first.transport()
    }

    /// The targets, in order of preference.
    pub fn targets(&self) -> &[TargetStatus] {
        &self.targets
    }

    /// A connection to each target that serves the tenant.
    pub(crate) fn connections(&self) -> impl Iterator<Item = &Connection> {
        let only = self.observers.is_empty().then_some(&self.first);
        only.into_iter().chain(self.observers.iter().map(|(_, observer)| observer))
    }

    /// Every volume that the tenant may use, as it is now. The counts of one that several targets have
    /// are added up, and a target that has stopped answering is left out. Of a pool's volumes, it has
    /// those that are open.
    pub fn volumes(&self) -> Result<Vec<VolumeStatus>, Error> {
        if self.observers.is_empty() {
            let only = self.targets.first().filter(|_| self.targets.len() == 1);
            return list_volumes(&self.first, only.map(|target| target.address.as_str()));
        }
        let mut volumes: Vec<VolumeStatus> = Vec::new();
        for found in self
            .observers
            .iter()
            .flat_map(|(target, observer)| list_volumes(observer, Some(target)))
            .flatten()
        {
            match volumes.iter_mut().find(|known| known.is_same_as(&found)) {
                Some(known) => known.merge(found),
                None => volumes.push(found),
            }
        }
        Ok(volumes)
    }
}

fn list_targets(observer: &Connection) -> Result<Vec<TargetStatus>, Error> {
    let mut targets = Vec::new();
    for index in 0..MAX_TARGETS as u16 {
        let Answer::TargetSummary(Some(target)) =
            observer.disk.ask(Call::SummarizeTarget(index))?
        else {
            break;
        };
        targets.push(TargetStatus {
            address: target.address.to_string(),
            is_up: target.is_up,
            transport: target.transport.map(Transport::name),
            is_encrypted: target.is_encrypted,
            problem: None,
        });
    }
    Ok(targets)
}

fn list_volumes(observer: &Connection, target: Option<&str>) -> Result<Vec<VolumeStatus>, Error> {
    let mut volumes = Vec::new();
    for index in 0..MAX_TENANTS as u32 {
        let Answer::Summary(Some(summary)) = observer.disk.ask(Call::Summarize(index))? else {
            break;
        };
        volumes.push(VolumeStatus::new(summary, target));
    }
    Ok(volumes)
}

impl VolumeStatus {
    fn new(
        Summary {
            tenant,
            volume,
            geometry,
            is_durable,
            activity,
            has_writer,
            location,
            problem,
            claim,
            is_scratch,
            writers: _,
        }: Summary,
        target: Option<&str>,
    ) -> Self {
        let path = |target: &str| VolumePath {
            target: target.into(),
            is_active: !location.is_shared || location.has_lock || activity.connections > 0,
            problem: problem.as_ref().map(ToString::to_string),
        };
        Self {
            tenant: tenant.to_string(),
            name: volume.to_string(),
            geometry: Geometry::new(geometry, is_durable, is_scratch),
            connections: activity.connections,
            in_flight: activity.in_flight,
            reads: activity.reads,
            read_bytes: activity.read_bytes,
            writes: activity.writes,
            written_bytes: activity.written_bytes,
            errors: activity.errors,
            throttled: activity.throttled,
            has_writer: Some(has_writer),
            is_shared: location.is_shared,
            paths: target.map(path).into_iter().collect(),
            claim: claim.map(ClaimStatus::new),
            id: location.id,
            has_lock: location.has_lock,
        }
    }

    /// Whether both describe one volume. Two targets may have different ones under one name.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.name == other.name
            && match self.id.zip(other.id) {
                Some((ours, theirs)) => ours == theirs,
                None => {
                    (self.is_shared && other.is_shared)
                        || self.paths.first().map(|path| &path.target)
                            == other.paths.first().map(|path| &path.target)
                }
            }
    }

    fn merge(&mut self, other: Self) {
        for (sum, more) in [
            (&mut self.connections, other.connections),
            (&mut self.in_flight, other.in_flight),
            (&mut self.reads, other.reads),
            (&mut self.read_bytes, other.read_bytes),
            (&mut self.writes, other.writes),
            (&mut self.written_bytes, other.written_bytes),
            (&mut self.errors, other.errors),
            (&mut self.throttled, other.throttled),
        ] {
            *sum = sum.saturating_add(more);
        }
        // A standby learns of growth only when it is next used.
        if other.geometry.capacity > self.geometry.capacity {
            self.geometry = other.geometry;
        }
        (self.has_writer, self.id) = (self.has_writer.max(other.has_writer), self.id.or(other.id));
        // A standby knows only what it last read. Without a lock holder, the latest news counts.
        let rank = |status: &Self| {
            let away_since = status.claim.as_ref().map(|claim| claim.away_since);
            (status.has_lock, away_since == Some(None), away_since)
        };
        if rank(&other) > rank(self) {
            (self.claim, self.has_lock) = (other.claim, other.has_lock);
        }
        self.paths.extend(other.paths);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(has_lock: bool, claim: Option<(&str, Option<u64>)>) -> VolumeStatus {
        let claim = claim.map(|(host, away_since)| ClaimSummary {
            tenant: Default::default(),
            host: host.to_owned().into(),
            away_since,
        });
        let summary = Summary {
            tenant: Default::default(),
            volume: Default::default(),
            geometry: crate::disk::identity::tests::negotiated().geometry,
            is_durable: true,
            is_scratch: false,
            activity: zcstore_protocol::control::decode(&[0; 8]).unwrap(),
            has_writer: false,
            location: zcstore_protocol::control::Location { id: None, is_shared: true, has_lock },
            problem: None,
            claim,
            writers: Default::default(),
        };
        VolumeStatus::new(summary, None)
    }

    #[test]
    fn the_lock_holder_knows_the_claim_best_and_then_the_latest_news() {
        for (better, worse) in [
            (view(true, None), view(false, Some(("stale", None)))),
            (view(true, Some(("new", Some(1)))), view(false, Some(("stale", Some(u64::MAX))))),
            (view(false, Some(("new", Some(2)))), view(false, Some(("stale", Some(1))))),
        ] {
            for (mut merged, other) in [(better.clone(), worse.clone()), (worse, better.clone())] {
                merged.merge(other);
                assert_eq!(merged.claim, better.claim);
            }
        }
    }
}
