//! A queue's data path on one connection, at the level of the protocol's messages.

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use zcstore_os::{Event, Pacer};
use zcstore_protocol::limits::{MAX_REGION_BYTES, MAX_REGIONS, MAX_SEGMENTS};
use zcstore_protocol::{
    Bounds, Depth, Geometry, QueueId, RegionId, RegionOffset, Request, SlotTable, Status, Tag,
};
use zcstore_transport::{Armed, Requester, Upstream};

use crate::disk::command::{Outcome, QueueCommand};
use crate::disk::core::Core;
use crate::disk::dispatcher::{Dispatcher, PartId, PartIo, PendingRequest, Port};
use crate::disk::durability::Durability;
use crate::disk::exclusion::Member;
use crate::disk::health::Health;
use crate::disk::lent_file::Segment;
use crate::disk::segments::{Piece, Segments};
use crate::disk::session::Session;
use crate::sync::{CHECK_INTERVAL, Stopwatch};
use crate::{Access, Buffer, Error};

pub struct DataPath {
    pub relay: Upstream<Request>,
    slots: SlotTable<PartId>,
    free_tags: Vec<Tag>,
    bounds: Bounds,
    member: Member<Buffer>,
    /// For each part: how many of its messages have yet to be answered, and how the others went.
    unanswered: Box<[(usize, Status)]>,
    replies: Vec<(PartId, Status)>,
    max_segments: usize,
    has_claim: bool,
    reconnects: bool,
    /// `None` if the relay has refused the queue, or has been told to close it.
    pub id: Option<QueueId>,
    stopping: Stopwatch,
    pub health: Arc<Health>,
    pub session: Arc<Session>,
}

impl DataPath {
    /// It has `parts` in flight at most, in `depth` messages. The end has yet to be opened.
    pub fn new(
        core: &Core,
        session: Arc<Session>,
        id: QueueId,
        end: Box<dyn Requester<Request>>,
        parts: usize,
        depth: Depth,
    ) -> Self {
        let tag = |slot| Tag { slot: slot as u16, generation: 0 };
        // A buffer is itself the proof that its region is lent, and that it lies inside.
        let region_bytes = std::iter::repeat_n(MAX_REGION_BYTES, MAX_REGIONS).collect();
        let (geometry, capacity) = (session.negotiated.geometry, session.capacity.clone());
        Self {
            relay: Upstream::new(end, depth, core.options.connection.io_timeout, core.clock.now()),
            slots: SlotTable::new(depth),
            free_tags: (0..depth.get()).rev().map(tag).collect(),
            bounds: Bounds { geometry, capacity, region_bytes },
            member: session.exclusion.join(parts),
            unanswered: vec![(0, Status::OK); parts].into(),
            replies: Vec::with_capacity(parts),
            max_segments: depth.get().min(MAX_SEGMENTS),
            has_claim: core.options.connection.access == Access::Exclusive,
            reconnects: core.options.reconnects(),
            id: Some(id),
            stopping: Stopwatch::default(),
            health: session.health.clone(),
            session,
        }
    }

