//! Gives jobs their buffers, and takes them through the disk in the order of their arrival.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use slab::Slab;
use zcstore_client::{Buffer, Cause, Completion, Disk, DiskQueue, Error, Rejected, Request};
use zcstore_os::{Event, Linger, Poller};

use super::job::{ClientNumber, Job};
use super::mapper::Mapper;
use super::pool::Pool;
use super::reply::{self, Reply};
use super::request::{Command, Errno};

/// Requests in flight.
const DEPTH: usize = 256;

/// A job of this length is taken to be part of a stream.
const LONG_BYTES: u32 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobId(usize);

/// It travels as a request's user data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct SegmentId(JobId, usize);

impl From<SegmentId> for u64 {
    fn from(SegmentId(job, segment): SegmentId) -> Self {
        (job.0 as u64) << 16 | segment as u64
    }
}

impl From<u64> for SegmentId {
    fn from(user_data: u64) -> Self {
        Self(JobId((user_data >> 16) as usize), usize::from(user_data as u16))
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
    jobs: Slab<Job>,
    pool: Pool,
    mapper: Mapper,
    /// The queue's count of connections when the pool was last refreshed.
    connections: u64,
    /// A client that found too few buffers. Nobody else gets any before it, or small requests
    /// could starve a large one.
    first_in_line: Option<ClientNumber>,
    waiting: VecDeque<Waiting>,
    completions: Vec<Completion>,
    linger: Linger,
    /// The last job was long. Copying such costs far more than a wake-up, and needs the cores.
    is_streaming: bool,
    pub finished: Vec<JobId>,
}

impl Worker {
    pub fn new(disk: &Disk, is_only_writer: bool) -> anyhow::Result<Self> {
        let (pool, queue) = (Pool::lend(disk)?, disk.open_queue(DEPTH)?);
        Ok(Self {
            connections: queue.connections(),
            queue,
            jobs: Slab::new(),
            pool,
            mapper: Mapper::start(disk.clone(), is_only_writer)?,
            first_in_line: None,
            waiting: VecDeque::new(),
            completions: Vec::new(),
            linger: Linger::new(Linger::usual()),
            is_streaming: false,
            finished: Vec::new(),
        })
    }

    /// After [`Self::arm`], `poller` reports `token` when the worker should be polled.
    pub fn watch(&mut self, poller: &Poller, token: u64) -> anyhow::Result<()> {
        poller.watch(self.mapper.event(), token)?;
        Ok(poller.watch(Event::input(&self.queue.descriptor()?), token)?)
    }

    pub fn arm(&mut self) {
        self.queue.arm();
    }

    pub fn job(&self, id: JobId) -> &Job {
        &self.jobs[id.0]
    }

    pub fn job_mut(&mut self, id: JobId) -> &mut Job {
        &mut self.jobs[id.0]
    }

    /// How long to go on polling after a turn that moved nothing.
    pub fn linger(&mut self, now: Instant) -> Duration {
        if self.is_streaming {
            Duration::ZERO
        } else {
            self.linger.time(now, self.queue.in_flight())
        }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.queue.in_flight() == 0
    }

    /// Whether a client is waiting for buffers.
    pub fn is_short(&self) -> bool {
        self.first_in_line.is_some()
    }

    /// Takes a job, unless it has to wait for buffers.
    pub fn admit(&mut self, mut job: Job) -> Option<JobId> {
        if job.needs_buffers() {
            if self.first_in_line.is_none_or(|first| first == job.client) {
                self.first_in_line = (!job.assign_buffers(&mut self.pool)).then_some(job.client);
            }
            if self.first_in_line.is_some() {
                return None;
            }
        }
        Some(JobId(self.jobs.insert(job)))
    }

    /// The client will not ask for buffers for now.
    pub fn stop_waiting(&mut self, client: ClientNumber) {
        self.first_in_line.take_if(|first| *first == client);
    }

    /// Call once a job's payload, if it has one, has arrived.
    pub fn start(&mut self, id: JobId) {
        self.is_streaming = self.job(id).header.length >= LONG_BYTES;
        if self.job(id).header.modifies() {
            self.mapper.note_change();
        }
        let Job { header, error, segments, .. } = self.job(id);
        match segments.len() {
            0 if header.command == Command::BlockStatus && error.is_none() => self.map(id),
            0 => self.conclude(id),
            count => self.waiting.extend((0..count).map(|it| Waiting::Segment(SegmentId(id, it)))),
        }
    }

