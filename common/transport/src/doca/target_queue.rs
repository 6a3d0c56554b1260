//! The data path of the `doca` fabric at the target. Payload and replies share one reliable
//! connection, which keeps a reply behind its payload.

use std::task::Poll;

use zcstore_doca::{Direction, MessageQueue, Rdma};
use zcstore_os::Event;
use zcstore_protocol::control::Blob;
use zcstore_protocol::{Operation, RegionId, Reply, Request};

use super::messenger::Messenger;
use crate::{Armed, Endpoint, FabricRegion, Responder, Result, TargetQueue, Ticket, Transfer};

/// The most transfers under way on a queue. Each needs a buffer on every region.
pub const TRANSFERS: usize = 128;

pub struct DocaQueue {
    messenger: Messenger<Rdma, Reply, Request>,
    first_slot: usize,
    free_slots: Vec<usize>,
    /// Each slot's ticket and size.
    started: Box<[(Ticket, usize)]>,
    bytes_in_flight: usize,
}

impl DocaQueue {
    pub fn new(messenger: Messenger<Rdma, Reply, Request>, transfers: usize) -> Self {
        let first_slot = messenger.queue.slots().shape.count();
        let free_slots = (first_slot..first_slot + transfers).collect();
        let started = vec![(Ticket::default(), 0); transfers].into();
        Self { messenger, first_slot, free_slots, started, bytes_in_flight: 0 }
    }
}

impl TargetQueue for DocaQueue {
    fn start(&mut self, transfers: &[Transfer]) -> Result<usize> {
        self.messenger.pack()?;
        for (index, &Transfer { ticket, request, local_offset }) in transfers.iter().enumerate() {
            let Some(slot) =
                self.free_slots.pop_if(|_| self.bytes_in_flight < crate::RDMA_WINDOW_BYTES)
            else {
                return Ok(index);
            };
            let direction = match request.operation() {
                Operation::Read => Direction::ToRegion,
                _ => Direction::FromRegion,
            };
            let (buffer, bytes) =
                ((request.region.index(), request.region_offset.0), request.length as usize);
            self.messenger.queue.transfer(slot, direction, local_offset, buffer, bytes)?;
            self.started[slot - self.first_slot] = (ticket, bytes);
            self.bytes_in_flight += bytes;
        }
        Ok(transfers.len())
    }

    fn reap(&mut self, finished: &mut [Ticket]) -> usize {
        let count = self.messenger.other_finished.len().min(finished.len());
        for (ticket, slot) in finished.iter_mut().zip(self.messenger.other_finished.drain(..count))
        {
            let bytes;
            (*ticket, bytes) = self.started[slot - self.first_slot];
            self.bytes_in_flight -= bytes;
            self.free_slots.push(slot);
        }
        count
    }
}

impl Responder for DocaQueue {
    fn receive(&mut self, requests: &mut [Request]) -> Result<usize> {
        self.messenger.receive(requests)
    }

    fn reply(&mut self, replies: &[Reply]) -> Result<usize> {
        self.messenger.reply(replies)
    }
}

impl Endpoint for DocaQueue {
    fn set_region(&mut self, id: RegionId, region: Option<&FabricRegion>) -> Result<()> {
        let map = if let Some(FabricRegion::Doca(map)) = region { Some(map.clone()) } else { None };
        Ok(self.messenger.queue.set_region(id.index(), map)?)
    }

    fn poll_address(&mut self) -> Poll<Result<Blob>> {
        self.messenger.poll_address()
    }

    fn progress(&mut self) -> Result<bool> {
        self.messenger.progress()
    }

    fn flush(&mut self) -> Result<()> {
        self.messenger.flush()
    }

    fn arm(&mut self) -> Result<Armed> {
        self.messenger.arm()
    }

    fn event(&self) -> Option<Event<'_>> {
        None
    }

    fn poll_close(&mut self) -> Poll<()> {
        self.messenger.poll_close()
    }
}
