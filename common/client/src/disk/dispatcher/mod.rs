//! Decides what one queue sends, and when. It has no I/O and no clock.
//!
//! Requests start in the order of their submission. When a connection is lost, every unfinished request
//! starts again from its beginning, in that same order.

mod parts;
mod request;
mod slots;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use zcstore_protocol::{Geometry, Operation, VolumeOffset};

use self::parts::InFlight;
use self::request::Sequence;
pub use self::request::{Bytes, PendingRequest};
use self::slots::Slots;
use super::exclusion::{Member, Reservation};
use super::segments::Segments;
use super::split::Method;
use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct RequestId(usize);

/// Names a part while it is in flight. It is below [`Member::slots`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartId(pub usize);

/// A part as it is sent, or one of its segments.
#[derive(Debug)]
pub struct PartIo<'a, B> {
    pub operation: Operation,
    pub offset: VolumeOffset,
    pub length: u32,
    pub flags: u8,
    /// The buffer, and where the data starts in it.
    pub data: Option<(&'a B, usize)>,
}

/// A queue of one connection, as the dispatcher sees it.
pub trait Port<B> {
    fn geometry(&self) -> &Geometry;

    fn member(&self) -> &Member<B>;

    /// Whether its replies may be passed on: no other connection can have been judged without them.
    fn may_acknowledge(&self) -> bool;

    /// Whether the connection has the claim, without which no part of a block may be written.
    fn has_claim(&self) -> bool;

    /// How many more messages can be in flight, and how many one part may have.
    fn room(&self) -> usize;
    fn max_segments(&self) -> usize;

    /// Makes a request's memory usable on this queue, or says that it is not yet. If it never will be,
    /// it fails the request.
    fn adopt(&mut self, request: &mut PendingRequest<B>) -> bool;

    fn send(&mut self, part: PartId, io: PartIo<'_, B>) -> Result<(), Error>;

    /// Sends a part whose data is in `segments`, from `start` on.
    fn send_segments(
        &mut self,
        part: PartId,
        io: PartIo<'_, B>,
        segments: &Segments,
        start: usize,
    ) -> Result<(), Error>;
}

pub struct Dispatcher<B> {
    requests: Slots<PendingRequest<B>>,
    next_sequence: Sequence,
    /// The requests that have parts to send.
    waiting: VecDeque<RequestId>,
    /// What the first of those has reserved for its next part. A request never gets ahead of it, or
    /// the two could wait for each other.
    reservation: Option<Reservation<B>>,
    /// The requests that later ones must follow, and the later ones that have stepped aside for them.
    predecessors: Vec<RequestId>,
    followers: Vec<RequestId>,
    parts: Slots<InFlight<B>>,
    /// They stay in their places until they are taken back.
    finished: Vec<RequestId>,
}

impl<B: Bytes> Dispatcher<B> {
    /// One that allocates nothing more, with up to `depth` requests and `slots` parts in flight.
    pub fn new(depth: usize, slots: usize) -> Self {
        Self {
            requests: Slots::with_capacity(depth),
            next_sequence: Sequence::default(),
            waiting: VecDeque::with_capacity(depth),
            reservation: None,
            predecessors: Vec::with_capacity(depth),
            followers: Vec::with_capacity(depth),
            parts: Slots::with_capacity(slots),
            finished: Vec::with_capacity(depth),
        }
    }

    /// How many requests have been submitted and not yet taken back.
    #[inline]
    pub fn len(&self) -> usize {
        self.requests.len()
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.requests.len() == self.finished.len()
    }

    #[inline]
    pub fn has_finished(&self) -> bool {
        !self.finished.is_empty()
    }

    /// After [`Self::dispatch`]: whether a request may be waiting for another queue, of whose progress
    /// nothing will tell this one.
    pub fn is_blocked(&self, member: &Member<B>) -> bool {
        !self.waiting.is_empty() && self.parts.len() < member.slots()
    }

    #[inline]
    pub fn submit(&mut self, mut request: PendingRequest<B>) {
        request.sequence = self.next_sequence;
        let id = RequestId(self.requests.insert(request));
        self.next_sequence.0 += 1;
        self.waiting.push_back(id);
    }