    /// A change that is under way may be a predecessor's, which a read would wait for. So its range
    /// must not be called a hole.
    fn map(&mut self, id: JobId) {
        let header = self.job(id).header;
        let overlaps =
            |range: Range<u64>| range.start < header.range().end && header.offset < range.end;
        let is_changing =
            |job: &Job| job.unfinished > 0 && job.header.modifies() && overlaps(job.header.range());
        let reply = match self.jobs.iter().any(|(_, job)| is_changing(job)) {
            true => Some(reply::all_data(&header)),
            false => self.mapper.ask(id, header),
        };
        reply.into_iter().for_each(|it| self.answer(id, it));
    }

    /// Call once a job's reply has gone, or never will.
    pub fn release(&mut self, id: JobId) {
        let buffers = self.jobs.remove(id.0).segments.into_iter().filter_map(|it| it.buffer);
        buffers.for_each(|buffer| self.pool.give_back(buffer));
    }

    /// Jobs that start from now on wait for those of `client` that they overlap.
    pub fn order_before_later(&mut self, client: ClientNumber) {
        self.waiting.push_back(Waiting::Disconnect(client));
    }

    /// Sends no more of a client's jobs. Later ones wait for what is in flight, if they overlap it.
    pub fn cancel(&mut self, client: ClientNumber) {
        self.stop_waiting(client);
        self.queue.cancel(is_of(&self.jobs, client));
        for waiting in std::mem::take(&mut self.waiting) {
            match waiting {
                Waiting::Segment(id) if self.job(id.0).client == client => {
                    self.finish(id, Err(Error::Cancelled), None);
                }
                _ => self.waiting.push_back(waiting),
            }
        }
    }

    /// Submits what can go, and takes in what has completed. Returns whether anything had.
    pub fn poll(&mut self, disk: &Disk) -> bool {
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
        self.linger.note(count);
        if std::mem::replace(&mut self.connections, self.queue.connections()) != self.connections {
            self.pool.refresh(disk);
        }
        count > 0
    }

    fn submit(&mut self) {
        while self.queue.in_flight() < DEPTH {
            match self.waiting.pop_front() {
                Some(Waiting::Segment(id)) => {
                    let request = self.job_mut(id.0).request(id.1).user_data(id.into());
                    if let Err(Rejected { error, buffer, .. }) = self.queue.submit(request) {
                        self.finish(id, Err(error), buffer);
                    }
                }
                Some(Waiting::Disconnect(client)) => {
                    self.queue.order_before_later(is_of(&self.jobs, client));
                }
                None => return,
            }
        }
    }

    fn finish(&mut self, id: SegmentId, result: Result<(), Error>, buffer: Option<Buffer>) {
        let job = self.job_mut(id.0);
        if buffer.is_some() {
            job.segments[id.1].buffer = buffer;
        }
        job.error = job.error.or(result.err().map(|error| match error.cause() {
            Cause::NoSpace => Errno::NoSpace,
            Cause::ReadOnly => Errno::Permission,
            Cause::Unsupported if job.header.wants_fast_zero() => Errno::Unsupported,
            _ => Errno::Io,
        }));
        job.unfinished -= 1;
        if job.unfinished == 0 {
            self.conclude(id.0);
        }
    }

    fn conclude(&mut self, id: JobId) {
        let job = self.job(id);
        self.answer(id, reply::outcome(&job.header, job.error));
    }

    fn answer(&mut self, id: JobId, reply: Reply) {
        self.job_mut(id).reply = reply;
        self.finished.push(id);
    }

    /// Flushes the disk. The worker must be idle.
    pub fn flush(&mut self, patience: Duration) -> anyhow::Result<()> {
        self.queue.submit(Request::flush())?;
        let count = self.queue.wait(&mut self.completions, patience);
        anyhow::ensure!(count > 0, "the last flush did not finish in time");
        Ok(self.completions.drain(..).try_for_each(|completion| completion.result)?)
    }
}

/// Picks a client's requests by their user data.
fn is_of(jobs: &Slab<Job>, client: ClientNumber) -> impl Fn(u64) -> bool {
    move |user_data| jobs[SegmentId::from(user_data).0.0].client == client
}
