//! One connection's channel: the call that is under way on it, and the ids that calls have taken.

use std::sync::Arc;
use std::time::{Duration, Instant};

use zcstore_os::{AccessLock, Event, Region};
use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{Cause, Fault, Notice, Preamble, Purpose, Role};
use zcstore_protocol::{Capacity, Depth, IdTable, RegionId, limits};
use zcstore_transport::{self as transport, InitiatorChannel, Messages};

use crate::Error;
use crate::disk::command::QueuePlan;
use crate::disk::health::{Health, no_answer};
use crate::disk::lent_file::Borrowed;
use crate::disk::state::State;
use crate::sync::Stopwatch;

/// A relay that floods the channel must not keep the connector from its other work.
const MESSAGES_PER_LOOK: usize = 64;

/// The regions outlive the pipe.
pub struct Channel {
    pipe: Box<dyn InitiatorChannel>,
    regions: IdTable<Region>,
    /// Goes with every borrowed region. It is taken for the first.
    access_lock: Option<AccessLock>,
    queues: IdTable<()>,
    awaited: Option<(Call, Stopwatch)>,
    timeout: Duration,
    has_sent_close: bool,
    is_leaving: bool,
    pub capacity: Capacity,
    pub health: Arc<Health>,
}

impl Channel {
    pub fn new(pipe: Box<dyn InitiatorChannel>, health: Health, timeout: Duration) -> Self {
        let (regions, access_lock, queues, awaited, has_sent_close) = Default::default();
        let (capacity, health) = (Capacity::new(0), Arc::new(health));
        Self {
            pipe,
            regions,
            access_lock,
            queues,
            awaited,
            timeout,
            has_sent_close,
            is_leaving: false,
            capacity,
            health,
        }
    }

