//! The target's data path for one queue.
//!
//! ```text
//! read:   Received → Admitted →                   VolumeIo → SendingPayload → Replying
//! write:  Received → Admitted → FetchingPayload → VolumeIo → (reply)
//! other:  Received → Admitted →                   VolumeIo → (reply)
//! ```
//!
//! A volume that reaches the regions itself needs nothing of the fabric, and takes reads and writes
//! by the third path.
//!
//! Any stage may wait, and requests finish out of order. When nothing has to wait, as with a
//! memory volume on `shm`, one poll takes a batch through all of them.

use std::collections::VecDeque;
use std::convert::Infallible;

use zcstore_protocol::{Bounds, Checked, Depth, Operation, Reply, Status};
use zcstore_transport::{Armed, Backlog, Downstream, Result, TargetQueue, Ticket, Transfer};
use zcstore_worker::Polled;

use crate::staging::Staging;
use crate::volume::{Pages, VolumeQueue};

/// What a request is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// A buffer for its payload.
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

/// The requests in flight, by ticket.
struct Slots {
    held: Box<[Option<(Stage, Transfer)>]>,
    free: Vec<Ticket>,
    staging: Option<Staging>,
}

pub struct Server {
    pub relay: Downstream<dyn TargetQueue>,
    pub volume: Box<dyn VolumeQueue>,
    bounds: Bounds,
    fabric_moves_payload: bool,
    slots: Slots,
    received: VecDeque<Ticket>,
    for_fabric: Backlog<Transfer>,
    for_volume: Backlog<Transfer>,
    in_fabric: usize,
    in_volume: usize,
    moved: Box<[Ticket]>,
    stored: Box<[(Ticket, Status)]>,
    completed: usize,
}

impl Server {
    pub fn new(
        fabric: Box<dyn TargetQueue>,
        volume: Box<dyn VolumeQueue>,
        pages: &Pages,
        depth: Depth,
        bounds: Bounds,
    ) -> Self {
        let credits = depth.credits();
        let staging = match pages {
            Pages::Own(_) | Pages::Lent(_) => None,
            Pages::Staging(memory) => Some(Staging::new(memory.bytes())),
        };
        let free = (0..credits as u16).rev().map(Ticket).collect();
        Self {
            relay: Downstream::new(fabric, depth),
            volume,
            bounds,
            fabric_moves_payload: !matches!(pages, Pages::Lent(_)),
            slots: Slots { held: vec![None; credits].into(), free, staging },
            received: VecDeque::with_capacity(credits),
            for_fabric: Backlog::new(credits),
            for_volume: Backlog::new(credits),
            in_fabric: 0,
            in_volume: 0,
            moved: vec![Ticket::default(); credits].into(),
            stored: vec![(Ticket::default(), Status::OK); credits].into(),
            completed: 0,
        }
    }

    pub fn has_requests(&self) -> bool {
        self.slots.in_use() > 0
    }

    pub fn poll(&mut self) -> Result<Polled> {
        let mut moved = self.receive()?;
        if self.has_requests() {
            // Old work first, so that its replies do not queue behind new payload.
            if self.reap_payload() {
                moved = true;
                self.use_volume();
                self.relay.offer()?;
            }
            moved |= self.admit();
            moved |= self.start_payload()? | self.reap_payload();
            moved |= self.use_volume();
            moved |= self.start_payload()? | self.reap_payload();
        }
        moved |= self.relay.send()?;
        Ok(Polled::new(moved, std::mem::take(&mut self.completed)))
    }

    /// The relay has checked these too, but it is not trusted.
    fn receive(&mut self) -> Result<bool> {
        self.relay.receive(self.slots.in_use(), |request| match self.bounds.check(request) {
            Ok(request) => {
                self.received.push_back(self.slots.occupy(request));
                Ok(None)
            }
            Err(refusal) => Ok(Some(refusal.status())),
        })
    }

