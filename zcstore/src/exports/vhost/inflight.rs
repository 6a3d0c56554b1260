//! Which requests are in flight, in memory that the front end keeps for our successor.
//!
//! The layout and the order of the stores are those of vhost-user's "inflight I/O tracking" for
//! split queues. A process can be killed between any two of them.

use std::fs::File;
use std::io;
use std::num::Wrapping;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU16, AtomicU64};

use vhost::vhost_user::message::VhostUserInflight;
use zcstore_os::{Memory, MemoryFile};

use super::chain::{Head, MAX_QUEUE_SIZE};
use super::vring::RingIndex;

/// A queue's header, and its fields' offsets. An entry for each descriptor follows.
const HEADER_BYTES: u64 = 16;
const VERSION: u64 = 8;
const DESCRIPTORS: u64 = 10;
const LAST_BATCH_HEAD: u64 = 12;
const USED_INDEX: u64 = 14;

const ENTRY_BYTES: u64 = 16;
const IS_IN_FLIGHT: u64 = 0;
const NEXT_IN_BATCH: u64 = 6;
const ORDER: u64 = 8;

/// Zero stands for a queue that has never run.
const OUR_VERSION: u16 = 1;

/// The records of all a device's queues.
pub struct InflightArea {
    memory: Memory,
    start: u64,
    queues: u16,
}

/// One queue's record.
pub struct Inflight {
    memory: Memory,
    start: u64,
    size: u16,
    next_order: u64,
}

/// Every record has room for the largest queue. On virtio-mmio, a guest may choose a larger one than
/// the front end has said.
const RECORD_BYTES: u64 = (HEADER_BYTES + MAX_QUEUE_SIZE as u64 * ENTRY_BYTES).next_multiple_of(64);

impl InflightArea {
    /// An empty one for the front end, and its description.
    pub fn create(
        &VhostUserInflight { num_queues, queue_size, .. }: &VhostUserInflight,
    ) -> io::Result<(VhostUserInflight, File)> {
        let bytes = u64::from(num_queues) * RECORD_BYTES;
        let file = MemoryFile::create("zcstore-inflight", bytes as usize)?;
        Ok((
            VhostUserInflight::new(bytes, 0, num_queues, queue_size),
            file.as_fd().try_clone_to_owned()?.into(),
        ))
    }

    pub fn open(
        &VhostUserInflight { mmap_size, mmap_offset, num_queues: queues, .. }: &VhostUserInflight,
        file: File,
    ) -> io::Result<Self> {
        let bytes = u64::from(queues) * RECORD_BYTES;
        if mmap_size < bytes || !mmap_offset.is_multiple_of(8) {
            return Err(io::Error::other("it is too small or misaligned"));
        }
        let file = MemoryFile::borrow(file.into(), mmap_offset, bytes)?;
        Ok(Self { memory: Memory::shared(&file)?, start: file.bytes() as u64 - bytes, queues })
    }

    /// `None` if it lacks that queue, or holds a later release's record of it.
    pub fn queue(&self, index: u16, size: u16) -> Option<Inflight> {
        let start = self.start + u64::from(index) * RECORD_BYTES;
        let record = Inflight { memory: self.memory.clone(), start, size, next_order: 0 };
        (index < self.queues && record.field(VERSION).load(Acquire) <= OUR_VERSION)
            .then_some(record)
    }
}

impl Inflight {
    /// The requests that were left in flight, oldest first. `None` if the queue has never run.
    pub fn recover(&mut self, used: RingIndex) -> Option<Vec<Head>> {
        if self.field(VERSION).load(Acquire) == 0 {
            self.field(DESCRIPTORS).store(self.size, Release);
            self.field(USED_INDEX).store(used.0, Release);
            self.field(VERSION).store(OUR_VERSION, Release);
            return None;
        }
        self.note_published(used);
        let is_in_flight = |&head: &Head| self.entry_field(head, IS_IN_FLIGHT).load(Acquire) != 0;
        let mut left: Vec<_> = (0..self.size)
            .map(Head)
            .filter(is_in_flight)
            .map(|it| (self.order(it).load(Acquire), it.0))
            .collect();
        left.sort_unstable();
        self.next_order = left.last().map_or(0, |it| it.0.wrapping_add(1));
        Some(left.into_iter().map(|it| Head(it.1)).collect())
    }

    /// Call before anything of the request is sent.
    #[inline]
    pub fn note_taken(&mut self, head: Head) {
        self.order(head).store(self.next_order, Release);
        self.entry_field(head, IS_IN_FLIGHT).store(1, Release);
        self.next_order = self.next_order.wrapping_add(1);
    }

    /// Adds a request to the batch that is about to be published.
    #[inline]
    pub fn note_used(&self, head: Head) {
        self.entry_field(head, NEXT_IN_BATCH)
            .store(self.field(LAST_BATCH_HEAD).load(Acquire), Release);
        self.field(LAST_BATCH_HEAD).store(head.0, Release);
    }

    /// The guest can see the used ring up to `used`, so the last batch is no longer in flight.
    #[inline]
    pub fn note_published(&self, used: RingIndex) {
        let count = used - Wrapping(self.field(USED_INDEX).load(Acquire));
        let mut next = self.field(LAST_BATCH_HEAD);
        for _ in 0..count.0.min(self.size) {
            let head = Head(next.load(Acquire) & (self.size - 1));
            self.entry_field(head, IS_IN_FLIGHT).store(0, Release);
            next = self.entry_field(head, NEXT_IN_BATCH);
        }
        self.field(USED_INDEX).store(used.0, Release);
    }

    #[inline]
    fn field(&self, offset: u64) -> &AtomicU16 {
        self.memory
            .half_word(self.start + offset)
            .expect("a record is aligned, and has room for its queue")
    }

    #[inline]
    fn entry_field(&self, head: Head, offset: u64) -> &AtomicU16 {
        self.field(entry(head) + offset)
    }

    #[inline]
    fn order(&self, head: Head) -> &AtomicU64 {
        self.memory.word((self.start + entry(head) + ORDER) as usize / size_of::<u64>())
    }
}

#[inline]
fn entry(head: Head) -> u64 {
    HEADER_BYTES + u64::from(head.0) * ENTRY_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a successor finds if the used ring's index is `used`, after requests 5, 2 and 7 have been
    /// taken and `act` has been done.
    fn left_after(used: u16, act: impl FnOnce(&Inflight)) -> Vec<u16> {
        let (layout, file) = InflightArea::create(&VhostUserInflight::new(0, 0, 2, 2)).unwrap();
        let area = InflightArea::open(&layout, file).unwrap();
        let mut record = area.queue(1, 8).unwrap();
        assert_eq!(record.recover(Wrapping(u16::MAX)), None);
        [5, 2, 7].into_iter().for_each(|it| record.note_taken(Head(it)));
        act(&record);
        assert_eq!(area.queue(0, 8).unwrap().recover(Wrapping(0)), None);
        area.queue(1, 8).unwrap().recover(Wrapping(used)).unwrap().iter().map(|it| it.0).collect()
    }

    #[test]
    fn a_request_is_left_in_flight_exactly_if_the_guest_has_not_seen_its_answer() {
        let answer_two =
            |it: &Inflight| [7, 5].into_iter().for_each(|head| it.note_used(Head(head)));
        assert_eq!(left_after(u16::MAX, answer_two), [5, 2, 7]);
        assert_eq!(left_after(1, answer_two), [2]);
        assert_eq!(
            left_after(1, |it| {
                answer_two(it);
                it.note_published(Wrapping(1));
                it.note_used(Head(2));
            }),
            [2]
        );
    }
}
