//! Gives requests their buffers, and takes them through the disk in the order of their arrival.

use std::collections::VecDeque;
use std::ops::Range;

use slab::Slab;
use zcstore_client::{Buffer, Cause, Completion, Disk, DiskQueue, Error, Rejected};
use zcstore_os::{Event, Poller, Waker};

use super::buffers::{Buffers, Supply};
use super::header::{Command, Errno};
use super::mapper::Mapper;
use super::reply::{self, Reply};
use super::request::{ClientNumber, NbdRequest, RequestId};

/// Requests in flight.
const DEPTH: usize = 256;

/// A request of this length is taken to be part of a stream.
const LONG_BYTES: u32 = 64 << 10;

/// It travels as a request's user data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct SegmentId(RequestId, usize);

impl From<SegmentId> for u64 {
    fn from(SegmentId(request, segment): SegmentId) -> Self {
        (request.0 as u64) << 16 | segment as u64
    }
}

impl From<u64> for SegmentId {
    fn from(user_data: u64) -> Self {
        Self(RequestId((user_data >> 16) as usize), usize::from(user_data as u16))
    }
}

/// What waits for room in the queue.
#[derive(Clone, Copy)]
enum Waiting {
    Segment(SegmentId),
    /// The end of a client's requests. All that follows is ordered after them.
    Disconnect(ClientNumber),
}

pub struct Worker {
    queue: DiskQueue,
    requests: Slab<NbdRequest>,
    buffers: Buffers,
    mapper: Mapper,
    /// The queue's count of connections when the buffers were last refreshed.
    connections: u64,
    /// A client that found too few buffers. Nobody else gets any before it, or small requests
    /// could starve a large one.
    first_in_line: Option<ClientNumber>,
    waiting: VecDeque<Waiting>,
    completions: Vec<Completion>,
    /// The last request was long. Copying such costs far more than a wake-up, and needs the cores.
    pub is_copying: bool,
    pub finished: Vec<RequestId>,
}

impl Worker {
    /// Its helpers signal `waker` when it should be polled.
    pub fn new(disk: &Disk, is_only_writer: bool, waker: &Waker) -> anyhow::Result<Self> {
        let (buffers, queue) = (Buffers::new(disk, waker.clone())?, disk.open_queue(DEPTH)?);
        Ok(Self {
            connections: queue.connections(),
            queue,
            requests: Slab::new(),
            buffers,
            mapper: Mapper::start(disk.clone(), is_only_writer, waker.clone())?,
            first_in_line: None,
            waiting: VecDeque::new(),
            completions: Vec::new(),
            is_copying: false,
            finished: Vec::new(),
        })
    }

    /// After [`Self::arm`], `poller` reports `token` when the worker should be polled.
    pub fn watch(&mut self, poller: &Poller, token: u64) -> anyhow::Result<()> {
        Ok(poller.watch(Event::input(&self.queue.descriptor()?), token)?)
    }

    pub fn arm(&mut self) {
        self.queue.arm();
    }

    pub fn request(&self, id: RequestId) -> &NbdRequest {
        &self.requests[id.0]
    }

    pub fn request_mut(&mut self, id: RequestId) -> &mut NbdRequest {
        &mut self.requests[id.0]
    }

    pub fn in_flight(&self) -> usize {
        self.queue.in_flight()
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.queue.in_flight() == 0
    }

    /// Whether a client is waiting for buffers that others have.
    pub fn is_short(&self) -> bool {
        self.first_in_line.is_some() && !self.buffers.are_more_coming()
    }

    /// Returns whether a client that waits for buffers should ask again.
    pub fn poll_buffers(&mut self) -> bool {
        self.buffers.poll()
    }

    /// Takes a request, unless it has to wait for buffers.
    pub fn admit(&mut self, mut request: NbdRequest) -> Option<RequestId> {
        // The one in line may have left, and then no later change may overtake its write.
        let is_change = request.header.modifies() && request.error.is_none();
        if (request.needs_buffers() || is_change)
            && self.first_in_line.is_some_and(|first| first != request.client)
        {
            return None;
        }
        if request.needs_buffers() {
            self.first_in_line = Some(request.client);
            match self.buffers.supply(request.segments.iter().map(|segment| segment.length)) {
                Supply::Now => request.assign_buffers(&mut self.buffers),
                Supply::Later => return None,
                Supply::Never => {
                    request = NbdRequest::refused(request.client, request.header, Errno::Io);
                }
            }
        }
        self.stop_waiting(request.client);
        Some(RequestId(self.requests.insert(request)))
    }

    /// The client will not ask for buffers for now.
    pub fn stop_waiting(&mut self, client: ClientNumber) {
        self.first_in_line.take_if(|first| *first == client);
    }

