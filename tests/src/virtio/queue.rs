//! The driver's side of a split virtqueue. Like Linux, it gives each request an indirect table.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use vhost::VringConfigData;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN};
use virtio_bindings::virtio_ring::{
    VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE, VRING_USED_F_NO_NOTIFY,
};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};
use zerocopy::{Immutable, IntoBytes, transmute};

use super::ram::{FRONTEND_BASE, Ram};
use crate::wait_for;

/// Offsets in a queue's memory. Each request has a slot for its header, its status and its table.
const AVAILABLE: u64 = 16 << 10;
const USED: u64 = 20 << 10;
const SLOTS: u64 = 32 << 10;
const SLOT_BYTES: u64 = 4416;
const STATUS: u64 = 16;
const TABLE: u64 = 64;

/// A guest address and a length.
pub type Buffer = (u64, u32);

/// As in a descriptor table.
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields are virtio's")]
pub struct Descriptor {
    pub address: u64,
    pub length: u32,
    pub flags: u16,
    pub next: u16,
}

/// A request that has been answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Used {
    /// What [`Queue::submit`] returned for it.
    pub head: u16,
    /// How many bytes the device has written.
    pub length: u32,
    /// What its slot's status byte holds.
    pub status: u8,
}

/// One queue, and the eventfds that go with it.
pub struct Queue {
    /// The device is told of new requests through this.
    pub kick: EventFd,
    /// The device interrupts through this.
    pub call: EventFd,
    /// The device reports a broken queue through this.
    pub error: EventFd,
    /// Whether event indexes were negotiated.
    pub has_event_index: bool,
    ram: Ram,
    start: u64,
    size: u16,
    free: Vec<u16>,
    is_in_flight: Vec<bool>,
    next_available: u16,
    published: u16,
    next_used: u16,
}

impl Descriptor {
    /// Flags for [`Self::new`].
    pub const NEXT: u16 = VRING_DESC_F_NEXT as u16;
    /// The device may write it.
    pub const WRITE: u16 = VRING_DESC_F_WRITE as u16;
    /// It is a table.
    pub const INDIRECT: u16 = VRING_DESC_F_INDIRECT as u16;

    /// One for a buffer.
    #[inline]
    pub fn new((address, length): Buffer, flags: u16, next: u16) -> Self {
        Self { address, length, flags, next }
    }
}

impl Queue {
    /// The memory that it needs, with up to 200 requests in flight.
    pub const BYTES: u64 = 1 << 20;

