//! The data path of the `shm` fabric at the target: one copy between the volume and the region.

use std::task::Poll;

use zcstore_os::{Event, Memory, Span, Streamer};
use zcstore_protocol::{Depth, IdTable, Operation, RegionId, Reply, Request};

use super::rings::RespondingEnd;
use crate::{
    Armed, Backlog, Endpoint, Error, FabricRegion, Responder, Result, TargetQueue, Ticket, Transfer,
};

/// Requests taken at a time. Their replies go out before the next are taken, so that relay and
/// initiator refill the ring while we copy.
const BATCH: usize = 16;

/// Bytes copied before the worker turns to its other queues.
const BATCH_BYTES: usize = 256 << 10;

pub struct CopyingQueue {
    rings: RespondingEnd,
    regions: IdTable<Memory>,
    local: Option<Memory>,
    /// How much is done of the transfer that was last told "again", and will be offered first.
    partly_copied: usize,
    finished: Backlog<Ticket>,
}

impl CopyingQueue {
    pub fn new(depth: Depth, rings: RespondingEnd, local: Option<Memory>) -> Self {
        let regions = IdTable::default();
        Self { rings, regions, local, partly_copied: 0, finished: Backlog::new(depth.credits()) }
    }
}

impl TargetQueue for CopyingQueue {
    fn start(&mut self, transfers: &[Transfer]) -> Result<usize> {
        let Some(memory) = &self.local else { return Err(outside()) };
        let local = |transfer: &Transfer| -> Option<Span<'_>> {
            memory.span(transfer.local_offset, transfer.request.length as usize)
        };
        let mut reads = transfers.iter().filter(|it| it.request.operation() == Operation::Read);
        let mut prefetch_next_read = || reads.next().and_then(local).map(Span::prefetch);
        prefetch_next_read();
        // Dropped on return, so the writes are complete before they are reaped.
        let mut streamer = Streamer::default();

        let mut budget = BATCH_BYTES;
        for (index, &Transfer { ticket, request, local_offset }) in transfers.iter().enumerate() {
            let done = std::mem::take(&mut self.partly_copied);
            let left = request.length as usize - done;
            let bytes = left.min(budget);
            let region = self.regions.get(request.region.index());
            let buffer =
                region.and_then(|it| it.span(request.region_offset.0 + done as u64, bytes));
            let pages = memory.span(local_offset + done as u64, bytes);
            let (Some(buffer), Some(pages)) = (buffer, pages) else {
                return Err(outside());
            };
            match request.operation() {
                Operation::Read => {
                    prefetch_next_read();
                    buffer.copy_from(pages);
                }
                _ => streamer.copy(pages, buffer),
            }
            if region.is_some_and(Memory::has_faulted) {
                return Err(Error::MemoryFault);
            }
            if bytes < left {
                self.partly_copied = done + bytes;
                return Ok(index);
            }
            budget -= bytes;
            self.finished.push(ticket);
        }
        Ok(transfers.len())
    }

    fn reap(&mut self, finished: &mut [Ticket]) -> usize {
        self.finished.pop_into(finished)
    }
}

fn outside() -> Error {
    Error::local("a transfer lies outside its memory")
}

impl Responder for CopyingQueue {
    fn receive(&mut self, requests: &mut [Request]) -> Result<usize> {
        let most = requests.len().min(BATCH);
        self.rings.receive(&mut requests[..most])
    }

    fn reply(&mut self, replies: &[Reply]) -> Result<usize> {
        self.rings.reply(replies)
    }
}

impl Endpoint for CopyingQueue {
    fn set_region(&mut self, id: RegionId, region: Option<&FabricRegion>) -> Result<()> {
        self.regions.set(id.index(), region.and_then(FabricRegion::memory));
        Ok(())
    }

    fn progress(&mut self) -> Result<bool> {
        Ok(self.partly_copied > 0)
    }

    fn flush(&mut self) -> Result<()> {
        self.rings.flush()
    }

    fn arm(&mut self) -> Result<Armed> {
        self.rings.arm()
    }

    fn event(&self) -> Option<Event<'_>> {
        self.rings.event()
    }

    fn poll_close(&mut self) -> Poll<()> {
        self.rings.poll_close()
    }
}
