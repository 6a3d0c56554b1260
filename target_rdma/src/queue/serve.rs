//! The target's data path for one queue.
//!
//! ```text
//! read:   Received → Admitted →                   VolumeIo → SendingPayload → Replying
//! write:  Received → Admitted → FetchingPayload → VolumeIo → (reply)
//! other:  Received → Admitted →                   VolumeIo → (reply)
//! ```
//!
//! A volume that reaches the regions itself needs nothing of the fabric, and takes reads and writes
//! by the third path. A read of a memory volume skips `VolumeIo`, since its data is in place.
//!
//! The fabric moves and answers each segment of a request by itself. The scheduler, the metrics and
//! the volume see the whole request, under its first segment's ticket.
//!
//! Any stage may wait, and requests finish out of order. When nothing has to wait, as with a
//! memory volume on `shm`, one poll takes a batch through all of them.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use zcstore_control::RegionChange;
use zcstore_metrics::Recorder;
use zcstore_protocol::{Bounds, Operation, Reply, Status};
use zcstore_transport::{
    Armed, Backlog, Downstream, Error, FabricRegion, Result, TargetQueue, Ticket, Transfer,
};
use zcstore_volume::{VolumeIo, VolumeQueue};
use zcstore_worker::Polled;

use super::plan::{PayloadPath, QueuePlan, QueueSpec};
use super::slots::{Slot, Slots, Stage};
use crate::qos::{Flow, Gate, Limiter, Share, Wake};

/// The fewest requests that any fabric hands over at a time when it has more.
const FULL_BATCH: usize = 16;

/// How long a request waits for its next segment. What has come by then is carried out, so that it
/// holds nothing that other queues need, such as landing memory.
const SEGMENT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Server {
    pub relay: Downstream<dyn TargetQueue>,
    pub volume: Box<dyn VolumeQueue>,
    bounds: Bounds,
    fabric_moves_payload: bool,
    /// The fabric moves it to and from the volume's own pages.
    is_in_place: bool,
    slots: Slots,
    /// When the latest segment came.
    last_segment: Option<Instant>,
    received: VecDeque<Ticket>,
    /// The volume's own limits, and how many of `received` have passed them.
    pub limiter: Option<Limiter>,
    cleared: usize,
    /// The tenant's way through the scheduler, and how many of `received` have passed it.
    pub gate: Option<Gate>,
    passed: usize,
    /// Nothing is given to the volume, for the sake of a snapshot.
    pub is_held: bool,
    /// A request has failed because this target has lost its multi-target volume.
    is_lost: bool,
    recorder: Recorder,
    for_fabric: Backlog<Transfer>,
    for_volume: Backlog<VolumeIo>,
    in_fabric: usize,
    in_volume: usize,
    moved: Box<[Ticket]>,
    stored: Box<[(Ticket, Status)]>,
    completed: usize,
}

impl Server {
    pub fn new(
        QueuePlan { spec, path, fabric, volume, headroom: _headroom }: QueuePlan,
    ) -> Result<Self> {
        let QueueSpec { depth, mut bounds, regions, recorder, gate, rates, is_held, .. } = spec;
        let mut fabric = fabric()?;
        for (id, region) in regions.iter().filter_map(|it| it.apply(&mut bounds, |_| false)) {
            fabric.set_region(id, region)?;
        }
        if path == PayloadPath::InPlace {
            fabric.note_local_is_volume();
        }
        let staging_bytes = if let PayloadPath::Staged(bytes) = path { Some(bytes) } else { None };
        let (credits, slots) =
            (depth.credits(), Slots::new(depth, bounds.geometry.max_transfer, staging_bytes));
        Ok(Self {
            relay: Downstream::new(fabric, depth),
            volume: volume(),
            bounds,
            fabric_moves_payload: path != PayloadPath::Direct,
            is_in_place: path == PayloadPath::InPlace,
            slots,
            limiter: rates.map(Limiter::new),
            cleared: 0,
            gate,
            passed: 0,
            is_held,
            is_lost: false,
            recorder,
            last_segment: None,
            received: VecDeque::with_capacity(credits),
            for_fabric: Backlog::new(credits),
            for_volume: Backlog::new(credits),
            in_fabric: 0,
            in_volume: 0,
            moved: vec![Ticket::default(); credits].into(),
            stored: vec![(Ticket::default(), Status::OK); credits].into(),
            completed: 0,
        })
    }

