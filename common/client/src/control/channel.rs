//! The channel, the call that is under way on it, and the ids that calls have taken.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use zcstore_os::{AccessLock, Event, Region};
use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{Blob, Preamble, Purpose};
use zcstore_protocol::{
    Capacity, Depth, IdTable, QueueId, RegionId, Request, VolumeOffset, limits,
};
use zcstore_transport::{self as transport, InitiatorChannel, Messages, Plan, Requester};

use crate::Error;
use crate::polling::Stopwatch;

/// Where a call's answer is left.
pub type AnswerSlot = Arc<OnceLock<Answer>>;

/// Why a call was not made.
pub enum CallError {
    /// Nothing was sent, and the connection goes on.
    Unsent(Error),
    /// The connection must end.
    Channel(transport::Error),
}

impl From<transport::Error> for CallError {
    fn from(error: transport::Error) -> Self {
        Self::Channel(error)
    }
}

impl From<limits::Excess> for CallError {
    fn from(excess: limits::Excess) -> Self {
        Self::Unsent(Error::invalid(excess))
    }
}

/// What a call is about.
#[derive(Clone, Copy)]
pub(super) enum Subject {
    Open,
    Lend(RegionId),
    Reclaim(RegionId),
    OpenQueue(QueueId),
    CloseQueue(QueueId),
    Summarize,
    SummarizeTarget,
    /// With its length.
    Map(u64),
    Release,
    Close,
}

/// A call that has been sent.
pub(super) struct Pending {
    pub subject: Subject,
    pub slot: AnswerSlot,
    pub stopwatch: Stopwatch,
}

pub(super) enum CallState {
    /// A call may be made.
    Free,
    /// A queue's descriptors have been sent, so its call must be the next.
    Reserved,
    /// A call awaits its answer.
    Taken(Pending),
    /// `Close` awaits its answer. That of the call which it interrupted may come first.
    Closing { close: Pending, interrupted: Option<Pending> },
    /// Nothing more is sent, and what comes is ignored.
    Ended,
}

/// The part of a connection that one thread at a time may use. The regions outlive the channel.
pub struct ControlChannel {
    pub(super) pipe: Box<dyn InitiatorChannel>,
    pub(super) regions: IdTable<Region>,
    /// Goes with every borrowed region. It is taken for the first.
    access_lock: Option<AccessLock>,
    pub(super) queues: IdTable<()>,
    /// Queues that were dropped, and that the relay has yet to be told of.
    pub(super) dropped_queues: VecDeque<QueueId>,
    pub(super) state: CallState,
    pub(super) capacity: Capacity,
}

impl ControlChannel {
    pub(super) fn new(pipe: Box<dyn InitiatorChannel>) -> Self {
        Self {
            pipe,
            regions: IdTable::default(),
            access_lock: None,
            queues: IdTable::default(),
            dropped_queues: VecDeque::new(),
            state: CallState::Free,
            capacity: Capacity::new(0),
        }
    }