    /// An empty one at `start`, which wants no interrupts.
    pub fn new(ram: &Ram, start: u64, size: u16) -> Self {
        ram.write(start, &[0; SLOTS as usize]);
        let [kick, call, error] =
            [(); 3].map(|()| EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).unwrap());
        let (free, is_in_flight) = ((0..size).rev().collect(), vec![false; size.into()]);
        let queue = Self {
            kick,
            call,
            error,
            has_event_index: false,
            ram: ram.clone(),
            start,
            size,
            free,
            is_in_flight,
            next_available: 0,
            published: 0,
            next_used: 0,
        };
        queue.ram.half_word(start + AVAILABLE).store(1, Relaxed);
        queue
    }

    /// The same queue in a copy of its memory, with new eventfds.
    pub fn copy_to(&self, ram: &Ram) -> Self {
        let [kick, call, error] =
            [(); 3].map(|()| EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).unwrap());
        let (ram, free, is_in_flight) = (ram.clone(), self.free.clone(), self.is_in_flight.clone());
        Self { kick, call, error, ram, free, is_in_flight, ..*self }
    }

    pub(super) fn description(&self) -> VringConfigData {
        let start = FRONTEND_BASE + self.start;
        VringConfigData {
            queue_max_size: self.size,
            queue_size: self.size,
            flags: 0,
            desc_table_addr: start,
            used_ring_addr: start + USED,
            avail_ring_addr: start + AVAILABLE,
            log_addr: None,
        }
    }

    /// How many requests have not been reaped.
    pub fn in_flight(&self) -> usize {
        usize::from(self.size) - self.free.len()
    }

    /// Adds a request of virtio's type `kind`. The device sees it after [`Self::publish`].
    #[inline]
    pub fn submit(&mut self, kind: u32, offset: u64, data: &[Buffer]) -> u16 {
        let head = self.next_head();
        let (header, status) = (self.prepare(kind, offset), self.status_of(head));
        let direction = if matches!(kind, VIRTIO_BLK_T_IN | VIRTIO_BLK_T_GET_ID) {
            Descriptor::WRITE
        } else {
            0
        };
        let chain = [(header, Descriptor::NEXT)]
            .into_iter()
            .chain(data.iter().map(|&it| (it, direction | Descriptor::NEXT)))
            .chain([(status, Descriptor::WRITE)]);
        let table = self.table_of(head);
        assert!(TABLE + 16 * (data.len() as u64 + 2) <= SLOT_BYTES);
        for (index, (buffer, flags)) in (0..).zip(chain) {
            self.ram.write(
                table + 16 * u64::from(index),
                Descriptor::new(buffer, flags, index + 1).as_bytes(),
            );
        }
        self.set_descriptor(
            head,
            Descriptor::new((table, 16 * (data.len() as u32 + 2)), Descriptor::INDIRECT, 0),
        );
        self.offer()
    }

    /// The head of the next request.
    #[inline]
    pub fn next_head(&self) -> u16 {
        *self.free.last().expect("the queue has room")
    }

    /// Writes the next request's header, and returns where that is.
    #[inline]
    pub fn prepare(&self, kind: u32, offset: u64) -> Buffer {
        let slot = self.slot(self.next_head());
        self.ram.write(slot, [u64::from(kind), offset / 512, 0xFF].as_bytes());
        (slot, 16)
    }

    /// Where [`Self::reap`] looks for a request's status.
    #[inline]
    pub fn status_of(&self, head: u16) -> Buffer {
        (self.slot(head) + STATUS, 1)
    }

    /// The address of a request's indirect table.
    #[inline]
    pub fn table_of(&self, head: u16) -> u64 {
        self.slot(head) + TABLE
    }

    /// Fills an entry of the queue's own table.
    #[inline]
    pub fn set_descriptor(&self, index: u16, descriptor: Descriptor) {
        self.ram.write(self.start + 16 * u64::from(index), descriptor.as_bytes());
    }

    /// Adds the chain at [`Self::next_head`] to the available ring.
    #[inline]
    pub fn offer(&mut self) -> u16 {
        let head = self.free.pop().unwrap();
        self.is_in_flight[usize::from(head)] = true;
        self.offer_any(head);
        head
    }

    /// Adds any number to the available ring.
    #[inline]
    pub fn offer_any(&mut self, head: u16) {
        let entry = self.start + AVAILABLE + 4 + 2 * u64::from(self.next_available % self.size);
        self.ram.half_word(entry).store(head, Relaxed);
        self.next_available = self.next_available.wrapping_add(1);
    }

    /// Shows the device what has been added, and kicks it if it has asked for that. Returns whether
    /// it had.
    #[inline]
    pub fn publish(&mut self) -> bool {
        let (old, new) =
            (std::mem::replace(&mut self.published, self.next_available), self.next_available);
        self.ram.half_word(self.start + AVAILABLE + 2).store(new, Release);
        fence(SeqCst);
        let used = |offset| self.ram.half_word(self.start + USED + offset).load(Relaxed);
        let wants_kick = match self.has_event_index {
            true => used(4 + 8 * u64::from(self.size)).wrapping_sub(old) < new.wrapping_sub(old),
            false => u32::from(used(0)) & VRING_USED_F_NO_NOTIFY == 0,
        };
        if wants_kick {
            self.kick.write(1).unwrap();
        }
        wants_kick
    }

    /// Asks for an interrupt at the next answer, or for none.
    pub fn want_interrupt(&self, wants: bool) {
        let (offset, value) = match self.has_event_index {
            true => (4 + 2 * u64::from(self.size), self.next_used.wrapping_sub((!wants).into())),
            false => (0, (!wants).into()),
        };
        self.ram.half_word(self.start + AVAILABLE + offset).store(value, Relaxed);
        fence(SeqCst);
    }

    /// How many requests the device has ever answered.
    #[inline]
    pub fn used_index(&self) -> u16 {
        self.ram.half_word(self.start + USED + 2).load(Acquire)
    }

    /// Whether [`Self::reap`] has something to return.
    #[inline]
    pub fn has_answer(&self) -> bool {
        self.used_index() != self.next_used
    }

    /// The next answer. It must be to a request that is in flight.
    #[inline]
    pub fn reap(&mut self) -> Option<Used> {
        if !self.has_answer() {
            return None;
        }
        let entry: [u8; 8] =
            self.ram.load(self.start + USED + 4 + 8 * u64::from(self.next_used % self.size));
        let [head, length]: [u32; 2] = transmute!(entry);
        assert!(
            std::mem::take(&mut self.is_in_flight[head as usize]),
            "request {head} is not in flight"
        );
        let head = head as u16;
        self.next_used = self.next_used.wrapping_add(1);
        self.free.push(head);
        Some(Used { head, length, status: self.ram.load::<1>(self.status_of(head).0)[0] })
    }

    /// Publishes, and waits for the next answer.
    #[track_caller]
    pub fn wait(&mut self) -> Used {
        self.publish();
        wait_for("an answer", || self.reap())
    }

    /// Submits one request, and waits for its status.
    #[track_caller]
    pub fn run(&mut self, kind: u32, offset: u64, data: &[Buffer]) -> u32 {
        self.submit(kind, offset, data);
        self.wait().status.into()
    }

    #[inline]
    fn slot(&self, head: u16) -> u64 {
        self.start + SLOTS + u64::from(head) * SLOT_BYTES
    }
}