    /// Returns whether the change is complete. If not, it has to be called again.
    pub fn change_region(&mut self, change: &RegionChange) -> Result<bool> {
        let Some((id, region)) =
            change.apply(&mut self.bounds, |id| self.slots.is_region_in_use(id))
        else {
            return Ok(false);
        };
        if !self.fabric_moves_payload {
            self.volume.set_memory(id.index(), region.and_then(FabricRegion::memory));
        }
        self.relay.end_mut().set_region(id, region).map(|()| true)
    }

    pub fn change_share(&mut self, share: Option<Share>, now: Instant) {
        let passed = self.received.iter().take(self.passed).map(|&it| self.slots.get(it));
        let under_way = self
            .slots
            .admitted()
            .chain(passed)
            .map(|it| (it.transfer.request.operation(), it.bytes));
        let former = self.gate.take();
        self.gate = share.map(|share| Gate::take_over(share, former, under_way, now));
    }

    pub fn is_volume_idle(&self) -> bool {
        self.in_volume == 0
    }

    /// How many of these calls the oldest request in the volume has seen before this one. Counting
    /// calls spares each request a reading of the clock.
    pub fn age_requests(&mut self) -> u16 {
        if self.in_volume == 0 { 0 } else { self.slots.count_sighting().saturating_sub(1) }
    }

    pub fn in_flight(&self) -> usize {
        self.slots.in_use()
    }

    pub fn is_streaming(&self) -> bool {
        self.in_fabric > 0
    }

    pub fn poll(&mut self, now: Instant) -> Result<Polled> {
        let mut moved = self.receive(now)?;
        if self.in_flight() > 0 {
            if self.segment_deadline().is_some_and(|deadline| now >= deadline)
                && let Some(first) = self.slots.end_unfinished()
            {
                self.recorder.begin(first.0, now);
                self.received.push_back(first);
            }
            // Old work first, so that its replies do not queue behind new payload.
            if self.reap_payload() {
                moved = true;
                self.use_volume();
                self.relay.offer()?;
            }
            self.schedule(now, moved);
            moved |= self.admit();
            moved |= self.start_payload()? | self.reap_payload();
            moved |= self.use_volume();
            moved |= self.start_payload()? | self.reap_payload();
            self.settle(now);
        }
        self.recorder.publish();
        moved |= self.relay.send()?;
        if self.is_lost {
            return Err(Error::local("has lost its hold on the volume"));
        }
        Ok(Polled::new(moved, std::mem::take(&mut self.completed)))
    }

    /// The relay has checked these too, but it is not trusted.
    fn receive(&mut self, now: Instant) -> Result<bool> {
        let mut is_alive = false;
        loop {
            let held = self.slots.in_use();
            is_alive |= self.relay.receive(held, |request| {
                let mut begin = |first: Ticket| {
                    self.recorder.begin(first.0, now);
                    self.received.push_back(first);
                };
                match self.bounds.check(request) {
                    Ok(request) => {
                        self.slots.occupy(request, begin);
                        self.last_segment = Some(now);
                        Ok(None)
                    }
                    Err(refusal) => {
                        if let Some(first) = self.slots.end_unfinished() {
                            begin(first);
                        }
                        self.recorder.refuse(request.opcode, refusal.status());
                        Ok(Some(refusal.status()))
                    }
                }
            })?;
            // A fabric hands over a batch at a time, and the scheduler has to know of all that waits.
            if self.gate.is_none() || self.slots.in_use() < held + FULL_BATCH {
                return Ok(is_alive);
            }
        }
    }

