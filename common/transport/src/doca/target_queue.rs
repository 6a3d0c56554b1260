//! The data path of the `doca` fabric at the target.
//!
//! A read's payload lands in the host's memory and its reply in the DPU's, and nothing orders the two. So
//! a reply is held back until the payload before it has been acknowledged.

use std::collections::VecDeque;
use std::task::Poll;

use zcstore_doca::{Direction, MessageQueue, Rdma};
use zcstore_os::Event;
use zcstore_protocol::control::Blob;
use zcstore_protocol::{Depth, Operation, RegionId, Reply, Request};

use super::messenger::Messenger;
use crate::{
    Armed, Backlog, Endpoint, FabricRegion, Responder, Result, TargetQueue, Ticket, Transfer,
};

pub struct DocaQueue {
    messenger: Messenger<Rdma, Reply, Request>,
    /// The tasks under way, oldest first. They are numbered as they start, and take the slots in turn.
    tasks: VecDeque<Task>,
    retired: usize,
    first_slot: usize,
    slots: usize,
    task_bytes: usize,
    /// How much of the next transfer has been started, if it takes several tasks.
    started_bytes: usize,
    bytes_in_flight: usize,
    /// How many tasks must have been retired for every read so far to have landed.
    reads_end: usize,
    /// Replies, each with the `reads_end` of when it came.
    held: VecDeque<(Reply, usize)>,
    credits: usize,
    finished: Backlog<Ticket>,
}

struct Task {
    bytes: usize,
    /// In the last of a transfer.
    ticket: Option<Ticket>,
    is_done: bool,
}

impl DocaQueue {
    pub fn new(
        messenger: Messenger<Rdma, Reply, Request>,
        depth: Depth,
        slots: usize,
        task_bytes: usize,
    ) -> Self {
        let credits = depth.credits();
        Self {
            first_slot: messenger.queue.slots().shape.count(),
            messenger,
            tasks: VecDeque::with_capacity(slots),
            retired: 0,
            slots,
            task_bytes,
            started_bytes: 0,
            bytes_in_flight: 0,
            reads_end: 0,
            held: VecDeque::with_capacity(credits),
            credits,
            finished: Backlog::new(credits),
        }
    }

    /// Returns whether all of it has been started.
    fn start_tasks(
        &mut self,
        &Transfer { ticket, request, local_offset }: &Transfer,
    ) -> Result<bool> {
        let is_read = request.operation() == Operation::Read;
        let direction = if is_read { Direction::ToRegion } else { Direction::FromRegion };
        while self.tasks.len() < self.slots && self.bytes_in_flight < crate::RDMA_WINDOW_BYTES {
            let (number, done) = (self.retired + self.tasks.len(), self.started_bytes as u64);
            let left = request.length as usize - self.started_bytes;
            let (bytes, is_last) = (left.min(self.task_bytes), left <= self.task_bytes);
            let (slot, buffer) = (
                self.first_slot + number % self.slots,
                (request.region.index(), request.region_offset.0 + done),
            );
            self.messenger.queue.transfer(slot, direction, local_offset + done, buffer, bytes)?;
            self.tasks.push_back(Task { bytes, ticket: is_last.then_some(ticket), is_done: false });
            self.bytes_in_flight += bytes;
            self.started_bytes = if is_last { 0 } else { self.started_bytes + bytes };
            if is_last {
                self.reads_end = if is_read { number + 1 } else { self.reads_end };
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn retire_tasks(&mut self) {
        for slot in self.messenger.other_finished.drain(..) {
            self.tasks
                [(slot - self.first_slot + self.slots - self.retired % self.slots) % self.slots]
                .is_done = true;
        }
        while let Some(Task { bytes, ticket, .. }) = self.tasks.pop_front_if(|it| it.is_done) {
            (self.retired, self.bytes_in_flight) = (self.retired + 1, self.bytes_in_flight - bytes);
            if let Some(ticket) = ticket {
                self.finished.push(ticket);
            }
        }
    }

    fn release_replies(&mut self) -> Result<()> {
        while let Some(&(reply, _)) =
            self.held.front().filter(|(_, reads_end)| *reads_end <= self.retired)
            && self.messenger.reply(&[reply])? == 1
        {
            self.held.pop_front();
        }
        Ok(())
    }
}

impl TargetQueue for DocaQueue {
    fn start(&mut self, transfers: &[Transfer]) -> Result<usize> {
        self.release_replies()?;
        self.messenger.pack()?;
        for (index, transfer) in transfers.iter().enumerate() {
            if !self.start_tasks(transfer)? {
                return Ok(index);
            }
        }
        Ok(transfers.len())
    }

    fn reap(&mut self, finished: &mut [Ticket]) -> usize {
        self.finished.pop_into(finished)
    }
}

impl Responder for DocaQueue {
    fn receive(&mut self, requests: &mut [Request]) -> Result<usize> {
        self.messenger.receive(requests)
    }

    fn reply(&mut self, replies: &[Reply]) -> Result<usize> {
        let count = replies.len().min(self.credits - self.held.len());
        self.held.extend(replies[..count].iter().map(|&reply| (reply, self.reads_end)));
        Ok(count)
    }

    fn is_sending(&self) -> bool {
        !self.held.is_empty() || self.messenger.is_sending()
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
        self.messenger.progress().inspect(|_| self.retire_tasks())
    }

    fn flush(&mut self) -> Result<()> {
        self.release_replies()?;
        self.messenger.flush()
    }

    fn arm(&mut self) -> Result<Armed> {
        if self.finished.is_empty() { self.messenger.arm() } else { Ok(Armed::Busy) }
    }

    fn event(&self) -> Option<Event<'_>> {
        self.messenger.event()
    }

    fn poll_close(&mut self) -> Poll<()> {
        self.messenger.poll_close()
    }
}
