//! The initiator's data path.

mod waiting;

use std::sync::Arc;
use std::time::{Duration, Instant};

use zcstore_os::{Alarm, Linger, Pacer};
use zcstore_protocol::{
    self as protocol, Bounds, Depth, Operation, RegionId, RegionOffset, SlotTable, Tag,
    VolumeOffset,
};
use zcstore_transport::{self as transport, Requester, Upstream};

use crate::control::{CHECK_INTERVAL, Control};
use crate::{Buffer, Completion, Error, Rejected, Request, Unwritten};

/// Polls of a connection that has ended. One poll need not bring all that has arrived, and these
/// are enough for the deepest queue.
const LAST_LOOKS: usize = 64;

/// One thread's path to the volume. Nothing that it does for a request allocates or takes a lock.
/// It is not `Send`: open it on the thread that uses it.
///
/// Dropping a queue with requests in flight ends its whole connection, so that they cannot land
/// at some unknown later time.
pub struct Queue {
    relay: Upstream<protocol::Request>,
    slots: SlotTable<InFlight>,
    free_tags: Vec<Tag>,
    bounds: Bounds,
    pacer: Pacer,
    linger: Linger,
    next_check: Instant,
    empty_polls: u64,
    alarm: Option<Alarm>,
    control: Arc<Control>,
}

struct InFlight {
    operation: Operation,
    user_data: u64,
    buffer: Option<Buffer>,
}

impl Queue {
    pub(crate) fn new(
        end: Box<dyn Requester<protocol::Request>>,
        depth: Depth,
        bounds: Bounds,
        control: Arc<Control>,
        io_timeout: Duration,
    ) -> Self {
        let now = control.clock.now();
        let tag = |slot| Tag { slot: slot as u16, generation: 0 };
        Self {
            relay: Upstream::new(end, depth, io_timeout, now),
            slots: SlotTable::new(depth),
            free_tags: (0..depth.get()).rev().map(tag).collect(),
            bounds,
            pacer: Pacer::default(),
            linger: Linger::new(Linger::usual()),
            next_check: now,
            empty_polls: 0,
            alarm: None,
            control,
        }
    }

    /// How many requests have been submitted and not yet completed.
    pub fn in_flight(&self) -> usize {
        self.slots.in_flight()
    }

    /// How many polls, those inside [`wait`](Self::wait) included, found requests in flight but
    /// none complete. For zcstore's own benchmark; not a stable interface.
    #[doc(hidden)]
    pub fn empty_polls(&self) -> u64 {
        self.empty_polls
    }

    /// Queues a request. It is sent by the next [`send`](Self::send), [`poll`](Self::poll) or
    /// [`wait`](Self::wait).
    ///
    /// It is rejected if it does not fit the [geometry](crate::Geometry), if its buffer was not
    /// lent to this connection before the queue was opened, if the queue is full, or if the
    /// connection has ended.
    #[inline]
    pub fn submit(&mut self, request: Request) -> Result<(), Rejected> {
        let message = match self.message_for(&request) {
            Ok(message) => message,
            Err(error) => return Err(Rejected { error, buffer: request.buffer }),
        };
        let Request { operation, user_data, buffer, .. } = request;
        let begun = self.slots.begin(message.tag, InFlight { operation, user_data, buffer });
        assert!(begun.is_ok(), "a free tag names a free slot");
        self.free_tags.pop();
        self.relay.push(message);
        Ok(())
    }

