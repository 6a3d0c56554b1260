//! One open queue of a connection, at the level of the protocol's requests. A
//! [`Queue`](crate::Queue) and a [`DiskQueue`](crate::DiskQueue) are both built on it.

mod lifetime;

use std::sync::Arc;
use std::time::{Duration, Instant};

use zcstore_os::{Event, Pacer};
use zcstore_protocol::{
    self as protocol, Bounds, Depth, Operation, QueueId, RegionId, RegionOffset, SlotTable, Status,
    Tag, VolumeOffset,
};
use zcstore_transport::{Armed, Upstream};

use crate::control::Control;
use crate::polling::CHECK_INTERVAL;
use crate::{Buffer, Error, MAX_DEPTH};

/// A request that fits in one message.
#[derive(Debug)]
pub struct Command<'a, B> {
    pub operation: Operation,
    pub offset: VolumeOffset,
    pub length: u32,
    pub flags: u8,
    /// The buffer, and where the data starts in it.
    pub data: Option<(&'a B, usize)>,
}

/// It keeps a `T` for each request in flight.
pub struct DataPath<T> {
    relay: Upstream<protocol::Request>,
    slots: SlotTable<T>,
    free_tags: Vec<Tag>,
    bounds: Bounds,
    next_check: Instant,
    /// `None` if the relay cannot be told to close the queue, or has been.
    id: Option<QueueId>,
    is_stopped: bool,
    pub control: Arc<Control>,
}

pub fn checked_depth(depth: usize) -> Result<Depth, Error> {
    Depth::new(depth).ok_or_else(|| {
        Error::Invalid(format!("depth {depth} is outside the allowed range of 1 to {MAX_DEPTH}"))
    })
}

impl<T> DataPath<T> {
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.slots.in_flight()
    }

    /// How many more messages can be in flight.
    #[inline]
    pub fn room(&self) -> usize {
        self.free_tags.len()
    }

    #[inline]
    pub fn geometry(&self) -> &protocol::Geometry {
        &self.bounds.geometry
    }

    /// The message for `command`, whose buffer must be lent to this connection and long enough.
    #[inline]
    pub fn message(&self, command: Command<'_, Buffer>) -> Result<protocol::Request, Error> {
        let place = command
            .data
            .map(|(buffer, start)| (buffer.region, buffer.piece.offset() + start as u64));
        self.message_at(command, place.unwrap_or((RegionId(0), 0)))
    }

    /// The same for data at this offset of a region.
    #[inline]
    pub fn message_at(
        &self,
        command: Command<'_, Buffer>,
        (region, region_offset): (RegionId, u64),
    ) -> Result<protocol::Request, Error> {
        let Command { operation, offset, length, flags, .. } = command;
        let message = protocol::Request {
            tag: *self.free_tags.last().ok_or(Error::QueueFull)?,
            length,
            opcode: operation.into(),
            flags,
            region,
            landing: 0,
            region_offset: RegionOffset(region_offset),
            volume_offset: offset,
        };
        if self.bounds.check(message).is_err() {
            self.check_again(message)?;
        }
        Ok(message)
    }

    /// A notice that the volume has grown may be waiting on the channel.
    #[cold]
    fn check_again(&self, message: protocol::Request) -> Result<(), Error> {
        self.control.check();
        self.bounds.check(message).map(drop).map_err(Error::refused)
    }

    /// Queues the last [`Self::message`] for [`Self::send`].
    #[inline]
    pub fn push(&mut self, message: protocol::Request, value: T) {
        assert!(self.slots.begin(message.tag, value).is_ok(), "a free tag names a free slot");
        self.free_tags.pop();
        self.relay.push(message);
    }

    #[inline]
    pub fn send(&mut self) {
        if self.control.fault().is_none()
            && let Err(error) = self.relay.send()
        {
            self.control.fail(error);
        }
    }

    /// Passes on the replies that have come. Returns whether the queue still works.
    #[inline]
    pub fn receive(&mut self, mut each: impl FnMut(T, Status)) -> bool {
        let received = self.relay.receive(|reply| {
            let value = self.slots.finish(reply.tag)?;
            let generation = reply.tag.generation.wrapping_add(1);
            self.free_tags.push(Tag { generation, ..reply.tag });
            each(value, reply.status);
            Ok(())
        });
        received.map_err(|error| self.control.fail(error)).is_ok()
    }

    /// Call when requests are in flight and no reply has come. It finds out whether the connection
    /// is still there.
    pub fn check_timeout(&mut self) {
        let now = self.control.clock.now();
        self.check_control(now);
        if let Err(error) = self.relay.watch(now) {
            self.control.fail(error);
        }
    }

    pub fn check_control(&mut self, now: Instant) {
        if now >= self.next_check {
            self.next_check = now + CHECK_INTERVAL;
            self.control.check();
        }
    }

    /// Forgets every request in flight, once the connection has ended.
    pub fn abandon(&mut self) -> impl Iterator<Item = T> {
        self.slots.abandon()
    }

    /// Signals when there is something to receive, after [`Self::arm`].
    pub fn event(&self) -> Option<Event<'_>> {
        self.relay.end().event()
    }

    /// Prepares to sleep on the event, and returns for how long at most. The caller has `waited`
    /// for a reply so far.
    pub fn arm(&mut self, now: Instant, waited: Duration) -> Option<Duration> {
        let due = self.relay.deadline().min(self.next_check).saturating_duration_since(now);
        let due = (self.in_flight() > 0).then_some(due);
        match self.relay.arm() {
            _ if self.control.fault().is_some() => Some(Duration::ZERO),
            Ok(Armed::Yes) => due,
            Ok(Armed::NoEvent) => {
                Some(due.map_or(CHECK_INTERVAL, |due| due.min(Pacer::back_off(waited))))
            }
            Ok(Armed::Busy) => Some(Duration::ZERO),
            Err(error) => {
                self.control.fail(error);
                Some(Duration::ZERO)
            }
        }
    }
}