    /// Signals when the relay has sent something. Without one, the channel has to be polled.
    pub fn event(&self) -> Option<Event<'_>> {
        self.pipe.event()
    }

    pub fn capacity(&self) -> Capacity {
        self.capacity.clone()
    }

    pub fn regions(&self) -> &IdTable<Region> {
        &self.regions
    }

    pub(super) fn is_free(&self) -> bool {
        matches!(self.state, CallState::Free)
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.state, CallState::Ended)
    }

    pub(super) fn send(&mut self, call: &Call, subject: Subject) -> transport::Result<AnswerSlot> {
        self.pipe.send(call)?;
        let slot = AnswerSlot::default();
        let pending = Pending { subject, slot: slot.clone(), stopwatch: Stopwatch::default() };
        self.state = match (subject, std::mem::replace(&mut self.state, CallState::Free)) {
            (Subject::Close, CallState::Taken(it)) => {
                CallState::Closing { close: pending, interrupted: Some(it) }
            }
            (Subject::Close, _) => CallState::Closing { close: pending, interrupted: None },
            _ => CallState::Taken(pending),
        };
        Ok(slot)
    }

    /// Sends `call`, which asks for `features`.
    pub fn open(&mut self, call: &Call) -> Result<AnswerSlot, CallError> {
        self.pipe.send_bytes(&Preamble::clear(Purpose::Channel).encode())?;
        Ok(self.send(call, Subject::Open)?)
    }

    pub fn lend(&mut self, region: Region) -> Result<(RegionId, AnswerSlot), CallError> {
        let bytes = region.file().bytes() as u64;
        let id = limits::next_region(&self.regions, bytes)?;
        let exported = self.pipe.export_region(id, &region);
        self.regions.set(id.index(), Some(region));
        Ok((id, self.send(&Call::Lend { bytes, handle: exported? }, Subject::Lend(id))?))
    }

    /// The connection's access lock. If it has none, `take` is told the relay's process.
    pub fn access_lock(
        &mut self,
        take: impl FnOnce(Option<u32>) -> std::io::Result<AccessLock>,
    ) -> Result<AccessLock, CallError> {
        let lock = self.access_lock.take().map_or_else(|| take(self.pipe.relay_process()), Ok);
        Ok(self
            .access_lock
            .insert(lock.map_err(|it| CallError::Unsent(Error::resources(it)))?)
            .clone())
    }

    pub fn reclaim(&mut self, id: RegionId) -> Result<AnswerSlot, CallError> {
        Ok(self.send(&Call::Reclaim(id), Subject::Reclaim(id))?)
    }

    /// Keeps the turn for [`Self::open_queue`].
    pub fn plan_queue(
        &mut self,
        depth: Depth,
    ) -> Result<(QueueId, Plan<dyn Requester<Request>>), CallError> {
        let id = limits::next_queue(&self.queues)?;
        self.state = CallState::Reserved;
        Ok((id, self.pipe.plan_queue(depth)?))
    }

    pub fn open_queue(
        &mut self,
        id: QueueId,
        depth: Depth,
        address: Blob,
    ) -> Result<AnswerSlot, CallError> {
        if !matches!(self.state, CallState::Reserved) {
            return Err(CallError::Unsent(Error::ended(&super::answers::closed())));
        }
        Ok(self.send(&Call::OpenQueue { depth, address }, Subject::OpenQueue(id))?)
    }

    pub fn close_queue(&mut self, id: QueueId) -> Result<AnswerSlot, CallError> {
        Ok(self.send(&Call::CloseQueue(id), Subject::CloseQueue(id))?)
    }

    /// Closes a queue as soon as no other call is under way. Nobody waits for the answer.
    pub fn close_queue_later(&mut self, id: QueueId) -> Result<(), CallError> {
        self.dropped_queues.push_back(id);
        Ok(self.close_next_dropped_queue()?)
    }

    pub(super) fn close_next_dropped_queue(&mut self) -> transport::Result<()> {
        if self.is_free()
            && let Some(id) = self.dropped_queues.pop_front()
        {
            self.send(&Call::CloseQueue(id), Subject::CloseQueue(id))?;
        }
        Ok(())
    }

    pub fn release(&mut self) -> Result<AnswerSlot, CallError> {
        Ok(self.send(&Call::Release, Subject::Release)?)
    }

    pub fn summarize(&mut self, index: u32) -> Result<AnswerSlot, CallError> {
        Ok(self.send(&Call::Summarize(index), Subject::Summarize)?)
    }

    pub fn summarize_target(&mut self, index: u16) -> Result<AnswerSlot, CallError> {
        Ok(self.send(&Call::SummarizeTarget(index), Subject::SummarizeTarget)?)
    }

    pub fn map(&mut self, offset: VolumeOffset, length: u64) -> Result<AnswerSlot, CallError> {
        Ok(self.send(&Call::Map { offset, length }, Subject::Map(length))?)
    }

    pub(super) fn close(&mut self) -> Result<AnswerSlot, CallError> {
        match &self.state {
            CallState::Closing { close, .. } => Ok(close.slot.clone()),
            _ => Ok(self.send(&Call::Close, Subject::Close)?),
        }
    }

    pub(super) fn end(&mut self) {
        if !matches!(self.state, CallState::Closing { .. } | CallState::Ended) {
            // A relay that cannot be told has gone, and the target fences what it left.
            let _ = self.pipe.send(&Call::Close);
        }
        self.state = CallState::Ended;
        // This takes them away from a DPU, and leaves their lock to the peers.
        for index in 0..limits::MAX_REGIONS {
            if self.regions.get(index).is_some_and(Region::is_borrowed) {
                self.pipe.withdraw_region(RegionId(index as u16));
                self.regions.set(index, None);
            }
        }
        self.access_lock = None;
    }
}