    /// Call once a request's payload, if it has one, has arrived.
    pub fn start(&mut self, id: RequestId) {
        self.is_copying = self.request(id).header.length >= LONG_BYTES;
        if self.request(id).header.modifies() {
            self.mapper.note_change();
        }
        let NbdRequest { header, error, segments, .. } = self.request(id);
        match segments.len() {
            0 if header.command == Command::BlockStatus && error.is_none() => self.map(id),
            0 => self.conclude(id),
            count => {
                self.waiting.extend((0..count).map(|index| Waiting::Segment(SegmentId(id, index))))
            }
        }
    }

    /// A change that is under way may be a predecessor's, which a read would wait for. So its range
    /// must not be called a hole.
    fn map(&mut self, id: RequestId) {
        let header = self.request(id).header;
        let overlaps =
            |range: Range<u64>| range.start < header.range().end && header.offset < range.end;
        let is_changing = |request: &NbdRequest| {
            request.unfinished > 0 && request.header.modifies() && overlaps(request.header.range())
        };
        let reply = match self.requests.iter().any(|(_, request)| is_changing(request)) {
            true => Some(reply::all_data(&header)),
            false => self.mapper.ask(id, header),
        };
        if let Some(reply) = reply {
            self.answer(id, reply);
        }
    }

    /// Call once a request's reply has gone, or never will.
    pub fn release(&mut self, id: RequestId) {
        let buffers =
            self.requests.remove(id.0).segments.into_iter().filter_map(|segment| segment.buffer);
        buffers.for_each(|buffer| self.buffers.give_back(buffer));
    }

    /// Requests that start from now on wait for those of `client` that they overlap.
    pub fn order_before_later(&mut self, client: ClientNumber) {
        self.waiting.push_back(Waiting::Disconnect(client));
    }

    /// Sends no more of a client's requests. Later ones wait for those in flight that they overlap.
    pub fn cancel(&mut self, client: ClientNumber) {
        self.stop_waiting(client);
        self.queue.cancel(is_of(&self.requests, client));
        for waiting in std::mem::take(&mut self.waiting) {
            match waiting {
                Waiting::Segment(id) if self.request(id.0).client == client => {
                    self.finish(id, Err(Error::Cancelled), None);
                }
                _ => self.waiting.push_back(waiting),
            }
        }
    }

    /// Submits what can go, and takes in what has completed. Returns how much had.
    pub fn poll(&mut self) -> usize {
        self.submit();
        let mut completions = std::mem::take(&mut self.completions);
        let count = self.queue.poll(&mut completions);
        for Completion { user_data, result, buffer, .. } in completions.drain(..) {
            self.finish(user_data.into(), result, buffer);
        }
        self.completions = completions;
        while let Some((id, reply)) = self.mapper.next_reply() {
            self.answer(id, reply);
        }
        if std::mem::replace(&mut self.connections, self.queue.connections()) != self.connections {
            self.buffers.on_new_connection();
        }
        count
    }

    fn submit(&mut self) {
        while self.queue.in_flight() < DEPTH {
            match self.waiting.pop_front() {
                Some(Waiting::Segment(id)) => {
                    let request = self.request_mut(id.0).disk_request(id.1).user_data(id.into());
                    if let Err(Rejected { error, buffer, .. }) = self.queue.submit(request) {
                        self.finish(id, Err(error), buffer);
                    }
                }
                Some(Waiting::Disconnect(client)) => {
                    self.queue.order_before_later(is_of(&self.requests, client));
                }
                None => return,
            }
        }
    }

    fn finish(&mut self, id: SegmentId, result: Result<(), Error>, buffer: Option<Buffer>) {
        let request = self.request_mut(id.0);
        if buffer.is_some() {
            request.segments[id.1].buffer = buffer;
        }
        request.error = request.error.or(result.err().map(|error| match error.cause() {
            Cause::NoSpace => Errno::NoSpace,
            // As when a shared volume's blocks have grown since the client was told of them.
            Cause::Invalid => Errno::Invalid,
            Cause::ReadOnly => Errno::Permission,
            Cause::Unsupported if request.header.wants_fast_zero() => Errno::Unsupported,
            _ => Errno::Io,
        }));
        request.unfinished -= 1;
        if request.unfinished == 0 {
            self.conclude(id.0);
        }
    }

    fn conclude(&mut self, id: RequestId) {
        let request = self.request(id);
        self.answer(id, reply::outcome(&request.header, request.error));
    }

    fn answer(&mut self, id: RequestId, reply: Reply) {
        self.request_mut(id).reply = reply;
        self.finished.push(id);
    }
}

/// Picks a client's requests by their user data.
fn is_of(requests: &Slab<NbdRequest>, client: ClientNumber) -> impl Fn(u64) -> bool {
    move |user_data| requests[SegmentId::from(user_data).0.0].client == client
}
