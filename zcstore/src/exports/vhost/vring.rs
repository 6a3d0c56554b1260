//! A split virtqueue's three areas in the guest's memory, and its rules for notifications.

use std::num::Wrapping;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU16, fence};

use virtio_bindings::virtio_ring::{VRING_AVAIL_F_NO_INTERRUPT, VRING_USED_F_NO_NOTIFY};
use zcstore_os::Memory;
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::chain::{DESCRIPTOR_BYTES, GuestAddress, GuestRange, Head};
use super::memory::{FrontendAddress, GuestMemory};

/// Both rings have their flags, their index, their entries, and then the other side's event.
const FLAGS: u64 = 0;
const INDEX: u64 = 2;
const ENTRIES: u64 = 4;
const AVAILABLE_ENTRY_BYTES: u64 = 2;
const USED_ENTRY_BYTES: u64 = 8;

/// How many entries a ring has ever been given.
pub type RingIndex = Wrapping<u16>;

/// Where a queue is.
#[derive(Clone, Copy)]
pub struct Addresses {
    pub descriptors: FrontendAddress,
    pub available: FrontendAddress,
    pub used: FrontendAddress,
}

/// A request's head, and how many bytes have been put into its buffers.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct UsedEntry {
    pub id: u32,
    pub length: u32,
}

pub struct Vring {
    /// A power of two.
    size: u16,
    has_event_index: bool,
    addresses: Addresses,
    descriptors: Area,
    available: Area,
    used: Area,
}

struct Area {
    memory: Memory,
    offset: u64,
    range: GuestRange,
}

impl Area {
    fn new(memory: &GuestMemory, address: FrontendAddress, bytes: u64) -> Option<Self> {
        let (memory, offset, address) = memory.find(address, bytes)?;
        let range = GuestRange { address, length: bytes as u32 };
        offset.is_multiple_of(2).then_some(Self { memory, offset, range })
    }

    #[inline]
    fn field(&self, offset: u64) -> &AtomicU16 {
        self.memory
            .half_word(self.offset + offset)
            .expect("an area is aligned, and large enough for its ring")
    }
}

impl Vring {
    /// `None` unless each area is aligned and lies in one region.
    pub fn new(
        memory: &GuestMemory,
        addresses: Addresses,
        size: u16,
        has_event_index: bool,
    ) -> Option<Self> {
        let ring_bytes = |entry_bytes| ENTRIES + u64::from(size) * entry_bytes + 2;
        Some(Self {
            descriptors: Area::new(
                memory,
                addresses.descriptors,
                u64::from(size) * DESCRIPTOR_BYTES as u64,
            )?,
            available: Area::new(memory, addresses.available, ring_bytes(AVAILABLE_ENTRY_BYTES))?,
            used: Area::new(memory, addresses.used, ring_bytes(USED_ENTRY_BYTES))?,
            size,
            has_event_index,
            addresses,
        })
    }

    /// Follows a change of the regions. If the queue is in none of them, it stays where it was.
    pub fn remap(&mut self, memory: &GuestMemory) {
        if let Some(vring) = Self::new(memory, self.addresses, self.size, self.has_event_index) {
            *self = vring;
        }
    }

    #[inline]
    pub fn size(&self) -> u16 {
        self.size
    }

    #[inline]
    pub fn has_faulted(&self) -> bool {
        [&self.descriptors, &self.available, &self.used].iter().any(|it| it.memory.has_faulted())
    }

    #[inline]
    pub fn descriptor(&self, index: u16) -> Option<[u8; DESCRIPTOR_BYTES]> {
        let Area { memory, offset, .. } = Some(&self.descriptors).filter(|_| index < self.size)?;
        memory.read_once(offset + u64::from(index) * DESCRIPTOR_BYTES as u64)
    }

    #[inline]
    pub fn available_index(&self) -> RingIndex {
        Wrapping(self.available.field(INDEX).load(Acquire))
    }

    #[inline]
    pub fn available_head(&self, index: RingIndex) -> Head {
        Head(self.available.field(self.entry(index, AVAILABLE_ENTRY_BYTES)).load(Relaxed))
    }

    pub fn used_index(&self) -> RingIndex {
        Wrapping(self.used.field(INDEX).load(Acquire))
    }

    pub fn guest_addresses(&self) -> [GuestAddress; 3] {
        [&self.descriptors, &self.available, &self.used].map(|area| area.range.address)
    }

    /// All of the queue that the device writes.
    pub fn used_range(&self) -> GuestRange {
        self.used.range
    }

    pub fn used_entry(&self, index: RingIndex) -> UsedEntry {
        let offset = self.used.offset + self.entry(index, USED_ENTRY_BYTES);
        let bytes = self.used.memory.read_once::<{ USED_ENTRY_BYTES as usize }>(offset);
        transmute!(bytes.expect("an area is large enough for its ring"))
    }

    /// Fills an entry that the guest sees after [`Self::publish_used`].
    #[inline]
    pub fn put_used(&self, index: RingIndex, entry: UsedEntry) {
        let offset = self.used.offset + self.entry(index, USED_ENTRY_BYTES);
        let place = self.used.memory.span(offset, USED_ENTRY_BYTES as usize);
        place.expect("an area is large enough for its ring").write(entry.as_bytes());
    }

    /// Moves the used index from `old` to `new`. Returns whether the guest wants an interrupt.
    #[inline]
    pub fn publish_used(&self, old: RingIndex, new: RingIndex) -> bool {
        self.used.field(INDEX).store(new.0, Release);
        // Either the guest sees the index, or we see that it has asked for an interrupt.
        fence(SeqCst);
        if !self.has_event_index {
            return u32::from(self.available.field(FLAGS).load(Relaxed))
                & VRING_AVAIL_F_NO_INTERRUPT
                == 0;
        }
        let event = Wrapping(self.available.field(self.event(AVAILABLE_ENTRY_BYTES)).load(Relaxed));
        event - old < new - old
    }

    /// Asks for a kick when the guest offers the entry at `next`. Look at the index once more after
    /// this, before sleeping.
    pub fn ask_for_kick(&self, next: RingIndex) {
        match self.has_event_index {
            true => self.used.field(self.event(USED_ENTRY_BYTES)).store(next.0, Relaxed),
            false => self.used.field(FLAGS).store(0, Relaxed),
        }
        fence(SeqCst);
    }

    /// With an event index, the guest stops kicking by itself once it has passed that.
    pub fn suppress_kicks(&self) {
        if !self.has_event_index {
            self.used.field(FLAGS).store(VRING_USED_F_NO_NOTIFY as u16, Relaxed);
        }
    }

    #[inline]
    fn entry(&self, index: RingIndex, entry_bytes: u64) -> u64 {
        ENTRIES + u64::from(index.0 & (self.size - 1)) * entry_bytes
    }

    #[inline]
    fn event(&self, entry_bytes: u64) -> u64 {
        ENTRIES + u64::from(self.size) * entry_bytes
    }
}
