//! A writer's requests. It writes and flushes, and now and then rests with everything flushed.

use zcstore_client::stepped::SteppedDisk;
use zcstore_client::{Buffer, Completion, DiskQueue, Error, Request};

use super::ledger::{self, Author, BLOCKS, CacheEvent, RequestId};
use crate::census;
use crate::faults::{self, Fault};
use crate::timeline::{Time, ms, note, now, one_in, up_to};
use crate::volume::BLOCK_BYTES;

pub const DEPTH: usize = 4;

pub struct Load {
    author: Author,
    queue: DiskQueue,
    buffers: Vec<Buffer>,
    rests_until: Time,
    needs_flush: bool,
}

impl Load {
    pub fn new(author: Author, disk: &SteppedDisk, buffers: Vec<Buffer>) -> Self {
        let queue = disk.open_queue(DEPTH).unwrap();
        let mut load = Self { author, queue, buffers, rests_until: Time::ZERO, needs_flush: true };
        load.write();
        load
    }

    pub fn is_settled(&self) -> bool {
        self.queue.in_flight() == 0 && !self.needs_flush
    }

    /// Returns an error that only the end of its Disk can explain, if there is one.
    pub fn step(&mut self, may_write: bool) -> Option<Error> {
        if !may_write || now() < self.rests_until {
            if self.queue.in_flight() == 0 && std::mem::take(&mut self.needs_flush) {
                self.flush();
            }
        } else if one_in(200) {
            self.rests_until = now() + up_to(ms(300));
        } else if self.queue.in_flight() < DEPTH && one_in(3) {
            if one_in(10) { self.flush() } else { self.write() }
        }
        let mut completions = Vec::new();
        self.queue.poll(&mut completions);
        completions.into_iter().filter_map(|completion| self.complete(completion)).last()
    }

    fn write(&mut self) {
        let id = ledger::with(|ledger| ledger.submit(self.author, true));
        let mut buffer = self.buffers.pop().unwrap();
        buffer.copy_from_slice(&ledger::encode(id));
        let offset = fastrand::usize(..BLOCKS) * BLOCK_BYTES;
        self.queue.submit(Request::write(offset as u64, buffer).user_data(id as u64)).unwrap();
        self.needs_flush = true;
    }

    fn flush(&mut self) {
        let id = ledger::with(|ledger| ledger.submit(self.author, false));
        self.queue.submit(Request::flush().user_data(id as u64)).unwrap();
    }

    fn complete(&mut self, completion: Completion) -> Option<Error> {
        let Completion { user_data: id, result, buffer, .. } = completion;
        note(format_args!("turn {}: request {id}: {result:?}", self.author.turn));
        let is_flush = buffer.is_none();
        self.buffers.extend(buffer);
        match result {
            Ok(()) => ledger::with(|ledger| ledger.acknowledge(id as RequestId)),
            Err(Error::Failed(_))
                if is_flush && faults::any(|incident| incident.fault == Fault::FailSync) =>
            {
                census::record(CacheEvent::FlushFailed)
            }
            Err(error) => return Some(error),
        }
        None
    }
}