    #[inline]
    fn segment_deadline(&self) -> Option<Instant> {
        self.last_segment.filter(|_| self.slots.has_unfinished()).map(|it| it + SEGMENT_TIMEOUT)
    }

    fn schedule(&mut self, now: Instant, has_moved: bool) {
        self.settle(now);
        let request = |index: usize| {
            let Slot { transfer, bytes, .. } = self.slots.get(self.received[index]);
            (transfer.request.operation(), *bytes)
        };
        let waiting = self.cleared..self.received.len();
        self.cleared += match &mut self.limiter {
            Some(limiter) => limiter.pass(now, waiting.map(request)),
            None => waiting.len(),
        };
        let Some(gate) = &mut self.gate else { return self.passed = self.cleared };
        let flow = match (self.passed + self.for_fabric.len(), has_moved) {
            (0, _) => Flow::Clear,
            (_, true) => Flow::Busy,
            (_, false) => Flow::Blocked,
        };
        let outcome =
            gate.pass(now, self.cleared - self.passed, |index| request(self.passed + index), flow);
        self.recorder.note_scheduling(outcome.throttled, outcome.waited, outcome.cost);
        self.passed += outcome.passed;
    }

    fn settle(&mut self, now: Instant) {
        if let Some(gate) = &mut self.gate {
            gate.settle(now, self.in_volume == 0 && !self.is_held);
        }
    }

    /// In order of arrival, so that small requests cannot starve a large one of buffers.
    fn admit(&mut self) -> bool {
        let waiting = self.received.len();
        while self.passed > 0
            && let Some(first) = self.received.pop_front_if(|it| self.slots.admit(*it))
        {
            (self.passed, self.cleared) = (self.passed - 1, self.cleared - 1);
            let (request, segments) = (self.slots.get(first), self.slots.segments(first));
            match request.transfer.request.operation() {
                Operation::Write if self.fabric_moves_payload => {
                    segments.for_each(|it| self.for_fabric.push(it.transfer))
                }
                Operation::Read if self.is_in_place => {
                    segments.for_each(|it| self.for_fabric.push(it.transfer));
                    self.slots.enter(first, Stage::SendingPayload);
                }
                _ if self.fabric_moves_payload => self.for_volume.push(local_io(request)),
                _ => segments.for_each(|it| self.for_volume.push(direct_io(it))),
            }
        }
        self.received.len() < waiting
    }

    fn start_payload(&mut self) -> Result<bool> {
        let started = self.for_fabric.offer(|transfers| self.relay.end_mut().start(transfers))?;
        let count = started.len();
        for Transfer { ticket, request, .. } in started {
            if request.operation() == Operation::Write {
                self.slots.enter(ticket, Stage::FetchingPayload);
                continue;
            }
            self.slots.enter(ticket, Stage::Replying);
            self.relay.push(Reply::new(request.tag, Status::OK));
            if let &Slot { first, next: None, .. } = self.slots.get(ticket) {
                self.recorder.end(
                    first.0,
                    Operation::Read,
                    self.slots.get(first).bytes,
                    Status::OK,
                );
                self.completed += 1;
            }
        }
        self.in_fabric += count;
        Ok(count > 0)
    }

    fn reap_payload(&mut self) -> bool {
        if self.in_fabric == 0 {
            return false;
        }
        let finished = self.relay.end_mut().reap(&mut self.moved);
        self.in_fabric -= finished;
        for &ticket in &self.moved[..finished] {
            match self.slots.note_moved(ticket) {
                None => {}
                Some(request @ Slot { stage: Stage::FetchingPayload, .. }) => {
                    self.for_volume.push(local_io(request))
                }
                Some(&Slot { first, .. }) => release(&mut self.slots, &mut self.gate, first),
            }
        }
        finished > 0
    }

