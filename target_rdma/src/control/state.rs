//! What the control thread keeps of links and connections, and the events that reach it.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use zcstore_admin::{Claim, ConnectionNumber};
use zcstore_control::{
    Charge, Command, ConnectionTables, ControlLink, JobGroup, ProbeNumber, Region,
};
use zcstore_metrics::OpenConnection;
use zcstore_protocol::control::link::{Answer, ToRelay, ToTarget};
use zcstore_protocol::control::{
    Allocation, Blob, ClientId, Fault, Location, Process, Role, Text, Transport,
};
use zcstore_protocol::{Bounds, ConnectionId, Incarnation, KeyName, RegionId, RelayId};
use zcstore_transport::{Error, Link, TargetAttachment};
use zcstore_volume::{Problem, SharedEvent};
use zcstore_worker::TaskId;

use super::Target;
use super::locking::Locking;
use super::mapping::{MapId, MapJobs};
use crate::catalog::{Grant, ServedVolume, VolumeKey};
use crate::claims::{ClaimRequest, Claims};
use crate::queue::{HoldId, QueuePlan};

/// What the control thread waits on, in the order that it attends to them. Older links come first,
/// so that a link's loss is seen before what its successor asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Shutdown,
    Workers,
    Mailbox,
    /// The failure of a fabric's device.
    Fabric,
    Link(LinkId),
    /// The deadline of a connection's map.
    Map(ConnectionKey),
    Listener,
}

/// What other threads tell the control thread.
pub enum Message {
    JobDone(ConnectionKey, Outcome),
    ClaimStored(VolumeKey),
    Shared(VolumeKey, SharedEvent),
    Mapped(VolumeKey, ConnectionKey, MapId, Allocation),
    Command(Command<Target>),
}

/// The result of a connection's background job.
pub enum Outcome {
    Attached(Result<(Arc<dyn TargetAttachment>, Blob), Error>),
    Imported(Result<Region, Error>),
    Planned(Result<(Box<QueuePlan>, Charge), Error>),
    /// What came with a call has been dropped, and the call is refused for this reason.
    Discarded(Fault),
    Released,
}

/// Names a link, in order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId(pub u64);

/// A stream that has yet to say hello.
pub struct Handshake {
    pub link: Link,
    pub deadline: Instant,
}

/// A link that has been welcomed.
pub struct RelayLink {
    pub link: ControlLink<ToRelay, ToTarget>,
    pub origin: Origin,
    pub connections: usize,
    pub checks: Vec<LivenessCheck>,
    pub _charge: Charge,
}

/// Who made a link.
#[derive(Clone, Copy)]
pub struct Origin {
    pub relay: RelayId,
    pub incarnation: Incarnation,
    pub address: IpAddr,
    pub key: Option<KeyName>,
}

impl Origin {
    /// Whether both links are one relay's with one key, of which it has only one at a time.
    /// Machines that were cloned from one image share an id, but neither an address nor a run.
    pub fn is_same_as(&self, other: &Self) -> bool {
        (self.relay, self.key) == (other.relay, other.key)
            && (self.address == other.address || self.incarnation == other.incarnation)
    }
}

/// A connection that waits to learn whether the link of another is still there.
pub struct LivenessCheck {
    pub probe: ProbeNumber,
    pub waiting: ConnectionKey,
    pub awaited: ConnectionKey,
}

/// Names a connection among those of all links.
pub type ConnectionKey = (LinkId, ConnectionId);

pub struct Connection {
    pub state: State,
    pub number: ConnectionNumber,
    pub since: Instant,
    pub initiator: Initiator,
    pub grant: Grant,
    pub claim: Claim,
    /// With no regions.
    pub bounds: Bounds,
    /// An observer is not counted, and opens no queue.
    pub presence: Option<OpenConnection>,
    pub transport: Transport,
    pub tables: ConnectionTables,
    pub attachment: Option<Arc<dyn TargetAttachment>>,
    /// A background job of its own is running. It never has two.
    pub has_job: bool,
    pub was_admitted: bool,
    pub has_served: bool,
    /// Its relay has closed it, and waits for the answer.
    pub is_closed: bool,
    pub _charge: Charge,
}

