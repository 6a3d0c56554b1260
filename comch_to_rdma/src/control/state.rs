//! What the control thread keeps of channels and connections, and the events that reach it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use zcstore_control::{Charge, Command, ConnectionTables, JobGroup, Region, RegionChange};
use zcstore_metrics::OpenConnection;
use zcstore_protocol::control::channel::Answer;
use zcstore_protocol::control::{
    Access, Blob, Client, Fault, Features, Host, Role, Text, Transport,
};
use zcstore_protocol::{Bounds, ConnectionId, Depth, KeyName, RegionId};
use zcstore_transport::shm::AllowedPeers;
use zcstore_transport::{ChannelListener, Error, RelayAttachment, RelayChannel};
use zcstore_worker::TaskId;

use super::Relay;
use crate::ChannelId;
use crate::queue::QueuePlan;
use crate::search::{Finding, Search, TargetId};
use crate::uplink::Offer;

/// What the control thread waits on, in the order that it attends to them. Older connections come
/// first, so that an initiator's close is seen before its next open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Shutdown,
    Uplink(UplinkId),
    Workers,
    Mailbox,
    /// The failure of a fabric's device.
    Fabric,
    Connection(ConnectionId),
    Channel(TenantId),
}

/// Names one of a relay's links, of which it has one for each target and key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UplinkId {
    pub target: TargetId,
    pub key: Option<KeyName>,
}

/// Names one of its tenants, each of which has one channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TenantId(pub u64);

impl TenantId {
    pub fn job_group(self) -> JobGroup {
        JobGroup(self.0)
    }
}

pub struct Tenant {
    pub name: Text,
    /// The tenant, as messages name it.
    pub holder: Arc<str>,
    pub channel: ChannelId,
    pub allowed: AllowedPeers,
    /// The key of the links for its new connections.
    pub key: Option<KeyName>,
    /// Until it is removed, or the relay shuts down.
    pub listener: Option<Box<dyn ChannelListener>>,
    /// Channel ends that are being closed in the background.
    pub closing: usize,
}

/// What background threads tell the control thread.
pub enum Message {
    JobDone(ConnectionId, Outcome),
    ChannelClosed(TenantId),
    Command(Command<Relay>),
}

/// The result of a connection's background job.
pub enum Outcome {
    Attached(Result<Arc<dyn RelayAttachment>, Fault>),
    Exported(Result<(Region, Blob), Fault>),
    Planned(Result<(Box<QueuePlan>, Charge), Fault>),
    Released,
}

pub struct Connection {
    pub state: State,
    /// When the present state has lasted too long.
    pub deadline: Option<Instant>,
    /// The wait for the target took more than half of the time for `Open`.
    pub was_opened_late: bool,
    pub since: Instant,
    pub tenant: TenantId,
    /// Until its target is asked, only the key counts.
    pub uplink: UplinkId,
    /// What its targets have said, if there are several, and when to stop waiting for the rest.
    pub search: Search,
    pub locate_by: Option<Instant>,
    /// Its volume is not served over `shm`.
    pub avoids_shm: bool,
    /// Its client is waiting to connect again, perhaps at another target.
    pub has_successor: bool,
    pub channel: Box<dyn RelayChannel>,
    /// Known once the initiator has sent its `Open`.
    pub request: Option<OpenRequest>,
    /// Known once the target has answered that.
    pub volume: Option<OpenVolume>,
    pub attachment: Option<Arc<dyn RelayAttachment>>,
    pub tables: ConnectionTables,
    /// The queues that are open and have not drained.
    pub forwarding: BTreeSet<TaskId>,
    /// A background job of its own is running. It never has two.
    pub has_job: bool,
    pub has_served: bool,
    /// For its channel, and for its hold on the fabric once the target is asked.
    pub peer_charge: Option<Charge>,
    pub attachment_charge: Option<Charge>,
}

/// What an initiator has asked for.
pub struct OpenRequest {
    /// Its own, until the target has answered; then those that all three roles have.
    pub features: Features,
    pub volume: Text,
    pub io_timeout: Duration,
    pub access: Access,
    pub client: Client,
    pub host: Host,
}

/// What the target has granted.
pub struct OpenVolume {
    pub name: Text,
    pub transport: Transport,
    /// With no regions.
    pub bounds: Bounds,
    pub is_urgent: bool,
    pub presence: Option<OpenConnection>,
}

/// What a connection is waiting for. After its `Open`, a call is in turn only when it is `Ready`.
pub enum State {
    /// The initiator's preamble.
    Accepted,
    /// Its `Open`.
    Greeted,
    /// A link to the target, and the end of the connections that it must follow.
    Waiting,
    /// The target's answer to `Open`.
    Opening(Offer),
    /// The fabric, in the background. This answer follows.
    Attaching(Box<Answer>),
    /// The initiator's next call.
    Ready,
    /// The target's summary.
    Summarizing,
    /// The target, to record that the claim no longer lasts.
    ReleasingClaim,
    /// The target's map of a range.
    Mapping,

    /// A new region, in the background.
    Exporting,
    /// The target, to take that region. The queues get this order next.
    Lending(RegionChange),
    /// Its queues, to accept requests in the new region.
    AddingRegion,
    /// Its queues, to finish with a region.
    RemovingRegion(RegionId),
    /// The target, to let go of that region.
    Reclaiming(RegionId),
    /// The release of what was taken back or refused, in the background. This answer follows.
    Discarding(Box<Answer>),

    /// A new queue, in the background.
    Planning,
    /// The new queue's two addresses, from its worker.
    Addressing(TaskId, Depth),
    /// The target's end of that queue. It keeps our address for the initiator.
    Connecting(TaskId, Blob),
    /// The target, to close its end of a queue.
    ClosingQueue(TaskId),
    /// The end of a queue that is closed or refused. This answer follows.
    DroppingQueue(TaskId, Box<Answer>),

    /// Requests in flight, before ending for this reason.
    Draining(Fault),
    /// The target's `Closed`.
    Fencing,
    /// The end of every queue.
    DroppingQueues,
    /// The release of its regions and its fabric, in the background.
    Releasing,
}

impl State {
    pub fn is_handshake(&self) -> bool {
        matches!(self, Self::Accepted | Self::Greeted)
    }

    /// Whether the target has the connection, as far as the relay knows.
    pub fn is_known_to_target(&self) -> bool {
        !self.is_handshake()
            && !matches!(self, Self::Waiting | Self::DroppingQueues | Self::Releasing)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Fencing | Self::DroppingQueues | Self::Releasing)
    }

    /// Whether whatever was under way has been given up.
    pub fn is_ending(&self) -> bool {
        self.has_ended() || matches!(self, Self::Draining(_))
    }
}

impl Connection {
    /// Whether it is ended without its target's word if that is late. The relay can take the memory away
    /// by itself, and somebody is waiting: that memory's owner, or a successor that can go elsewhere.
    pub fn may_be_abandoned(&self) -> bool {
        let is_shared = matches!(self.search.findings.get(&self.uplink.target), Some(Finding::Found(it)) if it.is_shared);
        self.tables.has_borrowed_memory() || (is_shared && self.has_successor)
    }

    /// Who the initiator is, for the log.
    pub fn peer(&self) -> String {
        self.channel.process().map_or("a process on the host".into(), |it| it.to_string())
    }
}

/// The fault for an error in talking to the initiator.
pub fn on_channel(error: Error) -> Fault {
    error.blame(Role::Relay, Role::Initiator)
}

/// The fault for an error in talking to the target.
pub fn on_fabric(error: Error) -> Fault {
    error.blame(Role::Relay, Role::Target)
}