    fn use_volume(&mut self) -> bool {
        let mut submit = |ios: &[VolumeIo]| if self.is_held { 0 } else { self.volume.submit(ios) };
        let Ok(started) = self.for_volume.offer(|ios| Ok::<_, Infallible>(submit(ios)));
        let count = started.len();
        for io in started.filter(|io| !io.has_more) {
            self.slots.enter(io.ticket, Stage::VolumeIo);
            self.in_volume += 1;
        }
        let finished = self.reap_volume();
        for &(first, status) in &self.stored[..finished] {
            let &Slot { transfer: Transfer { request, .. }, bytes, .. } = self.slots.get(first);
            let has_read = (request.operation(), status) == (Operation::Read, Status::OK);
            if status != Status::OK && self.volume.is_lost() {
                self.is_lost = true;
            } else if has_read && self.fabric_moves_payload {
                self.slots.enter(first, Stage::SendingPayload);
                self.slots.segments(first).for_each(|it| self.for_fabric.push(it.transfer));
            } else {
                for segment in self.slots.segments(first) {
                    self.relay.push(Reply::new(segment.transfer.request.tag, status));
                }
                release(&mut self.slots, &mut self.gate, first);
                if status != Status::OK && status != Status::UNSUPPORTED {
                    self.recorder.note_volume_error();
                }
                self.recorder.end(first.0, request.operation(), bytes, status);
                self.completed += 1;
            }
        }
        count + finished > 0
    }

    pub fn reap_volume(&mut self) -> usize {
        let finished = if self.in_volume == 0 { 0 } else { self.volume.reap(&mut self.stored) };
        self.in_volume -= finished;
        finished
    }

    /// Prepares to sleep, and returns until when at the latest.
    pub fn arm(&mut self) -> Result<(Armed, Option<Instant>)> {
        let told_again = !self.for_fabric.is_empty() || !self.for_volume.is_empty();
        let volume_is_polled = self.in_volume > 0 && !self.volume.can_sleep();
        let armed = self.relay.arm(self.slots.in_use())?;
        let wake = self.gate.as_ref().map_or(Wake::Never, Gate::wake);
        let must_poll = told_again || volume_is_polled || wake == Wake::Soon;
        let deadline = if let Wake::At(deadline) = wake { Some(deadline) } else { None };
        let booked = self.limiter.as_ref().and_then(|limiter| limiter.booked);
        let deadline = deadline.into_iter().chain(self.segment_deadline()).chain(booked).min();
        Ok((armed.min(if must_poll { Armed::NoEvent } else { Armed::Yes }), deadline))
    }

    /// Starts nothing more, and waits out what was started. Once this returns true, none of the
    /// queue's requests can change the volume or a region.
    pub fn fence(&mut self) -> bool {
        let fabric_closed = self.relay.end_mut().poll_close().is_ready();
        self.reap_volume();
        fabric_closed && self.in_volume == 0
    }
}

/// The I/O for a whole request, whose buffer is in the memory that the fabric was planned with.
#[inline]
fn local_io(&Slot { first, ref transfer, bytes, .. }: &Slot) -> VolumeIo {
    VolumeIo { bytes, ..VolumeIo::new(first, &transfer.request, 0, transfer.local_offset) }
}

/// The I/O for one segment, whose buffer is in a mapped region.
#[inline]
fn direct_io(&Slot { first, next, transfer: Transfer { ref request, .. }, .. }: &Slot) -> VolumeIo {
    VolumeIo {
        has_more: next.is_some(),
        ..VolumeIo::new(first, request, request.region.0, request.region_offset.0)
    }
}

#[inline]
fn release(slots: &mut Slots, gate: &mut Option<Gate>, first: Ticket) {
    let (operation, bytes) = slots.release(first);
    if let Some(gate) = gate {
        gate.finish(operation, bytes);
    }
}