    /// In order of arrival, so that small requests cannot starve a large one of buffers.
    fn admit(&mut self) -> bool {
        let waiting = self.received.len();
        while let Some(transfer) = self.received.front().and_then(|&it| self.slots.admit(it)) {
            self.received.pop_front();
            match transfer.request.operation() {
                Operation::Write if self.fabric_moves_payload => self.for_fabric.push(transfer),
                _ => self.for_volume.push(transfer),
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
            } else {
                self.slots.enter(ticket, Stage::Replying);
                self.relay.push(Reply::new(request.tag, Status::OK));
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
            match self.slots.get(ticket) {
                (Stage::FetchingPayload, transfer) => self.for_volume.push(*transfer),
                _ => self.slots.release(ticket),
            }
        }
        finished > 0
    }

    fn use_volume(&mut self) -> bool {
        let Ok(started) =
            self.for_volume.offer(|jobs| Ok::<_, Infallible>(self.volume.submit(jobs)));
        let count = started.len();
        started.for_each(|job| self.slots.enter(job.ticket, Stage::VolumeIo));
        self.in_volume += count;

        let finished = self.reap_volume();
        for &(ticket, status) in &self.stored[..finished] {
            let (_, transfer) = *self.slots.get(ticket);
            let has_read = (transfer.request.operation(), status) == (Operation::Read, Status::OK);
            if has_read && self.fabric_moves_payload {
                self.slots.enter(ticket, Stage::SendingPayload);
                self.for_fabric.push(transfer);
            } else {
                self.slots.release(ticket);
                self.relay.push(Reply::new(transfer.request.tag, status));
                self.completed += 1;
            }
        }
        count + finished > 0
    }

    fn reap_volume(&mut self) -> usize {
        let finished = if self.in_volume == 0 { 0 } else { self.volume.reap(&mut self.stored) };
        self.in_volume -= finished;
        finished
    }

    /// Prepares to sleep.
    pub fn arm(&mut self) -> Result<Armed> {
        let told_again = !self.for_fabric.is_empty() || !self.for_volume.is_empty();
        let volume = if self.in_volume > 0 { self.volume.arm() } else { Armed::Yes };
        let armed = self.relay.arm(self.slots.in_use())?.min(volume);
        Ok(armed.min(if told_again { Armed::NoEvent } else { Armed::Yes }))
    }

    /// Starts nothing more, and waits out what was started. Once this returns true, none of the
    /// queue's requests can change the volume or a region.
    pub fn fence(&mut self) -> bool {
        let fabric_closed = self.relay.end_mut().poll_close().is_ready();
        self.reap_volume();
        fabric_closed && self.in_volume == 0
    }
}

impl Slots {
    fn in_use(&self) -> usize {
        self.held.len() - self.free.len()
    }

    fn occupy(&mut self, request: Checked) -> Ticket {
        let ticket = self.free.pop().expect("no more requests are taken than there are slots");
        let transfer = Transfer { ticket, request, local_offset: request.volume_offset.0 };
        self.held[usize::from(ticket.0)] = Some((Stage::Received, transfer));
        ticket
    }

    /// Finds the request its pages, unless they are all taken.
    fn admit(&mut self, ticket: Ticket) -> Option<Transfer> {
        let (stage, transfer) = self.held[usize::from(ticket.0)].as_mut()?;
        if let Some(staging) = &mut self.staging
            && transfer.request.operation().has_payload()
        {
            transfer.local_offset = staging.take(transfer.request.length)?;
        }
        *stage = Stage::Admitted;
        Some(*transfer)
    }

    fn get(&mut self, ticket: Ticket) -> &mut (Stage, Transfer) {
        self.held[usize::from(ticket.0)].as_mut().expect("a back end returns each ticket once")
    }

    fn enter(&mut self, ticket: Ticket, stage: Stage) {
        self.get(ticket).0 = stage;
    }

    fn release(&mut self, ticket: Ticket) {
        let (_, Transfer { request, local_offset, .. }) = *self.get(ticket);
        if let Some(staging) = &mut self.staging
            && request.operation().has_payload()
        {
            staging.give_back(local_offset, request.length);
        }
        self.held[usize::from(ticket.0)] = None;
        self.free.push(ticket);
    }
}
