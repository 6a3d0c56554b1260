//! One initiator's connection at the relay, from its first message to the release of its regions.
//!
//! This file has its phases and their deadlines. `calls.rs` takes it through set-up, and whatever
//! goes wrong ends the whole of it, in `ending.rs`.

mod calls;
mod ending;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use zcstore_metrics::Presence;
use zcstore_protocol::control::channel::Answer;
use zcstore_protocol::control::{Access, Blob, Fault, Role, Text, Transport, link};
use zcstore_protocol::{Bounds, ConnectionId, Depth};
use zcstore_transport::{Messages, RelayAttachment, RelayChannel};
use zcstore_worker::{Notice, TaskId};

use crate::fences::Fence;
use crate::shared::Shared;
use crate::task::Report;
use crate::uplink::UplinkId;

/// What the connection is waiting for.
enum Phase {
    Preamble,
    Open,
    /// A link to the target, and the acknowledgement of earlier fences.
    Admission {
        volume: Text,
        access: Access,
        place: Fence,
    },
    TargetOpened(Transport),
    /// The initiator's next call.
    Call,
    TargetLent,
    TargetSummary,
    QueueAddresses(TaskId, Depth),
    TargetQueueOpened {
        task: TaskId,
        channel_address: Blob,
    },
    /// Requests in flight, before ending for this reason.
    Drain(Fault),
    TargetClosed(Fence),
    QueuesClosed,
}

struct Attached {
    fabric: Box<dyn RelayAttachment>,
    bounds: Bounds,
    is_urgent: bool,
}

pub struct Connection {
    id: ConnectionId,
    tenant: Text,
    pub via: UplinkId,
    presence: Option<Presence>,
    phase: Phase,
    deadline: Option<Instant>,
    io_timeout: Duration,
    queues: BTreeSet<TaskId>,
    /// The queues that are open and have not drained.
    forwarding: BTreeSet<TaskId>,
    queues_opened: usize,
    /// Dropped before the channel, whose closing tells the initiator that its regions are free.
    attached: Option<Attached>,
    channel: Box<dyn RelayChannel>,
}

impl Connection {
    pub fn new(
        id: ConnectionId,
        tenant: Text,
        via: UplinkId,
        channel: Box<dyn RelayChannel>,
        shared: &Shared,
    ) -> Self {
        Self {
            id,
            tenant,
            via,
            presence: None,
            phase: Phase::Preamble,
            deadline: Some(shared.now + shared.patience),
            io_timeout: Duration::ZERO,
            queues: BTreeSet::new(),
            forwarding: BTreeSet::new(),
            queues_opened: 0,
            attached: None,
            channel,
        }
    }

    pub fn channel(&self) -> &dyn RelayChannel {
        &*self.channel
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn is_newcomer(&self) -> bool {
        matches!(self.phase, Phase::Preamble | Phase::Open)
    }

    pub fn awaits_admission(&self) -> bool {
        matches!(self.phase, Phase::Admission { .. })
    }

    pub fn has_served(&self) -> bool {
        self.queues_opened > 0
    }

    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::QueuesClosed) && self.queues.is_empty()
    }

    fn is_ending(&self) -> bool {
        matches!(self.phase, Phase::TargetClosed(_) | Phase::QueuesClosed)
    }

    /// Reads one message and minds the time. Returns whether there may be more to read.
    pub fn visit(&mut self, shared: &mut Shared) -> bool {
        if self.is_ending() {
            if self.deadline.take_if(|deadline| shared.now >= *deadline).is_some() {
                // We go on waiting, but an initiator that is closing must hear who is late.
                let _ = self.channel.send(&Answer::Ended(self.lateness(shared)));
            }
            return false;
        }
        let read = self.read(shared).and_then(|read| {
            self.try_admission(shared);
            let overdue = !read && self.deadline.is_some_and(|deadline| shared.now >= deadline);
            if overdue { Err(self.lateness(shared)) } else { Ok(read) }
        });
        read.unwrap_or_else(|fault| {
            self.fail(fault, shared);
            false
        })
    }

    pub fn on_notice(&mut self, task: TaskId, notice: Notice<Report>, shared: &mut Shared) {
        match (notice, &self.phase) {
            (Notice::Gone, _) => drop(self.queues.remove(&task)),
            (Notice::Report(Report::Failed(fault)), _) => self.fail(fault, shared),
            (
                Notice::Report(Report::Addresses { channel, fabric }),
                &Phase::QueueAddresses(expected, depth),
            ) if task == expected => {
                shared.call(self.via, self.id, link::Call::OpenQueue { depth, address: fabric });
                self.phase = Phase::TargetQueueOpened { task, channel_address: channel };
            }
            (Notice::Report(Report::Open), phase) => {
                self.deadline = self.deadline.filter(|_| !matches!(phase, Phase::Call));
                self.forwarding.insert(task);
            }
            (Notice::Report(Report::Drained), _) => {
                self.forwarding.remove(&task);
                self.end_if_drained(shared);
            }
            _ => {}
        }
    }

    fn lateness(&self, shared: &Shared) -> Fault {
        let late = |role, what: &str| {
            Fault::new(
                role,
                zcstore_protocol::control::Cause::Unknown,
                format!("{what} within {:?}", shared.patience),
            )
        };
        match &self.phase {
            Phase::Preamble | Phase::Open => late(Role::Initiator, "did not open a connection"),
            Phase::Admission { .. } if shared.uplinks[self.via.0].transport().is_none() => {
                shared.uplinks[self.via.0].absence()
            }
            Phase::Admission { .. } => late(Role::Target, "did not fence an earlier connection"),
            Phase::QueueAddresses(..) => late(Role::Relay, "could not create a queue"),
            Phase::Call => {
                let path = self.attached.as_ref().map(|it| it.fabric.path()).unwrap_or_default();
                late(Role::Target, &format!("did not answer on the path {path}"))
            }
            Phase::Drain(why) => why.clone(),
            Phase::TargetClosed(_) => late(Role::Target, "did not fence the connection"),
            _ => late(Role::Target, "did not answer"),
        }
    }
}
