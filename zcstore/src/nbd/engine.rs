//! Takes jobs through the volume: in order of arrival, and again if their connection is lost.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use slab::Slab;
use zcstore_client::{Completion, Error, Failure, Queue, Rejected};
use zcstore_os::Linger;

use super::job::{Action, ClientId, Job, Part, Payload};
use super::pool::Pool;
use super::recovery::Durability;
use super::wire::Errno;

/// Requests in flight.
pub const DEPTH: usize = 256;

/// A job of this length is taken to be part of a stream.
const LONG_BYTES: u32 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobId(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct PartId(JobId, usize);

pub struct Engine {
    jobs: Slab<Job>,
    pool: Pool,
    /// A client that found too few buffers. Nobody else gets any before it, or small requests
    /// could starve a large one.
    first_in_line: Option<ClientId>,
    waiting: VecDeque<PartId>,
    /// By user data: each part in flight, and how many changes had completed when it was sent.
    in_flight: Slab<(PartId, u64)>,
    /// The blocks that are being read, changed and written back.
    patching: Vec<(u64, PartId)>,
    completions: Vec<Completion>,
    linger: Linger,
    /// The last job was long. Copying such costs far more than a wake-up, and needs the cores.
    is_streaming: bool,
    pub finished: Vec<JobId>,
    pub durability: Durability,
}

impl Engine {
    pub fn new(pool: Pool) -> Self {
        let (jobs, first_in_line, waiting, in_flight, patching, completions, finished, durability) =
            Default::default();
        Self {
            jobs,
            pool,
            first_in_line,
            waiting,
            in_flight,
            patching,
            completions,
            linger: Linger::new(Linger::usual()),
            is_streaming: false,
            finished,
            durability,
        }
    }

    pub fn job(&self, id: JobId) -> &Job {
        &self.jobs[id.0]
    }

    pub fn job_mut(&mut self, id: JobId) -> &mut Job {
        &mut self.jobs[id.0]
    }

    /// How long to go on polling after a turn that moved nothing.
    pub fn linger(&mut self, now: Instant) -> Duration {
        if self.is_streaming { Duration::ZERO } else { self.linger.time(now, self.in_flight.len()) }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.in_flight.is_empty()
    }

    /// Whether a client is waiting for buffers.
    pub fn is_short(&self) -> bool {
        self.first_in_line.is_some()
    }

    /// Takes a job, unless it has to wait for buffers.
    pub fn admit(&mut self, mut job: Job) -> Option<JobId> {
        let is_its_turn = self.first_in_line.is_none_or(|first| first == job.client);
        if is_its_turn {
            self.first_in_line = (!job.equip(&mut self.pool)).then_some(job.client);
        }
        let is_equipped = job.parts.is_empty() || self.first_in_line.is_none();
        is_equipped.then(|| JobId(self.jobs.insert(job)))
    }

    /// Call once a job's payload, if it has one, has arrived.
    pub fn start(&mut self, id: JobId) {
        self.is_streaming = self.job(id).header.length >= LONG_BYTES;
        match self.job(id).parts.len() {
            0 => self.conclude(id),
            parts => self.waiting.extend((0..parts).map(|part| PartId(id, part))),
        }
    }

    /// Call once a job's reply has gone, or never will.
    pub fn release(&mut self, id: JobId) {
        for part in self.jobs.remove(id.0).parts {
            if let Payload::Here(buffer) = part.payload {
                self.pool.give_back(buffer);
            }
        }
    }

    /// Fails the jobs of the clients that `chosen` picks: no more of their requests are sent.
    pub fn cancel(&mut self, chosen: impl Fn(ClientId) -> bool) {
        self.first_in_line.take_if(|client| chosen(*client));
        for (_, &(PartId(job, _), _)) in &self.in_flight {
            let job = &mut self.jobs[job.0];
            job.error = job.error.or(chosen(job.client).then_some(Errno::Io));
        }
        for id in std::mem::take(&mut self.waiting) {
            match chosen(self.job(id.0).client) {
                true => self.finish(id, Some(Errno::Io)),
                false => self.waiting.push_back(id),
            }
        }
    }

    /// Moves every job to the buffers of a new connection. Nothing may be in flight.
    pub fn rehouse(&mut self, pool: Pool) {
        self.pool = pool;
        self.patching.clear();
        let parts = self.jobs.iter_mut().flat_map(|(_, job)| &mut job.parts);
        parts.for_each(|part| part.rehouse(&mut self.pool));
    }

    /// Submits what can go, and takes in what has completed. Returns whether anything had.
    pub fn poll(&mut self, queue: &mut Queue) -> bool {
        self.submit(queue);
        let mut completions = std::mem::take(&mut self.completions);
        let count = queue.poll(&mut completions);
        completions.drain(..).for_each(|completion| self.complete(completion));
        self.completions = completions;
        self.linger.note(count);
        count > 0
    }

    fn submit(&mut self, queue: &mut Queue) {
        while let Some(&id) = self.waiting.front()
            && self.in_flight.len() < DEPTH
            && queue.status().is_ok()
            && !self.must_wait(id)
        {
            self.waiting.pop_front();
            let user_data = self.in_flight.insert((id, self.durability.changes)) as u64;
            let Job { header, parts, .. } = &mut self.jobs[id.0.0];
            let part = &mut parts[id.1];
            if part.action == Action::PatchRead {
                self.patching.push((part.offset, id));
            }
            if let Err(Rejected { error, buffer, .. }) =
                queue.submit(part.request(header).user_data(user_data))
            {
                self.settle(user_data, Err(error), buffer.map_or(Payload::Away, Payload::Here));
            }
        }
    }

    /// A patch must have its block to itself, or it would write old bytes over another change.
    fn must_wait(&self, id: PartId) -> bool {
        let part = &self.job(id.0).parts[id.1];
        let is_patched = |&(block, patch): &(u64, PartId)| patch != id && part.covers(block);
        let is_changing = |other: &Part| other.modifies() && other.covers(part.offset);
        let mut in_flight = self.in_flight.iter().map(|(_, (it, _))| &self.job(it.0).parts[it.1]);
        (part.modifies() && self.patching.iter().any(is_patched))
            || (part.action == Action::PatchRead && in_flight.any(is_changing))
    }

    fn complete(&mut self, Completion { user_data, result, buffer, unwritten, .. }: Completion) {
        let (PartId(job, part), _) = self.in_flight[user_data as usize];
        let payload = match (buffer, self.job(job).parts[part].action) {
            (Some(buffer), _) => Payload::Here(buffer),
            (None, Action::Flush | Action::Discard | Action::Zero) => Payload::Away,
            (None, _) => Payload::Lost(unwritten),
        };
        self.settle(user_data, result, payload);
    }

    fn settle(&mut self, user_data: u64, result: Result<(), Error>, payload: Payload) {
        let (id, changes) = self.in_flight.remove(user_data as usize);
        let Job { header, parts, .. } = &mut self.jobs[id.0.0];
        let part = &mut parts[id.1];
        part.payload = payload;
        let mut error = match result {
            Ok(()) if part.action == Action::PatchRead => {
                part.apply_patch();
                return self.resubmit(id);
            }
            Err(Error::Ended { .. } | Error::OutcomeUnknown { .. }) => return self.resubmit(id),
            Ok(()) => None,
            Err(Error::Failed(Failure::NoSpace)) => Some(Errno::NoSpace),
            Err(Error::Failed(Failure::ReadOnly)) => Some(Errno::Permission),
            Err(_) => Some(Errno::Io),
        };
        if part.action == Action::Flush && !self.durability.note_flush(changes, error.is_none()) {
            error = error.or(Some(Errno::Io));
        }
        self.durability.changes += u64::from(part.modifies() && !header.is_forced());
        self.finish(id, error);
    }

    /// Unless its job has failed: a dead client's write must not follow a successor's.
    fn resubmit(&mut self, id: PartId) {
        match self.job(id.0).error {
            None => self.waiting.push_front(id),
            Some(_) => self.finish(id, None),
        }
    }

    fn finish(&mut self, id: PartId, error: Option<Errno>) {
        self.patching.retain(|&(_, patch)| patch != id);
        let job = self.job_mut(id.0);
        job.error = job.error.or(error);
        job.unfinished -= 1;
        if job.unfinished == 0 {
            self.conclude(id.0);
        }
    }

    fn conclude(&mut self, id: JobId) {
        let job = self.job_mut(id);
        job.reply = job.header.reply(job.error);
        self.finished.push(id);
    }
}
