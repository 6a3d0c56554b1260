//! Follows a chain of descriptors.
//!
//! The guest can change its memory at any moment, so each descriptor is copied out once, and only
//! the copy is checked and used.

use virtio_bindings::virtio_ring::{VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use zerocopy::{FromBytes, transmute};

/// The most entries of a queue, which is also the most descriptors of a chain.
pub const MAX_QUEUE_SIZE: u16 = 1024;

pub const DESCRIPTOR_BYTES: usize = size_of::<Descriptor>();

/// A physical address in the guest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes)]
#[repr(transparent)]
pub struct GuestAddress(pub u64);

/// The index of a chain's first descriptor, which names its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head(pub u16);

/// A range of guest addresses. It does not wrap round, but need not be memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GuestRange {
    pub address: GuestAddress,
    pub length: u32,
}

/// What the parser needs of a guest's memory.
pub trait ReadGuest {
    /// Fills `data` from `address`. `None` if not all of that is there.
    fn read(&self, address: GuestAddress, data: &mut [u8]) -> Option<()>;
}

/// Why a request cannot even be answered with an error. Its queue stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QueueFault {
    #[error("a chain names a descriptor outside its table")]
    BadIndex,
    #[error("a chain loops, or has more than {MAX_QUEUE_SIZE} descriptors")]
    TooLong,
    #[error("an indirect table is malformed, nested or outside the guest's memory")]
    BadIndirect,
    #[error("a chain has a readable descriptor after a writable one, or one that wraps round")]
    BadDescriptor,
    #[error("a request has no status byte in the guest's memory")]
    NoStatus,
    #[error("the driver offers more requests than the queue has entries")]
    Overrun,
    #[error("the driver offers a request that is in flight already")]
    HeadInUse,
    #[error(
        "the queue's memory has vanished: its file was truncated, or a huge page could not be allocated"
    )]
    MemoryFault,
}

#[derive(FromBytes)]
#[repr(C)]
struct Descriptor {
    address: GuestAddress,
    length: u32,
    flags: u16,
    next: u16,
}

/// The buffers of one request. None is empty.
#[derive(Debug, Default)]
pub struct Chain {
    /// What the device may read, and what it may write.
    pub readable: Vec<GuestRange>,
    pub writable: Vec<GuestRange>,
}

impl Chain {
    /// Replaces it with the chain at `head`. `table` gives the queue's descriptor at an index, if
    /// there is one.
    #[inline]
    pub fn follow(
        &mut self,
        head: Head,
        table: impl Fn(u16) -> Option<[u8; DESCRIPTOR_BYTES]>,
        memory: &impl ReadGuest,
    ) -> Result<(), QueueFault> {
        self.readable.clear();
        self.writable.clear();
        let (mut index, mut indirect) = (head.0, None);
        // One more, for the descriptor that points at an indirect table.
        for _ in 0..=MAX_QUEUE_SIZE {
            let bytes = match indirect {
                None => table(index).ok_or(QueueFault::BadIndex)?,
                Some(table) => read_indirect(table, index, memory)?,
            };
            let Descriptor { address, length, flags, next } = transmute!(bytes);
            let (range, has) =
                (GuestRange { address, length }, |flag| u32::from(flags) & flag != 0);
            address.0.checked_add(length.into()).ok_or(QueueFault::BadDescriptor)?;
            if has(VRING_DESC_F_INDIRECT) {
                let is_whole = (length as usize).is_multiple_of(DESCRIPTOR_BYTES);
                if indirect.replace(range).is_some() || has(VRING_DESC_F_NEXT) || !is_whole {
                    return Err(QueueFault::BadIndirect);
                }
                index = 0;
                continue;
            }
            match has(VRING_DESC_F_WRITE) {
                _ if length == 0 => {}
                true => self.writable.push(range),
                false if self.writable.is_empty() => self.readable.push(range),
                false => return Err(QueueFault::BadDescriptor),
            }
            if !has(VRING_DESC_F_NEXT) {
                return Ok(());
            }
            index = next;
        }
        Err(QueueFault::TooLong)
    }
}

#[inline]
fn read_indirect(
    table: GuestRange,
    index: u16,
    memory: &impl ReadGuest,
) -> Result<[u8; DESCRIPTOR_BYTES], QueueFault> {
    let (mut bytes, offset) = ([0; DESCRIPTOR_BYTES], u64::from(index) * DESCRIPTOR_BYTES as u64);
    if offset >= table.length.into() {
        return Err(QueueFault::BadIndex);
    }
    memory
        .read(GuestAddress(table.address.0 + offset), &mut bytes)
        .ok_or(QueueFault::BadIndirect)?;
    Ok(bytes)
}