    /// Signals when the relay has sent something. Without one, the channel has to be polled.
    pub fn event(&self) -> Option<Event<'_>> {
        self.pipe.event()
    }

    pub fn is_awaiting(&self) -> bool {
        self.awaited.is_some()
    }

    /// Makes a call. The last one must have been answered.
    pub fn call(&mut self, call: Call) -> Result<(), Error> {
        if matches!(call, Call::Open { .. }) {
            let preamble = Preamble::clear(Purpose::Channel).encode();
            self.pipe.send_bytes(&preamble).map_err(|error| self.fail(error))?;
        }
        self.has_sent_close |= call == Call::Close;
        self.pipe.send(&call).map_err(|error| self.fail(error))?;
        self.awaited = Some((call, Stopwatch::default()));
        Ok(())
    }

    /// Takes the connection from the queues at once, and calls `Close`. Its answer is still awaited.
    pub fn leave(&mut self) -> Result<(), Error> {
        self.health.give_up("closed the connection");
        self.is_leaving = true;
        self.call(Call::Close)
    }

    /// The id that a region of this size would get, if it is allowed.
    pub fn next_region(&self, bytes: u64) -> Result<RegionId, Error> {
        limits::next_region(&self.regions, bytes).map_err(Error::invalid)
    }

    /// How many of a region's buffers have not been dropped.
    pub fn pieces(&self, id: RegionId) -> usize {
        self.regions.get(id.index()).map_or(0, Region::pieces)
    }

    /// Calls `Lend`. If that is refused, [`Self::withdraw`] must follow.
    pub fn lend(&mut self, region: Region) -> Result<RegionId, Error> {
        let bytes = region.file().bytes() as u64;
        let id = self.next_region(bytes)?;
        let exported = self.pipe.export_region(id, &region);
        self.regions.set(id.index(), Some(region));
        let handle = exported.map_err(|error| self.fail(error))?;
        self.call(Call::Lend { bytes, handle }).map(|()| id)
    }

    /// The same for a file, which goes with an access lock on `state`.
    pub fn lend_file(&mut self, file: &Borrowed, state: &State) -> Result<RegionId, Error> {
        // On DOCA, no peer would say so.
        if file.file.is_truncated() {
            return Err(Error::MemoryFault);
        }
        let take = || state.take_access_lock(self.health.serial, self.pipe.relay_process());
        let lock = self.access_lock.clone().map_or_else(take, Ok).map_err(Error::resources)?;
        self.access_lock = Some(lock.clone());
        self.lend(Region::borrowed(file.file.clone().with_lock(lock), file.memory.clone()))
    }

    pub fn withdraw(&mut self, id: RegionId) {
        self.pipe.withdraw_region(id);
        self.regions.set(id.index(), None);
    }

    /// The next call must be `OpenQueue`.
    pub fn plan_queue(&mut self, depth: Depth) -> Result<QueuePlan, Error> {
        let id = limits::next_queue(&self.queues).map_err(Error::invalid)?;
        Ok((id, self.pipe.plan_queue(depth).map_err(|error| self.fail(error))?))
    }

    /// The outcome of the call that is under way, once it has one. It fails if the connection is over.
    pub fn receive(&mut self, now: Instant) -> Result<Option<Result<Answer, Error>>, Error> {
        if !self.is_leaving {
            self.health.status()?;
        }
        // These are read first, so an answer or an explanation that came in time is never missed.
        let is_late = self
            .awaited
            .as_mut()
            .is_some_and(|(_, stopwatch)| stopwatch.waited(now) >= self.timeout);
        let late = is_late.then(|| self.health.blame(no_answer(self.timeout)));
        let verdict = self.health.unexplained().filter(|_| !self.is_leaving).cloned().or(late);
        for look in 1..=MESSAGES_PER_LOOK {
            match self.pipe.receive().map_err(|error| self.health.end(self.health.blame(error)))? {
                None => break,
                Some(Answer::Ended(fault)) => return Err(self.health.end(fault)),
                Some(Answer::Notice(Notice::Grown(bytes))) => drop(self.capacity.grow(bytes)),
                Some(answer) => return self.accept(answer).map(Some),
            }
            if look == MESSAGES_PER_LOOK {
                self.health.wake_connector();
            }
        }
        verdict.map_or(Ok(None), |fault| Err(self.health.end(fault)))
    }

    fn accept(&mut self, answer: Answer) -> Result<Result<Answer, Error>, Error> {
        let Some((call, _)) = self.awaited.take() else {
            return Err(self.violation("sent an answer to no call"));
        };
        match (call, &answer) {
            (Call::Open { .. }, Answer::Opened { geometry, .. }) if geometry.is_sound() => {
                self.capacity.grow(geometry.capacity);
            }
            (Call::Reclaim(id), Answer::Reclaimed) => self.withdraw(id),
            (Call::OpenQueue { .. }, Answer::QueueOpened { .. }) => {
                self.queues.set(self.queues.next_index(), Some(()));
            }
            (Call::CloseQueue(id), Answer::QueueClosed) => drop(self.queues.set(id.index(), None)),
            (Call::Map { length, .. }, Answer::Allocation(found)) if found.is_sound(length) => {}
            (Call::Lend { .. }, Answer::Lent)
            | (Call::Release, Answer::Released)
            | (Call::Close, Answer::Closed)
            | (Call::Command(_), Answer::Report(_))
            | (Call::Summarize(_), Answer::Summary(_))
            | (Call::SummarizeTarget(_), Answer::TargetSummary(_)) => {}
            (call, Answer::Refused(fault)) if call != Call::Close => {
                return Ok(Err(Error::refused_call(&self.health.attribute(fault.clone()))));
            }
            _ => return Err(self.violation("sent an answer that does not fit the call")),
        }
        Ok(Ok(answer))
    }

    fn violation(&self, what: &str) -> Error {
        self.health.end(Fault::new(Role::Relay, Cause::Protocol, what))
    }

    /// Ends the connection over `error`, unless the relay has sent a better reason.
    fn fail(&mut self, error: transport::Error) -> Error {
        let sent = std::iter::from_fn(|| self.pipe.receive().ok()?).take(MESSAGES_PER_LOOK);
        let reason = sent.filter_map(|answer| match answer {
            Answer::Ended(fault) => Some(fault),
            _ => None,
        });
        let fault = reason.last().unwrap_or_else(|| self.health.blame(error));
        self.health.end(fault)
    }

    /// Has the relay fence the connection, without waiting for that.
    pub fn end(&mut self) {
        self.health.give_up("closed the connection");
        if !std::mem::replace(&mut self.has_sent_close, true) {
            // A relay that cannot be told has gone, and the target fences what it left.
            let _ = self.pipe.send(&Call::Close);
        }
        // This takes them away from a DPU, and leaves their lock to the peers.
        for index in 0..limits::MAX_REGIONS {
            if self.regions.get(index).is_some_and(Region::is_borrowed) {
                self.withdraw(RegionId(index as u16));
            }
        }
        self.access_lock = None;
    }

    /// After the end: whether a queue is left. On DOCA, that stops only if its channel is polled.
    pub fn linger(&mut self) -> bool {
        let _ = self.pipe.receive_bytes();
        Arc::strong_count(&self.health) > 1
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.end();
    }
}
