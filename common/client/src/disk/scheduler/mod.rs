//! Decides what one queue sends, and when. It has no I/O and no clock.
//!
//! Jobs start in the order of their submission. When a connection is lost, every unfinished job
//! starts again from its beginning, in that same order.

mod job;
mod parts;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use slab::Slab;
use zcstore_protocol::Geometry;

use self::job::Sequence;
pub use self::job::{Bytes, Job};
use self::parts::InFlight;
use super::exclusion::{Member, Reservation};
use super::segments::Segments;
use super::split::Method;
use crate::Error;
use crate::data_path::Command;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct JobId(usize);

/// Names a part while it is in flight. It is below [`Member::slots`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartId(pub usize);

/// A queue of one connection, as the scheduler sees it.
pub trait Port<B> {
    fn geometry(&self) -> &Geometry;

    fn member(&self) -> &Member<B>;

    /// Whether the connection is still there, so that its replies may be passed on.
    fn is_up(&self) -> bool;

    /// Whether the connection has the claim, without which no part of a block may be written.
    fn has_claim(&self) -> bool;

    /// How many more messages can be in flight, and how many one part may have.
    fn room(&self) -> usize;
    fn max_segments(&self) -> usize;

    /// Makes a job's memory usable on this queue, or says that it is not yet. If it never will be,
    /// it fails the job.
    fn adopt(&mut self, job: &mut Job<B>) -> bool;

    fn send(&mut self, part: PartId, command: Command<'_, B>) -> Result<(), Error>;

    /// Sends a command whose data is in `segments`, from `start` on.
    fn send_segments(
        &mut self,
        part: PartId,
        command: Command<'_, B>,
        segments: &Segments,
        start: usize,
    ) -> Result<(), Error>;
}

pub struct Scheduler<B> {
    jobs: Slab<Job<B>>,
    next_sequence: Sequence,
    /// The jobs that have parts to send.
    waiting: VecDeque<JobId>,
    /// What the first of those has reserved for its next part. A job never gets ahead of it, or
    /// the two could wait for each other.
    reservation: Option<Reservation<B>>,
    /// The jobs that later ones must follow, and the later ones that have stepped aside for them.
    predecessors: Vec<JobId>,
    followers: Vec<JobId>,
    parts: Slab<InFlight<B>>,
    finished: Vec<Job<B>>,
}

impl<B: Bytes> Scheduler<B> {
    /// One that allocates nothing more, with up to `depth` jobs and `slots` parts in flight.
    pub fn new(depth: usize, slots: usize) -> Self {
        Self {
            jobs: Slab::with_capacity(depth),
            next_sequence: Sequence::default(),
            waiting: VecDeque::with_capacity(depth),
            reservation: None,
            predecessors: Vec::with_capacity(depth),
            followers: Vec::with_capacity(depth),
            parts: Slab::with_capacity(slots),
            finished: Vec::with_capacity(depth),
        }
    }

    /// How many jobs have been submitted and not yet taken back.
    #[inline]
    pub fn len(&self) -> usize {
        self.jobs.len() + self.finished.len()
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    #[inline]
    pub fn has_finished(&self) -> bool {
        !self.finished.is_empty()
    }

    /// After [`Self::dispatch`]: whether a job may be waiting for another queue, of whose progress
    /// nothing will tell this one.
    pub fn is_blocked(&self, member: &Member<B>) -> bool {
        !self.waiting.is_empty() && self.parts.len() < member.slots()
    }

    #[inline]
    pub fn submit(&mut self, job: Job<B>) {
        let id = JobId(self.jobs.insert(Job { sequence: self.next_sequence, ..job }));
        self.next_sequence.0 += 1;
        self.waiting.push_back(id);
    }

    #[inline]
    pub fn take_finished(&mut self) -> impl Iterator<Item = Job<B>> {
        self.finished.drain(..)
    }

    /// Makes jobs that are submitted from now on wait for the chosen changes that they overlap.
    pub fn order_before_later(&mut self, is_chosen: impl Fn(u64) -> bool) {
        for (index, job) in &mut self.jobs {
            if job.operation.modifies() && job.precedes.is_none() && is_chosen(job.user_data) {
                job.precedes = Some(self.next_sequence);
                self.predecessors.push(JobId(index));
            }
        }
    }

    /// Sends no more of the chosen jobs. Each finishes with `error` once none of it is in flight.
    /// `member` is that of the present port, if there is one.
    pub fn fail(
        &mut self,
        error: &Error,
        member: Option<&Member<B>>,
        is_chosen: impl Fn(u64) -> bool,
    ) {
        for (_, job) in self.jobs.iter_mut().filter(|(_, job)| is_chosen(job.user_data)) {
            job.error.get_or_insert_with(|| error.clone());
        }
        if self.waiting.front().is_some_and(|id| self.jobs[id.0].error.is_some()) {
            self.release_reservation(member);
        }
        self.waiting.extend(self.followers.drain(..));
        for _ in 0..self.waiting.len() {
            match self.waiting.pop_front() {
                Some(id) if self.jobs[id.0].error.is_some() => self.stop_sending(id),
                id => self.waiting.extend(id),
            }
        }
    }

    /// The port is gone. Its parts keep their ranges and scratch buffers, since they may still
    /// land until the next connection has been admitted.
    pub fn restart(&mut self, member: &Member<B>) {
        self.release_reservation(Some(member));
        for InFlight { job, part, .. } in self.parts.drain() {
            let job = &mut self.jobs[job.0];
            job.is_exposed |= part.method == Method::Direct && job.operation.has_payload();
        }
        self.waiting.clear();
        self.followers.clear();
        for (index, job) in &mut self.jobs {
            (job.next, job.parts_in_flight) = (Some(job.range.start), 0);
            self.waiting.push_back(JobId(index));
        }
        self.waiting.make_contiguous().sort_unstable_by_key(|id| self.jobs[id.0].sequence);
        // Those that had failed already have nothing left to wait for.
        self.fail(&Error::Cancelled, None, |_| false);
    }

    fn release_reservation(&mut self, member: Option<&Member<B>>) {
        if let Some((reservation, member)) = self.reservation.take().zip(member) {
            member.release(reservation);
        }
    }

    #[inline]
    fn must_follow(&self, id: JobId) -> bool {
        self.predecessors.iter().any(|earlier| self.jobs[earlier.0].blocks(&self.jobs[id.0]))
    }

    /// The job has left `waiting`.
    #[inline]
    fn stop_sending(&mut self, id: JobId) {
        self.jobs[id.0].next = None;
        self.finish_if_done(id);
    }

    #[inline]
    fn finish_if_done(&mut self, id: JobId) {
        let job = &self.jobs[id.0];
        if job.next.is_some() || job.parts_in_flight > 0 {
            return;
        }
        if job.precedes.is_some() {
            self.predecessors.retain(|&it| it != id);
            self.waiting.extend(self.followers.drain(..));
        }
        self.finished.push(self.jobs.remove(id.0));
    }
}