    /// How many messages await their replies.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.slots.in_flight()
    }

    #[inline]
    pub fn send_ready(&mut self, dispatcher: &mut Dispatcher<Buffer>, durability: Durability<'_>) {
        if self.health.is_up() {
            dispatcher.dispatch(self, durability);
        }
        // Half of a part's segments must not be sent.
        if self.health.is_up()
            && let Err(error) = self.relay.send()
        {
            self.health.fail(error);
        }
    }

    /// Returns how many replies there were.
    #[inline]
    pub fn receive(
        &mut self,
        dispatcher: &mut Dispatcher<Buffer>,
        durability: Durability<'_>,
    ) -> usize {
        let mut count = 0;
        let received = self.relay.receive(|reply| {
            let part = self.slots.finish(reply.tag)?;
            self.free_tags
                .push(Tag { generation: reply.tag.generation.wrapping_add(1), ..reply.tag });
            let (left, outcome) = &mut self.unanswered[part.0];
            (*left, count) = (*left - 1, count + 1);
            if reply.status != Status::OK {
                *outcome = reply.status;
            }
            if *left == 0 {
                self.replies.push((part, std::mem::replace(outcome, Status::OK)));
            }
            Ok(())
        });
        if let Err(error) = received {
            self.health.fail(error);
        }
        if count > 0 {
            let mut replies = std::mem::take(&mut self.replies);
            dispatcher.complete(&replies, self, durability);
            replies.clear();
            self.replies = replies;
        }
        count
    }

    /// Call when messages are in flight and no reply has come. It probes a silent peer.
    pub fn watch(&mut self, now: Instant) {
        if let Err(error) = self.relay.watch(now) {
            self.health.fail(error);
        }
    }

    /// Signals when there is something to receive, after [`Self::arm`].
    pub fn event(&self) -> Option<Event<'_>> {
        self.relay.end().event()
    }

    /// Prepares to sleep on the event, and returns for how long at most. The caller has `waited`
    /// for a reply so far.
    pub fn arm(&mut self, now: Instant, waited: Duration) -> Option<Duration> {
        // The event does not signal when the connector has seen the connection end.
        let due = self.relay.deadline().saturating_duration_since(now).min(CHECK_INTERVAL);
        let due = (self.in_flight() > 0).then_some(due);
        match self.relay.arm().map_err(|error| self.health.fail(error)) {
            _ if !self.health.is_up() => Some(Duration::ZERO),
            _ if self.health.unexplained().is_some() => Some(Pacer::back_off(waited)),
            Ok(Armed::Yes) => due,
            Ok(Armed::NoEvent) => {
                Some(due.map_or(CHECK_INTERVAL, |due| due.min(Pacer::back_off(waited))))
            }
            Ok(Armed::Busy) | Err(()) => Some(Duration::ZERO),
        }
    }

    /// Ready once this end touches no memory any more.
    pub fn poll_stop(&mut self, core: &Core) -> Poll<()> {
        let is_late =
            self.stopping.waited(core.clock.now()) >= core.options.connection.control_timeout;
        if self.relay.end_mut().poll_close().is_ready() || is_late {
            return Poll::Ready(());
        }
        self.health.wake_connector();
        Poll::Pending
    }

    /// Has target and relay close their ends, once this one has stopped.
    pub fn close(&mut self) -> Option<Outcome<()>> {
        let id = self.id.take().filter(|_| self.health.is_up())?;
        Some(self.session.send(|reply| QueueCommand::Close(id, reply)))
    }

    /// Queues one message of a part, whose data is at this offset of a region.
    #[inline(always)]
    fn push(
        &mut self,
        part: PartId,
        io: PartIo<'_, Buffer>,
        (region, region_offset): (RegionId, u64),
    ) -> Result<(), Error> {
        let message = Request {
            tag: *self.free_tags.last().ok_or(Error::QueueFull)?,
            length: io.length,
            opcode: io.operation.into(),
            flags: io.flags,
            region,
            landing: 0,
            region_offset: RegionOffset(region_offset),
            volume_offset: io.offset,
        };
        self.bounds.check(message).map_err(Error::refused)?;
        assert!(self.slots.begin(message.tag, part).is_ok(), "a free tag names a free slot");
        self.free_tags.pop();
        self.relay.push(message);
        self.unanswered[part.0].0 += 1;
        Ok(())
    }
}

impl Port<Buffer> for DataPath {
    #[inline]
    fn geometry(&self) -> &Geometry {
        &self.bounds.geometry
    }

    #[inline]
    fn member(&self) -> &Member<Buffer> {
        &self.member
    }

    #[inline]
    fn may_acknowledge(&self) -> bool {
        !self.reconnects || self.health.is_up()
    }

    fn has_claim(&self) -> bool {
        self.has_claim
    }

    #[inline]
    fn room(&self) -> usize {
        self.free_tags.len()
    }

    #[inline]
    fn max_segments(&self) -> usize {
        self.max_segments
    }

    #[inline]
    fn adopt(&mut self, request: &mut PendingRequest<Buffer>) -> bool {
        let skip = request.overwritten_bytes();
        let Some(buffer) = &mut request.buffer else {
            // There is a new connection only once the last one's peers have let go.
            request.is_exposed = false;
            return request.segments.0.iter().all(|Segment { file, .. }| {
                file.status().map_err(|error| request.error = Some(error.into())).is_ok()
                    && file.region_on(self.health.serial).is_some()
            });
        };
        let is_adopted = buffer.lent_to == self.health.serial || self.session.adopt(buffer, skip);
        request.is_exposed &= !is_adopted;
        is_adopted
    }