    #[inline]
    fn message_for(&self, request: &Request) -> Result<protocol::Request, Error> {
        let &Request { operation, offset, length, flags, ref buffer, .. } = request;
        self.status()?;
        let geometry = &self.bounds.geometry;
        let (region, region_offset, most) = match buffer {
            None => (RegionId(0), 0, geometry.max_discard as usize),
            Some(it) if it.lent_to == self.control.serial => {
                (it.region, it.piece.offset(), it.len().min(u32::MAX as usize))
            }
            Some(_) => {
                return Err(Error::Invalid("the buffer was lent to another connection".into()));
            }
        };
        if length > most {
            return Err(Error::Invalid(format!("length {length} is more than the {most} allowed")));
        }
        let message = protocol::Request {
            tag: *self.free_tags.last().ok_or(Error::QueueFull)?,
            length: length as u32,
            opcode: operation.into(),
            flags,
            region,
            landing: 0,
            region_offset: RegionOffset(region_offset),
            volume_offset: VolumeOffset(offset),
        };
        self.bounds.check(message).map_err(Error::refused)?;
        Ok(message)
    }

    /// Why the connection has ended, if that is known.
    #[inline]
    pub fn status(&self) -> Result<(), Error> {
        self.control.fault().map_or(Ok(()), |fault| Err(Error::ended(fault)))
    }

    /// Sends what has been submitted.
    pub fn send(&mut self) {
        if self.control.fault().is_none()
            && let Err(error) = self.relay.send()
        {
            self.control.fail_from_queue(error);
        }
    }

    /// Sends, then appends the completions that are ready and returns how many. Never waits.
    pub fn poll(&mut self, completions: &mut Vec<Completion>) -> usize {
        let before = completions.len();
        self.send();
        if let Err(error) = self.collect(completions) {
            self.control.fail_from_queue(error);
            self.abandon(completions);
        } else if completions.len() == before && self.in_flight() > 0 {
            self.empty_polls += 1;
            self.mind_the_silence(completions);
        }
        self.linger.note(completions.len() - before);
        completions.len() - before
    }

    #[inline]
    fn collect(&mut self, completions: &mut Vec<Completion>) -> transport::Result<()> {
        self.relay.receive(|reply| {
            let InFlight { user_data, buffer, .. } = self.slots.finish(reply.tag)?;
            let generation = reply.tag.generation.wrapping_add(1);
            self.free_tags.push(Tag { generation, ..reply.tag });
            let result = Error::unless_ok(reply.status);
            completions.push(Completion { user_data, result, buffer, unwritten: None });
            Ok(())
        })?;
        Ok(())
    }

    /// Finds out whether a quiet connection is still there.
    fn mind_the_silence(&mut self, completions: &mut Vec<Completion>) {
        let now = self.control.clock.now();
        self.check_now_and_then(now);
        if let Err(error) = self.relay.watch(now) {
            self.control.fail_from_queue(error);
        }
        if self.control.fault().is_some() {
            // Replies that were sent before the end still count.
            for _ in 0..LAST_LOOKS {
                let _ = self.collect(completions);
            }
            self.abandon(completions);
        }
    }

    fn check_now_and_then(&mut self, now: Instant) {
        if now >= self.next_check {
            self.next_check = now + CHECK_INTERVAL;
            self.control.check();
        }
    }

    /// Fails every request in flight. The buffers are dropped, not returned.
    fn abandon(&mut self, completions: &mut Vec<Completion>) {
        let Some(fault) = self.control.fault() else { return };
        completions.extend(self.slots.abandon().map(
            |InFlight { operation, user_data, buffer }| {
                let error = if operation.modifies() {
                    Error::outcome_unknown(fault)
                } else {
                    Error::ended(fault)
                };
                let unwritten =
                    buffer.filter(|_| operation.modifies()).map(|it| Unwritten { piece: it.piece });
                Completion { user_data, result: Err(error), buffer: None, unwritten }
            },
        ));
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.in_flight() > 0 {
            let error = transport::Error::local("dropped a queue with requests in flight");
            self.control.fail_from_queue(error);
        }
        let start = self.control.clock.now();
        while self.relay.end_mut().poll_close().is_pending() {
            let waited = self.control.clock.now() - start;
            if waited >= self.control.timeout {
                break;
            }
            self.control.check();
            self.control.clock.pause(None, Pacer::back_off(waited));
        }
    }
}

impl std::fmt::Debug for Queue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Queue").field("in_flight", &self.in_flight()).finish_non_exhaustive()
    }
}
