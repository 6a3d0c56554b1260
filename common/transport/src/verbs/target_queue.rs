//! The data path of the `verbs` fabric at the target: RDMA between its pages and the region.
//!
//! A queue pair delivers in order, so a batch of reads is one chain: the WRITEs, then one SEND with
//! all their replies.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, ready};

use zcstore_os::Event;
use zcstore_protocol::control::Blob;
use zcstore_protocol::{Depth, IdTable, Operation, RegionId, Reply, Request};
use zcstore_verbs::{Direction, Registration, Remote};

use super::landing::Landing;
use super::opening::Opening;
use super::parts::parts;
use crate::push::LandingCopier;
use crate::{
    Armed, Backlog, Endpoint, FabricRegion, Responder, Result, TargetQueue, Ticket, Transfer,
};

/// Transfers in one chain. A chain has one completion, and its replies go out together.
const CHAIN: usize = 16;

pub struct TargetPair {
    /// Before `pair`, which its window is bound to.
    landing: Landing,
    copied: Backlog<Ticket>,
    /// Before `local`, so that the NIC is done with that before it is deregistered.
    pair: Opening<Reply, Request>,
    local: Arc<Registration>,
    regions: IdTable<Remote>,
    max_message: u32,
    in_flight: VecDeque<Started>,
    bytes_in_flight: usize,
}

struct Started {
    /// The number of its last work request.
    last_work: u64,
    ticket: Ticket,
    bytes: usize,
}

impl TargetPair {
    pub fn new(
        pair: Opening<Reply, Request>,
        landing: Landing,
        depth: Depth,
        local: Arc<Registration>,

        max_message: u32,
    ) -> Self {
        let in_flight = VecDeque::with_capacity(depth.credits());
        Self {
            landing,
            copied: Backlog::new(depth.credits()),
            pair,
            local,
            regions: IdTable::default(),
            max_message,
            in_flight,
            bytes_in_flight: 0,
        }
    }

    fn has_finished(&self) -> bool {
        let (oldest, messenger) = (self.in_flight.front(), self.pair.get());
        oldest.zip(messenger).is_some_and(|(oldest, it)| oldest.last_work <= it.work.completed())
    }

    /// A failed queue is polled no more, and must not keep other queues from landing memory.
    #[inline]
    fn revoke_on_error<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        step(self).inspect_err(|_| self.landing.revoke())
    }

    fn start_chain(&mut self, transfers: &[Transfer]) -> Result<usize> {
        let messenger = self.pair.open()?;
        messenger.pack()?;
        let work = &mut messenger.work;
        let mut started = 0;
        let mut copier = LandingCopier::new(self.landing.memory(), self.local.memory());
        for transfer in transfers.iter().take(CHAIN) {
            let &Transfer { ticket, request, local_offset } = transfer;
            if request.operation() == Operation::Write && request.landing > 0 {
                if !copier.copy(transfer)? {
                    break;
                }
                self.copied.push(ticket);
                started += 1;
                continue;
            }
            let parts = parts(request.length, self.max_message);
            if self.bytes_in_flight >= crate::RDMA_WINDOW_BYTES || work.room() < parts.len() {
                break;
            }
            let direction = match request.operation() {
                Operation::Read => Direction::ToPeer,
                _ => Direction::FromPeer,
            };
            let region = self.regions.get(request.region.index());
            let region = region.expect("a checked request has its region");
            for (done, bytes) in parts {
                // The relay chose the base, and its NIC checks the sum.
                let remote = region.at(request.region_offset.0 + done);
                work.push_rdma(direction, &self.local, local_offset + done, bytes, remote);
            }
            let bytes = request.length as usize;
            self.in_flight.push_back(Started { last_work: work.pushed(), ticket, bytes });
            self.bytes_in_flight += bytes;
            started += 1;
        }
        work.signal_last();
        Ok(started)
    }
}

impl TargetQueue for TargetPair {
    fn start(&mut self, transfers: &[Transfer]) -> Result<usize> {
        self.revoke_on_error(|it| it.start_chain(transfers))
    }

    fn reap(&mut self, finished: &mut [Ticket]) -> usize {
        let mut count = self.copied.pop_into(finished);
        while count < finished.len()
            && self.has_finished()
            && let Some(Started { ticket, bytes, .. }) = self.in_flight.pop_front()
        {
            self.bytes_in_flight -= bytes;
            finished[count] = ticket;
            count += 1;
        }
        count
    }
}

impl Responder for TargetPair {
    fn receive(&mut self, requests: &mut [Request]) -> Result<usize> {
        let most = requests.len().min(CHAIN);
        let count = self.pair.open()?.inbox.pop_into(&mut requests[..most]);
        if let Some(activity) = self.landing.activity() {
            activity.note_requests(&requests[..count]);
        }
        Ok(count)
    }

    fn reply(&mut self, replies: &[Reply]) -> Result<usize> {
        let count = self.pair.open()?.send(replies.iter().copied());
        if let Some(activity) = self.landing.activity() {
            activity.note_replies(&replies[..count]);
        }
        Ok(count)
    }
}

impl Endpoint for TargetPair {
    fn set_region(&mut self, id: RegionId, region: Option<&FabricRegion>) -> Result<()> {
        let region = if let Some(FabricRegion::Remote(it)) = region { Some(*it) } else { None };
        self.regions.set(id.index(), region);
        Ok(())
    }

    /// Only once we can receive, since the relay sends as soon as it has this.
    fn poll_address(&mut self) -> Poll<Result<Blob>> {
        ready!(self.pair.poll_open()?);
        Poll::Ready(Ok(self.pair.address.clone()))
    }

    fn progress(&mut self) -> Result<bool> {
        self.revoke_on_error(|Self { pair, landing, .. }| {
            let relay = pair.open()?;
            let is_alive = relay.progress()?;
            landing.progress(relay).map(|()| is_alive)
        })
    }

    fn flush(&mut self) -> Result<()> {
        self.revoke_on_error(|it| it.pair.open()?.flush())
    }

    fn arm(&mut self) -> Result<Armed> {
        let armed = self.revoke_on_error(|it| it.pair.open()?.arm())?;
        if self.has_finished() || !self.copied.is_empty() {
            return Ok(Armed::Busy);
        }
        Ok(armed.min(if self.landing.is_active() { Armed::NoEvent } else { Armed::Yes }))
    }

    fn event(&self) -> Option<Event<'_>> {
        Some(self.pair.get()?.work.event())
    }

    fn poll_close(&mut self) -> Poll<()> {
        ready!(self.landing.poll_close());
        self.pair.poll_close()
    }
}
