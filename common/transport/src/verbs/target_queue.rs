//! The data path of the `verbs` fabric at the target: RDMA between its pages and the region.
//!
//! A queue pair delivers in order, so a batch of reads is one chain: the WRITEs, then one SEND with
//! all their replies.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, ready};

use zcstore_os::{Event, Streamer};
use zcstore_protocol::control::Blob;
use zcstore_protocol::limits::MAX_TRANSFER;
use zcstore_protocol::{Depth, Operation, Reply, Request};
use zcstore_verbs::{Direction, Registration, Remote};

use super::landing::Landing;
use super::opening::Opening;
use crate::push::{self, COPY_BYTES};
use crate::{Armed, Backlog, Endpoint, Error, Responder, Result, TargetQueue, Ticket, Transfer};

/// Transfers in one chain. A chain has one completion, and its replies go out together.
const CHAIN: usize = 16;

/// How many work requests the longest transfer takes on a path with this limit.
pub fn longest_chain(max_message: u32) -> Result<usize> {
    match max_message {
        0 => Err(Error::peer("has an RDMA port that carries no messages")),
        _ => Ok(MAX_TRANSFER.div_ceil(max_message) as usize),
    }
}

pub struct TargetPair {
    /// Before `pair`, which its window is bound to.
    landing: Landing,
    unloaded: Backlog<Ticket>,
    /// Before `local`, so that the NIC is done with that before it is deregistered.
    pair: Opening<Reply, Request>,
    local: Arc<Registration>,
    regions: Vec<Remote>,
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
        regions: Vec<Remote>,
        max_message: u32,
    ) -> Self {
        let in_flight = VecDeque::with_capacity(depth.credits());
        Self {
            landing,
            unloaded: Backlog::new(depth.credits()),
            pair,
            local,
            regions,
            max_message,
            in_flight,
            bytes_in_flight: 0,
        }
    }

    fn has_finished(&self) -> bool {
        let (oldest, messenger) = (self.in_flight.front(), self.pair.get());
        oldest.zip(messenger).is_some_and(|(oldest, it)| oldest.last_work <= it.work.completed())
    }
}

impl TargetQueue for TargetPair {
    fn start(&mut self, transfers: &[Transfer]) -> Result<usize> {
        let messenger = self.pair.open()?;
        messenger.pack()?;
        let work = &mut messenger.work;
        let mut started = 0;
        // Dropped on return, so the copies are complete before they are reaped.
        let (mut streamer, mut copied) = (None::<Streamer>, 0);
        for transfer in transfers.iter().take(CHAIN) {
            let &Transfer { ticket, request, local_offset } = transfer;
            if request.operation() == Operation::Write && request.landing > 0 {
                if copied >= COPY_BYTES {
                    break;
                }
                push::unload(
                    transfer,
                    self.landing.memory(),
                    self.local.memory(),
                    streamer.get_or_insert_default(),
                )?;
                self.unloaded.push(ticket);
                copied += request.length as usize;
                started += 1;
                continue;
            }
            let parts = request.length.div_ceil(self.max_message) as usize;
            if self.bytes_in_flight >= crate::RDMA_WINDOW_BYTES || work.room() < parts {
                break;
            }
            let direction = match request.operation() {
                Operation::Read => Direction::ToPeer,
                _ => Direction::FromPeer,
            };
            let region = self.regions[request.region.index()];
            for done in (0..request.length).step_by(self.max_message as usize) {
                let bytes = self.max_message.min(request.length - done);
                // The relay chose the base, and its NIC checks the sum.
                let address =
                    region.address.wrapping_add(request.region_offset.0 + u64::from(done));
                let remote = Remote { address, ..region };
                work.push_rdma(
                    direction,
                    &self.local,
                    local_offset + u64::from(done),
                    bytes,
                    remote,
                );
            }
            let bytes = request.length as usize;
            self.in_flight.push_back(Started { last_work: work.pushed(), ticket, bytes });
            self.bytes_in_flight += bytes;
            started += 1;
        }
        work.signal_last();
        Ok(started)
    }

    fn reap(&mut self, finished: &mut [Ticket]) -> usize {
        let mut count = self.unloaded.pop_into(finished);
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
        Ok(self.pair.open()?.inbox.pop_into(&mut requests[..most]))
    }

    fn reply(&mut self, replies: &[Reply]) -> Result<usize> {
        Ok(self.pair.open()?.send(replies.iter().copied()))
    }
}

impl Endpoint for TargetPair {
    /// Only once we can receive, since the relay sends as soon as it has this.
    fn poll_address(&mut self) -> Poll<Result<Blob>> {
        ready!(self.pair.poll_open()?);
        Poll::Ready(Ok(self.pair.address.clone()))
    }

    fn progress(&mut self) -> Result<bool> {
        let relay = self.pair.open()?;
        let is_alive = relay.progress()?;
        self.landing.progress(relay).map(|()| is_alive)
    }

    fn flush(&mut self) -> Result<()> {
        self.pair.open()?.flush()
    }

    fn arm(&mut self) -> Result<Armed> {
        let armed = self.pair.open()?.arm()?;
        if self.has_finished() || !self.unloaded.is_empty() {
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