    #[inline]
    fn send(&mut self, part: PartId, io: PartIo<'_, Buffer>) -> Result<(), Error> {
        let place =
            io.data.map(|(buffer, start)| (buffer.region, buffer.piece.offset() + start as u64));
        self.push(part, io, place.unwrap_or((RegionId(0), 0)))
    }

    #[inline]
    fn send_segments(
        &mut self,
        part: PartId,
        whole: PartIo<'_, Buffer>,
        segments: &Segments,
        start: usize,
    ) -> Result<(), Error> {
        let PartIo { mut offset, length: mut left, .. } = whole;
        for Piece { file, offset: region_offset, length } in
            segments.pieces(start..start + left as usize)
        {
            // The file has been lent to the next connection, so this one has ended meanwhile. The
            // part counts as sent, and starts again with all others.
            let Some(region) = file.region_on(self.health.serial) else { break };
            let length = length as u32;
            left -= length;
            let flags = whole.flags | if left > 0 { Request::MORE } else { 0 };
            match self.push(
                part,
                PartIo { offset, length, flags, ..whole },
                (region, region_offset),
            ) {
                Ok(()) => offset.0 += u64::from(length),
                Err(error) if offset == whole.offset => return Err(error),
                // The segments that have gone cannot be taken back.
                Err(_) => {
                    self.health.give_up("could not send all of a request's segments");
                    break;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use zcstore_os::{MemoryFile, SystemClock};
    use zcstore_protocol::{Capacity, Operation, Reply, VolumeOffset};
    use zcstore_transport::{Endpoint, Result};

    use super::*;
    use crate::disk::exclusion::Exclusion;
    use crate::disk::identity::tests::negotiated;
    use crate::disk::options::DiskOptions;
    use crate::disk::state::State;
    use crate::request::Serial;

    /// The end of a queue whose relay has gone.
    struct Silent;

    impl Endpoint for Silent {
        fn flush(&mut self) -> Result<()> {
            Ok(())
        }
        fn arm(&mut self) -> Result<Armed> {
            Ok(Armed::NoEvent)
        }
        fn event(&self) -> Option<Event<'_>> {
            None
        }
        fn poll_close(&mut self) -> Poll<()> {
            Poll::Ready(())
        }
    }

    impl Requester<Request> for Silent {
        fn submit(&mut self, _: &[Request]) -> Result<usize> {
            Ok(0)
        }
        fn probe(&mut self) -> Result<bool> {
            Ok(false)
        }
        fn receive(&mut self, _: &mut [Reply]) -> Result<usize> {
            Ok(0)
        }
    }

    #[test]
    fn a_thread_that_sleeps_through_a_reconnect_sends_nothing_and_fails_nothing() {
        let state = State::in_memory().unwrap();
        let core = Core::new(&DiskOptions::default(), Arc::new(SystemClock), state).unwrap();
        let health = Arc::new(Health::new(core.connector_waker.clone()));
        let session = Arc::new(Session {
            health: health.clone(),
            negotiated: negotiated(),
            capacity: Capacity::new(8192),
            exclusion: Exclusion::new(Vec::new()),
            vacant: Default::default(),
            queue_commands: std::sync::mpsc::channel().0,
        });
        let mut path =
            DataPath::new(&core, session, QueueId(0), Box::new(Silent), 1, Depth::new(1).unwrap());
        let file =
            core.add_file(MemoryFile::create("test", 4096).unwrap().as_fd(), 0, 4096).unwrap();
        file.0.note_lent(health.serial, RegionId(1));
        let mut request = PendingRequest::new(Operation::Read, 0..4096, 0, None, 0);
        request.segments.0.extend(file.segment(0, 4096));
        assert!(path.adopt(&mut request));

        health.give_up("reconnects");
        file.0.note_lent(Serial::next(), RegionId(1));
        let io = PartIo {
            operation: Operation::Read,
            offset: VolumeOffset(0),
            length: 4096,
            flags: 0,
            data: None,
        };
        assert_eq!(path.send_segments(PartId(0), io, &request.segments, 0), Ok(()));
        assert_eq!(path.in_flight(), 0);
    }
}
