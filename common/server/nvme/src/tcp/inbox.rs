//! What has been read from a host. One system call brings in a batch of commands with their data, and
//! that data stays where it has arrived until its write has a place for it.

use std::ops::Range;

use super::pdu::{MAX_DATA_BYTES, MAX_OVERHEAD};
use crate::wire::Slot;

/// Room for one command of a queue that has not been authenticated.
const NARROW_BYTES: usize = (8 << 10) + MAX_OVERHEAD;
/// Room for the longest PDU. A batch of this size is still in the cache when it is copied.
const WIDE_BYTES: usize = MAX_DATA_BYTES + (8 << 10);

pub struct Inbox {
    bytes: Vec<u8>,
    unread: Range<usize>,
    /// By slot, the data that has come in a command's capsule.
    data: Box<[Data]>,
    /// How much of that is among `bytes`.
    pinned: usize,
}

#[derive(Clone, Default)]
struct Data {
    place: Range<usize>,
    is_pinned: bool,
    /// Where it goes if it is still needed when `bytes` are reused.
    spill: Vec<u8>,
}

impl Inbox {
    pub fn new(slots: usize) -> Self {
        let data = vec![Data::default(); slots].into();
        Self { bytes: vec![0; NARROW_BYTES], unread: 0..0, data, pinned: 0 }
    }

    pub fn widen(&mut self) {
        // Pages that are never used take no memory.
        let mut bytes = vec![0; WIDE_BYTES];
        bytes[..self.bytes.len()].copy_from_slice(&self.bytes);
        self.bytes = bytes;
    }

    /// No PDU that has to be here whole may be longer.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn unread(&mut self) -> &mut [u8] {
        &mut self.bytes[self.unread.clone()]
    }

    #[inline]
    pub fn consume(&mut self, bytes: usize) {
        self.unread.start += bytes;
    }

    /// Where more can be read to. It is empty only if the inbox is full of unread bytes.
    #[inline]
    pub fn room(&mut self) -> &mut [u8] {
        if self.pinned > 0 && self.bytes.len() - self.unread.end < self.bytes.len() / 4 {
            for data in self.data.iter_mut().filter(|data| data.is_pinned) {
                data.spill.clear();
                data.spill.extend_from_slice(&self.bytes[data.place.clone()]);
                (data.place, data.is_pinned) = (0..data.place.len(), false);
            }
            self.pinned = 0;
        }
        if self.pinned == 0 && self.unread.start > 0 {
            self.bytes.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        &mut self.bytes[self.unread.end..]
    }

    #[inline]
    pub fn note_received(&mut self, bytes: usize) {
        self.unread.end += bytes;
    }

    /// Keeps a part of the unread bytes as a command's data.
    #[inline]
    pub fn keep(&mut self, slot: Slot, offset: usize, bytes: usize) {
        let (data, start) = (&mut self.data[slot.index()], self.unread.start + offset);
        (data.place, data.is_pinned) = (start..start + bytes, bytes > 0);
        self.pinned += usize::from(data.is_pinned);
    }

    #[inline]
    pub fn data_bytes(&self, slot: Slot) -> usize {
        self.data[slot.index()].place.len()
    }

    #[inline]
    pub fn data(&mut self, slot: Slot) -> &mut [u8] {
        let Data { place, is_pinned, spill } = &mut self.data[slot.index()];
        if *is_pinned { &mut self.bytes[place.clone()] } else { &mut spill[place.clone()] }
    }

    /// A command needs its data no more.
    #[inline]
    pub fn release(&mut self, slot: Slot) {
        let data = &mut self.data[slot.index()];
        self.pinned -= usize::from(std::mem::take(&mut data.is_pinned));
        data.place = 0..0;
    }
}
