//! What the control thread keeps of links and connections, and the events that reach it.

use std::net::IpAddr;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use zcstore_control::{Charge, ConnectionTables, ControlLink, ProbeNumber, Region};
use zcstore_protocol::control::link::{Answer, ToRelay, ToTarget};
use zcstore_protocol::control::{Blob, Fault, Features, Role, Transport};
use zcstore_protocol::{ConnectionId, Incarnation, KeyName, RegionId, RelayId};
use zcstore_transport::{Error, Link, TargetAttachment};
use zcstore_volume::Volume;
use zcstore_worker::TaskId;

use crate::catalog::{Grant, VolumeAccess};
use crate::claims::ClaimRequest;
use crate::queue::QueuePlan;

/// What the control thread waits on, in the order that it attends to them. Older links come first,
/// so that a link's loss is seen before what its successor asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Shutdown,
    Workers,
    Mailbox,
    Link(LinkId),
    Listener,
}

/// What other threads tell the control thread.
pub enum Message {
    JobDone(ConnectionKey, Outcome),
    ClaimStored(Arc<str>),
    Change(Change, mpsc::Sender<Result<(), String>>),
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

/// An edit of a running target's catalog.
pub enum Change {
    /// Serve a volume that has been opened, under this name, for reading only or not.
    AddVolume(String, Arc<dyn Volume>, bool),
    /// Stop serving a volume. It is refused while the volume has a connection.
    RemoveVolume(String),
    /// Add a tenant, or replace its key and its grants.
    SetTenant(String, Option<KeyName>, Vec<Grant>),
    /// This volume may have grown.
    UpdateCapacity(String),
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
    pub features: Features,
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
    pub access: VolumeAccess,
    pub features: Features,
    pub transport: Transport,
    pub tables: ConnectionTables,
    pub attachment: Option<Arc<dyn TargetAttachment>>,
    /// A background job of its own is running. It never has two.
    pub has_job: bool,
    pub has_served: bool,
    /// Its relay has closed it, and waits for the answer.
    pub is_closed: bool,
    pub _charge: Charge,
}

/// What a connection is waiting for. A call is in turn only when it is `Ready`.
pub enum State {
    /// The fabric, in the background. It asks for its volume next.
    Attaching(ClaimRequest),
    /// Its volume's claims. It keeps the fabric's invitation for its answer.
    Claiming(Blob),
    /// The relay's next call.
    Ready,
    /// The release of what came with a call that is refused, in the background.
    Refusing,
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

impl State {
    /// Whether the relay has been told that it is open, and not that it has ended.
    pub fn is_open(&self) -> bool {
        !matches!(self, Self::Attaching(_) | Self::Claiming(_)) && !self.has_ended()
    }

    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Failed | Self::Fencing | Self::Releasing)
    }
}

/// The fault for an error in talking to a relay.
pub fn blame(error: Error) -> Fault {
    error.blame(Role::Target, Role::Relay)
}
