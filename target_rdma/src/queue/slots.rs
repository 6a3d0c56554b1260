//! The requests that one queue has in flight at the target, and their buffers.

use zcstore_protocol::{Checked, Depth, RegionId};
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

/// The requests in flight, by ticket.
pub struct Slots {
    held: Box<[Option<(Stage, Transfer)>]>,
    free: Vec<Ticket>,
    staging: Option<FirstFit>,
}

impl Slots {
    pub fn new(depth: Depth, staging_bytes: Option<usize>) -> Self {
        let staging = staging_bytes.map(FirstFit::new);
        let free = (0..depth.credits() as u16).rev().map(Ticket).collect();
        Self { held: vec![None; depth.credits()].into(), free, staging }
    }

    #[inline]
    pub fn in_use(&self) -> usize {
        self.held.len() - self.free.len()
    }

    /// Whether any of them has its buffer in this region.
    pub fn is_region_in_use(&self, region: RegionId) -> bool {
        let mut requests = self.held.iter().flatten().map(|(_, it)| it.request);
        requests.any(|it| it.operation().has_payload() && it.region == region)
    }

    #[inline]
    pub fn occupy(&mut self, request: Checked) -> Ticket {
        let ticket = self.free.pop().expect("no more requests are taken than there are slots");
        let transfer = Transfer { ticket, request, local_offset: request.volume_offset.0 };
        self.held[usize::from(ticket.0)] = Some((Stage::Received, transfer));
        ticket
    }

    /// Finds the request its pages, unless they are all taken.
    #[inline]
    pub fn admit(&mut self, ticket: Ticket) -> Option<Transfer> {
        let (stage, transfer) = self.held[usize::from(ticket.0)].as_mut()?;
        if let Some(staging) = &mut self.staging
            && transfer.request.operation().has_payload()
        {
            transfer.local_offset = staging.take(transfer.request.length)?;
        }
        *stage = Stage::Admitted;
        Some(*transfer)
    }

    #[inline]
    pub fn get(&self, ticket: Ticket) -> &(Stage, Transfer) {
        self.held[usize::from(ticket.0)].as_ref().expect("a back end returns each ticket once")
    }

    #[inline]
    pub fn enter(&mut self, ticket: Ticket, stage: Stage) {
        self.held[usize::from(ticket.0)].iter_mut().for_each(|(it, _)| *it = stage);
    }

    #[inline]
    pub fn release(&mut self, ticket: Ticket) -> Checked {
        let (_, Transfer { request, local_offset, .. }) = *self.get(ticket);
        if let Some(staging) = &mut self.staging
            && request.operation().has_payload()
        {
            staging.give_back(local_offset, request.length);
        }
        self.held[usize::from(ticket.0)] = None;
        self.free.push(ticket);
        request
    }
}
