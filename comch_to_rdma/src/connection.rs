//! One initiator's connection at the relay, from its first message to the release of its regions.
//!
//! Each call of the initiator becomes a call to the target. Whatever goes wrong ends the whole
//! connection, always by the same steps: the target fences it, the workers close its queues, and
//! only then is the initiator's memory let go.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use zcstore_metrics::{Presence, Recorder};
use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{
    Access, Blob, Fault, Features, Preamble, Purpose, Role, Text, Transport, link,
};
use zcstore_protocol::{Bounds, ConnectionId, Depth, limits};
use zcstore_transport::{Error, Messages, RelayAttachment, RelayChannel};
use zcstore_worker::{Notice, TaskId};

use crate::fences::Fence;
use crate::forward::Broken;
use crate::shared::Shared;
use crate::task::{Order, QueuePlan, Report};
use crate::uplink::UplinkId;

/// How long requests in flight get to finish when relay or target shuts down.
const DRAIN_TIME: Duration = Duration::from_millis(700);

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

    /// Lets go of the regions, and then says so.
    pub fn release(mut self) {
        self.attached = None;
        // An initiator that has gone needs no answer.
        let _ = self.channel.send(&Answer::Closed);
    }

    fn is_ending(&self) -> bool {
        matches!(self.phase, Phase::TargetClosed(_) | Phase::QueuesClosed)
    }

    fn is_known_to_target(&self) -> bool {
        use Phase::{Admission, Open, Preamble, QueuesClosed};
        !matches!(self.phase, Preamble | Open | Admission { .. } | QueuesClosed)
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

    fn read(&mut self, shared: &mut Shared) -> Result<bool, Fault> {
        if let Phase::Preamble = self.phase {
            let Some(bytes) = self.channel.receive_bytes().map_err(on_channel)? else {
                return Ok(false);
            };
            let preamble = Preamble::decode(&bytes).map_err(|error| on_channel(error.into()))?;
            if preamble.is_none_or(|it| it.purpose != Purpose::Channel) {
                return Err(out_of_turn(Role::Initiator));
            }
            self.phase = Phase::Open;
            return Ok(true);
        }
        let Some(call) = self.channel.receive().map_err(on_channel)? else { return Ok(false) };
        self.on_call(call, shared).map(|()| true)
    }

    fn on_call(&mut self, call: Call, shared: &mut Shared) -> Result<(), Fault> {
        let next = match (call, &self.phase, &mut self.attached) {
            (Call::Close, ..) => {
                log::info!("{}: closed", self.id);
                self.fence(shared);
                return Ok(());
            }
            // It crossed our shutdown, which is about to answer it.
            (_, Phase::Drain(_), _) => return Ok(()),
            (Call::Open { volume, io_timeout, access, .. }, Phase::Open, _) => {
                self.io_timeout = limits::io_timeout(io_timeout).map_err(excessive)?;
                Phase::Admission { volume, access, place: shared.fences.present() }
            }
            (Call::Lend { bytes, handle }, Phase::Call, Some(Attached { fabric, bounds, .. })) => {
                bounds.add_region(bytes).map_err(excessive)?;
                let region = self.channel.import_region(bytes, &handle).map_err(on_channel)?;
                let handle = fabric.export_region(region).map_err(on_fabric)?;
                shared.call(self.via, self.id, link::Call::Lend { bytes, handle });
                Phase::TargetLent
            }
            (Call::OpenQueue { depth, address }, Phase::Call, Some(attached)) => {
                self.queues_opened =
                    limits::one_more_queue(self.queues_opened).map_err(excessive)?;
                let plan = QueuePlan {
                    channel: self.channel.plan_queue(depth, &address).map_err(on_channel)?,
                    fabric: attached.fabric.plan_queue(depth).map_err(on_fabric)?,
                    depth,
                    bounds: attached.bounds.clone(),
                    io_timeout: self.io_timeout,
                    is_urgent: attached.is_urgent,
                    recorder: self.presence.as_ref().map(|it| Recorder::new(it, depth, shared.now)),
                };
                let task = shared.workers.place(self.id, plan);
                self.queues.insert(task);
                Phase::QueueAddresses(task, depth)
            }
            (Call::Summarize(index), Phase::Call, _) => {
                shared.call(self.via, self.id, link::Call::Summarize(index));
                Phase::TargetSummary
            }
            _ => return Err(out_of_turn(Role::Initiator)),
        };
        self.phase = next;
        self.deadline = Some(shared.now + shared.patience);
        Ok(())
    }

    fn try_admission(&mut self, shared: &mut Shared) {
        if let &Phase::Admission { ref volume, access, place } = &self.phase
            && let Some(transport) = shared.uplinks[self.via.0].transport()
            && shared.fences.is_clear_before(place)
        {
            let (tenant, volume, io_timeout) =
                (self.tenant.clone(), volume.clone(), self.io_timeout);
            shared.call(
                self.via,
                self.id,
                link::Call::Open { tenant, volume, transport, io_timeout, access },
            );
            self.phase = Phase::TargetOpened(transport);
        }
    }

    pub fn on_answer(&mut self, answer: link::Answer, shared: &mut Shared) {
        let result = match (answer, &self.phase) {
            (link::Answer::Closed, Phase::TargetClosed(_)) => return self.close_queues(shared),
            (link::Answer::Failed(reason), _) => Err(Fault { role: Role::Target, reason }),
            // It crossed our shutdown or our close.
            (_, Phase::Drain(_) | Phase::TargetClosed(_) | Phase::QueuesClosed) => return,
            (answer, _) => self.pass_on(answer, shared),
        };
        if let Err(fault) = result {
            self.fail(fault, shared);
        }
    }

    /// Turns the target's answer into ours.
    fn pass_on(&mut self, answer: link::Answer, shared: &mut Shared) -> Result<(), Fault> {
        let ours = match (answer, &self.phase) {
            (
                link::Answer::Opened { geometry, invitation, lineage, volume, is_urgent },
                &Phase::TargetOpened(transport),
            ) => {
                if !geometry.is_sound() {
                    let reason = format_args!("has an unsound geometry: {geometry:?}");
                    return Err(Fault::new(Role::Target, reason));
                }
                let fabric = shared.uplinks[self.via.0]
                    .attach(&mut shared.fabrics, &invitation)
                    .map_err(on_fabric)?;
                self.attached = Some(Attached { fabric, bounds: Bounds::new(geometry), is_urgent });
                let meter = shared
                    .meters
                    .as_ref()
                    .map(|it| it.meter(self.tenant.as_str(), volume.as_str()));
                self.presence = meter.map(Presence::new);
                log::info!("{}: opened by {}", self.id, self.channel.peer());
                self.deadline = None;
                Answer::Opened { features: Features::OURS, geometry, transport, lineage }
            }
            (link::Answer::Lent, Phase::TargetLent) => {
                self.deadline = None;
                Answer::Lent
            }
            (link::Answer::Summary(summary), Phase::TargetSummary) => {
                self.deadline = None;
                Answer::Summary(summary)
            }
            // The deadline stands until the worker has probed the data path.
            (
                link::Answer::QueueOpened { address },
                Phase::TargetQueueOpened { task, channel_address },
            ) => {
                shared.workers.order(*task, Order::Connect(address));
                Answer::QueueOpened { address: channel_address.clone() }
            }
            _ => return Err(out_of_turn(Role::Target)),
        };
        self.phase = Phase::Call;
        self.channel.send(&ours).map_err(on_channel)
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

    /// Ends the connection once its requests in flight have completed.
    pub fn drain(&mut self, why: Fault, shared: &mut Shared) {
        match self.phase {
            Phase::Drain(_) => {}
            Phase::Call
            | Phase::TargetLent
            | Phase::TargetSummary
            | Phase::QueueAddresses(..)
            | Phase::TargetQueueOpened { .. } => {
                self.queues.iter().for_each(|&task| shared.workers.order(task, Order::Drain));
                self.phase = Phase::Drain(why);
                self.deadline = Some(shared.now + DRAIN_TIME);
                self.end_if_drained(shared);
            }
            _ => self.fail(why, shared),
        }
    }

    fn end_if_drained(&mut self, shared: &mut Shared) {
        if let (Phase::Drain(why), true) = (&self.phase, self.forwarding.is_empty()) {
            self.fail(why.clone(), shared);
        }
    }

    /// The link is gone, and with it any acknowledgement. The next link's greeting is the fence.
    pub fn lose_target(&mut self, fault: &Fault, shared: &mut Shared) {
        if self.is_known_to_target() {
            shared.note_link_lost(self.via);
            self.abandon(fault.clone(), shared);
        }
    }

    /// Ends the connection without the target's acknowledgement.
    pub fn abandon(&mut self, why: Fault, shared: &mut Shared) {
        if let Phase::TargetClosed(_) = self.phase {
            // An initiator that is closing must not take `Closed` to mean that it was fenced.
            let _ = self.channel.send(&Answer::Ended(why.clone()));
        }
        self.fail(why, shared);
        self.close_queues(shared);
    }

    fn lateness(&self, shared: &Shared) -> Fault {
        let late =
            |role, what: &str| Fault::new(role, format!("{what} within {:?}", shared.patience));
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

    fn fail(&mut self, fault: Fault, shared: &mut Shared) {
        if self.is_ending() {
            return;
        }
        if self.is_newcomer() {
            shared
                .refusals
                .warn(shared.now, format_args!("{}: refused: {fault}", self.channel.peer()));
        } else {
            log::warn!("{}: ended: {fault}", self.id);
        }
        // An initiator that has gone needs no explanation.
        let _ = self.channel.send(&Answer::Ended(fault));
        self.fence(shared);
    }

    fn fence(&mut self, shared: &mut Shared) {
        if !self.is_known_to_target() {
            return self.close_queues(shared);
        }
        self.queues.iter().for_each(|&task| shared.workers.order(task, Order::Halt));
        shared.call(self.via, self.id, link::Call::Close);
        self.phase = Phase::TargetClosed(shared.fences.raise());
        self.deadline = Some(shared.now + shared.patience);
    }

    fn close_queues(&mut self, shared: &mut Shared) {
        if let Phase::TargetClosed(fence) = self.phase {
            shared.fences.acknowledge(fence);
        }
        self.queues.iter().for_each(|&task| shared.workers.order(task, Order::Close));
        self.phase = Phase::QueuesClosed;
        self.deadline = None;
    }
}

fn on_channel(error: Error) -> Fault {
    Broken::channel(error).fault()
}

fn on_fabric(error: Error) -> Fault {
    Broken::fabric(error).fault()
}

fn out_of_turn(role: Role) -> Fault {
    Fault::new(role, "sent a message out of turn")
}

fn excessive(excess: limits::Excess) -> Fault {
    Fault::new(Role::Initiator, format_args!("asked too much: {excess}"))
}