/// Who has opened a connection.
pub struct Initiator {
    pub tenant: Text,
    /// The tenant, as messages name it.
    pub holder: Arc<str>,
    pub job_group: JobGroup,
    pub relay: SocketAddr,
    /// The key that its link has proved.
    pub key: Option<KeyName>,
    pub process: Option<Process>,
    pub client: Option<ClientId>,
    pub is_resuming: bool,
}

/// A volume that is in the catalog, or has left it and is still being used.
pub struct VolumeState {
    pub served: Arc<ServedVolume>,
    pub is_in_catalog: bool,
    pub claims: Claims<ConnectionKey>,
    pub connections: BTreeSet<ConnectionKey>,
    pub hold: Option<WriteHold>,
    pub maps: MapJobs,
    /// If other targets can serve it too.
    pub locking: Option<Locking>,
}

/// A pause in a volume's writes.
pub struct WriteHold {
    pub id: HoldId,
    /// The queues that may still have something in the volume.
    pub unconfirmed: BTreeSet<TaskId>,
    /// Is told when there are none.
    pub on_held: mpsc::Sender<()>,
}

/// What a connection is waiting for. A call is in turn only when it is `Ready`.
pub enum State {
    /// The fabric, in the background. It asks for its volume next.
    Attaching(ClaimRequest),
    /// A shared volume's storage, and for a writer its lock. It keeps the fabric's invitation for its
    /// answer.
    Inspecting(ClaimRequest, Blob),
    /// Its volume's claims.
    Claiming(Blob),
    /// The relay's next call.
    Ready,
    /// The release of what came with a call that is refused, in the background.
    Refusing,
    /// Its volume's map of this range, in the background.
    Mapping(MapId, Range<u64>),
    /// A new region, in the background.
    Importing,
    /// Its queues, to accept requests in the new region.
    AddingRegion,
    /// Its queues, to finish with a region.
    RemovingRegion(RegionId),
    /// That region's release, in the background.
    ReleasingRegion,
    /// A new queue, in the background.
    Planning,
    /// The new queue's address, from its worker.
    Addressing(TaskId),
    /// The end of a queue that is closed or refused. This answer follows.
    DroppingQueue(TaskId, Box<Answer>),
    /// The relay's `Close`. The queues stay until then: if they went now, the relay might see that
    /// before it reads the reason.
    Failed,
    /// The end of every queue, and so of every request.
    Fencing,
    /// The release of its regions and its fabric, in the background.
    Releasing,
}

impl VolumeState {
    pub fn location(&self) -> Location {
        let shared = self.served.volume.shared();
        Location {
            id: shared.is_none_or(|it| it.is_known()).then(|| self.served.volume.identity().id),
            is_shared: shared.is_some(),
            has_lock: self.locking.as_ref().is_some_and(Locking::has_lock),
        }
    }

    pub fn problem(&self) -> Option<Problem> {
        self.served.volume.shared()?.problem()
    }

    /// Whether it has no connection, and nothing left to do for one.
    pub fn is_at_rest(&self) -> bool {
        self.connections.is_empty()
            && !self.claims.is_storing()
            && self.locking.as_ref().is_none_or(Locking::is_at_rest)
    }
}

impl Connection {
    pub fn volume(&self) -> VolumeKey {
        self.grant.served.key
    }

    pub fn is_writer(&self) -> bool {
        self.claim != Claim::ReadOnly
    }
}

/// Who it is, for the log and for administrators.
impl std::fmt::Display for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Initiator { holder, relay, process, .. } = &self.initiator;
        let process = process.map(|it| format!("{it}, ")).unwrap_or_default();
        write!(f, "{} ({holder}, {process}through the relay at {relay})", self.number)
    }
}

impl State {
    /// Whether the relay has been told that it is open, and not that it has ended.
    pub fn is_open(&self) -> bool {
        !matches!(self, Self::Attaching(_) | Self::Inspecting(..) | Self::Claiming(_))
            && !self.has_ended()
    }

    pub fn is_fenced(&self) -> bool {
        matches!(self, Self::Fencing | Self::Releasing)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Failed | Self::Fencing | Self::Releasing)
    }
}

/// The fault for an error in talking to a relay.
pub fn blame(error: Error) -> Fault {
    error.blame(Role::Target, Role::Relay)
}
