//! One connection: the states of its life, the call that it is in, and what can happen to it.

use std::collections::BTreeSet;
use std::fmt;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use zcstore_admin::{Claim, ConnectionNumber};
use zcstore_control::{Charge, ConnectionTables, JobGroup, Region};
use zcstore_metrics::OpenConnection;
use zcstore_os::host;
use zcstore_protocol::control::link::{Answer, Call};
use zcstore_protocol::control::{
    Admission, Allocation, Blob, ClientId, Fault, Host, Process, Role, Text, Transport, shown_name,
};
use zcstore_protocol::{Bounds, ConnectionId, Depth, KeyName, RegionId};
use zcstore_transport::{Error, TargetAttachment};
use zcstore_worker::{TaskEvent, TaskId};

use super::commanding::{CommandId, CommandNews, Running};
use super::nvme::HostOrigin;
use super::relay_link::LinkId;
use crate::admission::Applicant;
use crate::catalog::{Grant, VolumeKey};
use crate::queue::{HoldId, QueuePlan, Report};

/// Names a connection among those of all links.
pub type ConnectionKey = (LinkId, ConnectionId);

/// What a connection has in every state.
pub struct Connection {
    pub key: ConnectionKey,
    pub number: ConnectionNumber,
    pub since: Instant,
    pub initiator: Initiator,
    pub grant: Grant,
    /// The name in its `Open`, which its commands are about.
    pub asked_for: Text,
    pub claim: Claim,
    /// It writes, or stands by and is told that it could.
    pub could_write: bool,
    /// With no regions.
    pub bounds: Bounds,
    /// An observer is not counted, and opens no queue.
    pub presence: Option<OpenConnection>,
    pub transport: Transport,
    /// Its queues that may still have something in a volume whose writes are held.
    pub unheld: BTreeSet<TaskId>,
    pub was_admitted: bool,
    pub has_served: bool,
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
    pub host: Host,
    pub client: ClientId,
    pub is_resuming: bool,
    /// If it is an NVMe host.
    pub nvme: Option<HostOrigin>,
}

pub enum State {
    /// The fabric is being set up, in the background.
    Attaching(Applicant),
    /// It waits for admission, with the fabric's invitation for its answer.
    Applying(Arc<dyn TargetAttachment>, Blob),
    Open(Open),
    Closing(Closing),
}

pub struct Open {
    pub attachment: Arc<dyn TargetAttachment>,
    pub tables: ConnectionTables,
    /// The relay makes its next call only when this is `None`.
    pub call: Option<Pending>,
    pub command: Option<Running>,
}

/// Where a call has got to.
pub enum Progress {
    Waits(Pending),
    Answered(Answer),
}

/// What a call is waiting for.
pub enum Pending {
    /// A job of the connection's own, in the background. It never has two.
    Job,
    /// Its volume's map of this range.
    Map(MapId, Range<u64>),
    /// Its queues, to accept requests in a new region.
    AddingRegion,
    /// Its queues, to finish with a region.
    RemovingRegion(RegionId),
    /// A new queue's address, from its worker.
    Address(TaskId),
    /// The end of a queue that is closed or refused. This answer follows.
    QueueGone(TaskId, Box<Answer>),
    /// Its volume's record.
    Release,
    /// Its command's result, for a moment.
    Report,
}

pub struct Closing {
    pub stage: Stage,
    pub attachment: Option<Arc<dyn TargetAttachment>>,
    pub tables: ConnectionTables,
    pub has_job: bool,
    /// Its relay has closed it, and waits for the answer.
    pub is_closed: bool,
}

/// What a connection that has ended is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// The relay's `Close`. The queues stay until then: if they went now, the relay might see that
    /// before it reads the reason.
    Failed,
    /// The end of every queue, and so of every request.
    Fencing,
    /// The release of its regions and its fabric, in the background.
    Releasing,
}

