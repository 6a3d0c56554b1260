//! The requests that one queue has in flight at the target, and their buffers.

use zcstore_protocol::limits::MAX_SEGMENTS;
use zcstore_protocol::{Checked, Depth, Operation, RegionId, Request};
use zcstore_transport::{FirstFit, Ticket, Transfer};

/// What a request is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The scheduler, and a buffer for its payload.
    Received,
    /// Its turn at the fabric (a write) or the volume.
    Admitted,
    /// The payload to arrive from the region.
    FetchingPayload,
    /// The volume.
    VolumeIo,
    /// The fabric to accept the payload for the region.
    SendingPayload,
    /// The fabric to finish with the buffer. The reply is on its way, behind the payload.
    Replying,
}

/// One segment. Most requests have only one.
#[derive(Clone, Copy)]
pub struct Slot {
    pub stage: Stage,
    pub transfer: Transfer,
    /// The first segment's ticket, which names the whole request.
    pub first: Ticket,
    pub next: Option<Ticket>,
    /// In the first: the bytes of all the segments.
    pub bytes: u32,
    /// In the first: how many segments the fabric has yet to finish with.
    unmoved: u16,
    /// How often it has been found waiting for the volume.
    sightings: u16,
}

/// The segments in flight, by ticket.
pub struct Slots {
    held: Box<[Option<Slot>]>,
    free: Vec<Ticket>,
    staging: Option<FirstFit>,
    /// The latest segment of a request that has more to come.
    unfinished: Option<Ticket>,
    max_transfer: u32,
}

impl Slots {
    pub fn new(depth: Depth, max_transfer: u32, staging_bytes: Option<usize>) -> Self {
        let staging = staging_bytes.map(FirstFit::new);
        let free = (0..depth.credits() as u16).rev().map(Ticket).collect();
        Self {
            held: vec![None; depth.credits()].into(),
            free,
            staging,
            unfinished: None,
            max_transfer,
        }
    }

    #[inline]
    pub fn in_use(&self) -> usize {
        self.held.len() - self.free.len()
    }

    /// Whether any of them has its buffer in this region.
    pub fn is_region_in_use(&self, region: RegionId) -> bool {
        let mut requests = self.held.iter().flatten().map(|it| it.transfer.request);
        requests.any(|it| it.operation().has_payload() && it.region == region)
    }

    /// Takes a segment, and passes on each request that is now whole. A segment that does not fit
    /// the one before it starts a request of its own.
    #[inline]
    pub fn occupy(&mut self, request: Checked, mut is_whole: impl FnMut(Ticket)) {
        let ticket = self.free.pop().expect("no more requests are taken than there are slots");
        let mut first = ticket;
        if let Some(latest) = self.unfinished.take() {
            match self.join(latest, ticket, &request) {
                true => first = self.get(latest).first,
                false => is_whole(self.get(latest).first),
            }
        }
        let transfer = Transfer { ticket, request, local_offset: request.volume_offset.0 };
        self.held[usize::from(ticket.0)] = Some(Slot {
            stage: Stage::Received,
            transfer,
            first,
            next: None,
            bytes: request.length,
            unmoved: 1,
            sightings: 0,
        });
        match request.has_flag(Request::MORE) {
            true => self.unfinished = Some(ticket),
            false => is_whole(first),
        }
    }

    #[inline]
    pub fn has_unfinished(&self) -> bool {
        self.unfinished.is_some()
    }

    /// Stops waiting for more segments, and returns the request that was.
    pub fn end_unfinished(&mut self) -> Option<Ticket> {
        self.unfinished.take().map(|latest| self.get(latest).first)
    }

    fn join(&mut self, latest: Ticket, ticket: Ticket, segment: &Checked) -> bool {
        let (first, max_transfer) = (self.get(latest).first, self.max_transfer);
        let Slot { transfer: Transfer { request, .. }, bytes, unmoved, .. } = self.get_mut(first);
        let fits = (segment.opcode, segment.flags | Request::MORE)
            == (request.opcode, request.flags)
            && segment.volume_offset.0 == request.volume_offset.0 + u64::from(*bytes)
            && *bytes + segment.length <= max_transfer
            && usize::from(*unmoved) < MAX_SEGMENTS;
        if fits {
            (*bytes, *unmoved) = (*bytes + segment.length, *unmoved + 1);
            self.get_mut(latest).next = Some(ticket);
        }
        fits
    }

    /// Finds a request its pages, unless they are all taken.
    #[inline]
    pub fn admit(&mut self, first: Ticket) -> bool {
        let &Slot { transfer: Transfer { request, .. }, bytes, .. } = self.get(first);
        if let Some(staging) = self.staging.as_mut().filter(|_| request.operation().has_payload()) {
            let Some(mut offset) = staging.take(bytes) else { return false };
            let mut next = Some(first);
            while let Some(slot) = next.map(|it| self.get_mut(it)) {
                (slot.transfer.local_offset, next) = (offset, slot.next);
                offset += u64::from(slot.transfer.request.length);
            }
        }
        self.enter(first, Stage::Admitted);
        true
    }

    #[inline]
    pub fn get(&self, ticket: Ticket) -> &Slot {
        self.held[usize::from(ticket.0)].as_ref().expect("a back end returns each ticket once")
    }

    #[inline]
    fn get_mut(&mut self, ticket: Ticket) -> &mut Slot {
        self.held[usize::from(ticket.0)].as_mut().expect("a back end returns each ticket once")
    }

    /// The first segment of each request that has been admitted.
    pub fn admitted(&self) -> impl Iterator<Item = &Slot> {
        self.held
            .iter()
            .flatten()
            .filter(|it| it.first == it.transfer.ticket && it.stage != Stage::Received)
    }

    /// Notes which requests are waiting for the volume, and returns the most that one has been.
    pub fn count_sighting(&mut self) -> u16 {
        let waiting = self.held.iter_mut().flatten().filter(|slot| slot.stage == Stage::VolumeIo);
        let count = |slot: &mut Slot| {
            slot.sightings = slot.sightings.saturating_add(1);
            slot.sightings
        };
        waiting.map(count).max().unwrap_or(0)
    }

    /// A request's segments, in order.
    #[inline]
    pub fn segments(&self, first: Ticket) -> impl Iterator<Item = &Slot> {
        std::iter::successors(Some(self.get(first)), |it| Some(self.get(it.next?)))
    }

    #[inline]
    pub fn enter(&mut self, ticket: Ticket, stage: Stage) {
        self.get_mut(ticket).stage = stage;
    }

    /// The fabric has finished with a segment. Returns its request if it was the last one left.
    #[inline]
    pub fn note_moved(&mut self, ticket: Ticket) -> Option<&Slot> {
        let first = self.get_mut(self.get(ticket).first);
        first.unmoved -= 1;
        (first.unmoved == 0).then_some(first)
    }

    /// Frees a whole request, and returns what it was and how long.
    #[inline]
    pub fn release(&mut self, first: Ticket) -> (Operation, u32) {
        let &Slot { transfer: Transfer { request, local_offset, .. }, bytes, .. } = self.get(first);
        if let Some(staging) = self.staging.as_mut().filter(|_| request.operation().has_payload()) {
            staging.give_back(local_offset, bytes);
        }
        let mut next = Some(first);
        while let Some(ticket) = next {
            next = self.get(ticket).next;
            self.held[usize::from(ticket.0)] = None;
            self.free.push(ticket);
        }
        (request.operation(), bytes)
    }
}