    /// Forgets the requests that have finished. `each` takes what it needs out of them.
    #[inline]
    pub fn take_finished(&mut self, mut each: impl FnMut(&mut PendingRequest<B>)) {
        for id in &self.finished {
            each(&mut self.requests[id.0]);
        }
        self.requests.vacate(self.finished.drain(..).map(|id| id.0));
    }

    /// Makes requests that are submitted from now on wait for the chosen changes that they overlap.
    pub fn order_before_later(&mut self, is_chosen: impl Fn(u64) -> bool) {
        for (index, request) in unfinished(&mut self.requests) {
            if request.operation.modifies()
                && request.precedes.is_none()
                && is_chosen(request.user_data)
            {
                request.precedes = Some(self.next_sequence);
                self.predecessors.push(RequestId(index));
            }
        }
    }

    /// Sends no more of the chosen requests. Each finishes with `error` once none of it is in flight.
    /// `member` is that of the present port, if there is one.
    pub fn fail(
        &mut self,
        error: &Error,
        member: Option<&Member<B>>,
        is_chosen: impl Fn(u64) -> bool,
    ) {
        for (_, request) in
            unfinished(&mut self.requests).filter(|(_, request)| is_chosen(request.user_data))
        {
            request.error.get_or_insert_with(|| error.clone().into());
        }
        if self.waiting.front().is_some_and(|id| self.requests[id.0].error.is_some()) {
            self.release_reservation(member);
        }
        self.waiting.extend(self.followers.drain(..));
        for _ in 0..self.waiting.len() {
            match self.waiting.pop_front() {
                Some(id) if self.requests[id.0].error.is_some() => self.stop_sending(id),
                id => self.waiting.extend(id),
            }
        }
    }

    /// The port is gone. Its parts keep their ranges and scratch buffers, since they may still
    /// land until the next connection has been admitted.
    pub fn restart(&mut self, member: &Member<B>) {
        self.release_reservation(Some(member));
        self.parts.drain(|InFlight { request, part, .. }| {
            let request = &mut self.requests[request.0];
            request.is_exposed |= part.method == Method::Direct && request.operation.has_payload();
        });
        self.waiting.clear();
        self.followers.clear();
        for (index, request) in unfinished(&mut self.requests) {
            (request.next, request.parts_in_flight) = (Some(request.range.start), 0);
            self.waiting.push_back(RequestId(index));
        }
        self.waiting.make_contiguous().sort_unstable_by_key(|id| self.requests[id.0].sequence);
        // Those that had failed already have nothing left to wait for.
        self.fail(&Error::Cancelled, None, |_| false);
    }

    fn release_reservation(&mut self, member: Option<&Member<B>>) {
        if let Some((reservation, member)) = self.reservation.take().zip(member) {
            member.release(reservation);
        }
    }

    #[inline]
    fn must_follow(&self, id: RequestId) -> bool {
        self.predecessors
            .iter()
            .any(|earlier| self.requests[earlier.0].blocks(&self.requests[id.0]))
    }

    /// The request has left `waiting`.
    #[inline]
    fn stop_sending(&mut self, id: RequestId) {
        self.requests[id.0].next = None;
        self.finish_if_done(id);
    }

    #[inline(always)]
    fn finish_if_done(&mut self, id: RequestId) {
        let request = &self.requests[id.0];
        if !request.is_finished() {
            return;
        }
        if request.precedes.is_some() {
            self.let_followers_go(id);
        }
        self.finished.push(id);
    }

    #[cold]
    fn let_followers_go(&mut self, predecessor: RequestId) {
        self.predecessors.retain(|&earlier| earlier != predecessor);
        self.waiting.extend(self.followers.drain(..));
    }
}

fn unfinished<B>(
    requests: &mut Slots<PendingRequest<B>>,
) -> impl Iterator<Item = (usize, &mut PendingRequest<B>)> {
    requests.iter_mut().filter(|(_, request)| !request.is_finished())
}