pub enum Event {
    Call(Call),
    /// An NVMe controller's way to open a queue, which is inside the attachment.
    HostQueue(Depth, Arc<dyn TargetAttachment>),
    JobDone(Outcome),
    Task(TaskId, TaskEvent<Report>),
    /// With no map if the volume is too slow.
    Mapped(Option<(MapId, Allocation)>),
    /// With no result if the command goes on.
    Reported(Option<(CommandId, CommandNews)>),
    Admitted {
        admission: Admission,
        has_lasting_claim: bool,
    },
    Refused(Fault),
    Released(Result<(), Fault>),
    /// Tell the relay why, and fence it without waiting for the relay, which may be frozen or cut off.
    End(Fault),
    LinkLost,
    /// Its queues are to give the volume nothing more, for a snapshot.
    Hold(HoldId),
    Resume,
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

/// Names one job that maps a volume, so that a late one is not taken for the connection's next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MapId(pub u64);

impl Connection {
    pub fn volume(&self) -> VolumeKey {
        self.grant.served.key
    }

    pub fn is_writer(&self) -> bool {
        self.claim != Claim::ReadOnly
    }

    /// Whether it is that of an NVMe controller which is not active, and could be.
    pub fn is_standby(&self) -> bool {
        self.initiator.nvme.is_some() && self.could_write && !self.is_writer()
    }

    pub fn fabric(&self) -> String {
        let nvme = self.initiator.nvme.as_ref();
        nvme.map_or(self.transport.to_string(), |origin| origin.fabric.to_string())
    }
}

/// Who it is, for the log and for administrators.
impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, {})", self.number, self.initiator.holder, self.initiator.whereabouts())
    }
}

impl Initiator {
    /// One that has no key, and does not resume.
    pub fn new(tenant: Text, relay: SocketAddr, host: Host, client: ClientId) -> Self {
        Self {
            holder: Self::holder_of(&tenant),
            // The same for a tenant in every catalog.
            job_group: JobGroup(u128::from_le_bytes(host::digest(tenant.as_str())) as u64),
            tenant,
            relay,
            key: None,
            process: None,
            host,
            client,
            is_resuming: false,
            nvme: None,
        }
    }

    pub fn holder_of(tenant: &Text) -> Arc<str> {
        format!("tenant '{}'", shown_name(tenant.as_str())).into()
    }

    /// For those who know nothing of this target's connections.
    pub fn in_brief(&self) -> String {
        format!("{} on host '{}'", self.holder, self.host.name)
    }

    pub fn whereabouts(&self) -> String {
        let process = self.process.map(|process| format!("{process}, ")).unwrap_or_default();
        let host = if self.host.name.as_str().is_empty() {
            "".into()
        } else {
            format!("host {}, ", self.host.name)
        };
        format!("{host}{process}from {}", self.relay)
    }
}

impl State {
    pub fn tables(&self) -> Option<&ConnectionTables> {
        match self {
            Self::Attaching(_) | Self::Applying(..) => None,
            Self::Open(Open { tables, .. }) | Self::Closing(Closing { tables, .. }) => Some(tables),
        }
    }

    /// The task of every queue.
    pub fn tasks(&self) -> impl Iterator<Item = TaskId> {
        self.tables().into_iter().flat_map(ConnectionTables::tasks)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Closing(_))
    }
}

impl Closing {
    /// One that has no regions and no queues.
    pub fn with(attachment: Option<Arc<dyn TargetAttachment>>) -> Self {
        let (stage, tables) = (Stage::Failed, ConnectionTables::default());
        Self { stage, attachment, tables, has_job: false, is_closed: false }
    }
}

impl From<State> for Closing {
    fn from(state: State) -> Self {
        match state {
            State::Attaching(_) => Self { has_job: true, ..Self::with(None) },
            State::Applying(attachment, _) => Self::with(Some(attachment)),
            State::Open(Open { attachment, tables, call, .. }) => {
                let has_job = matches!(call, Some(Pending::Job));
                Self { tables, has_job, ..Self::with(Some(attachment)) }
            }
            State::Closing(closing) => closing,
        }
    }
}

/// The text of `fault`, with another name for its link's `peer`, which may be a direct client.
pub fn explain(fault: &Fault, peer: &str) -> String {
    match fault.role {
        Role::Relay => format!("{peer} {}", fault.reason),
        _ => fault.to_string(),
    }
}

/// The fault for an error in talking to a relay.
pub fn blame(error: Error) -> Fault {
    error.blame(Role::Target, Role::Relay)
}
