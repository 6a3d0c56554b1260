//! What is on its way to a host. One system call sends a batch of answers, each read's data straight
//! from where it is.

use std::collections::VecDeque;

use zcstore_os::{Memory, Span};
use zcstore_transport::Result;

use super::stream::Stream;
use crate::wire::{Place, Slot};

/// Reads in one batch, and the bytes after which no more are added.
const BATCH_READS: usize = 64;
const BATCH_BYTES: usize = 256 << 10;

/// From this size, references to a read's pages cost less than a copy.
const WORTH_SPLICING: u32 = 32 << 10;

pub struct Outbox {
    /// All but the payloads that are sent from their places.
    pub bytes: Vec<u8>,
    /// Each goes before the byte at this index.
    payloads: Vec<(usize, Place)>,
    payload_bytes: usize,
    /// The commands whose data is in this batch.
    reads: Vec<Slot>,
    sent: usize,
    pub is_blocked: bool,
    /// Nothing but a write changes a payload's pages, so they may be read late.
    pub may_splice: bool,
}

impl Outbox {
    pub fn new() -> Self {
        Self {
            bytes: Vec::with_capacity(4096),
            payloads: Vec::with_capacity(BATCH_READS),
            payload_bytes: 0,
            reads: Vec::with_capacity(BATCH_READS),
            sent: 0,
            is_blocked: false,
            may_splice: false,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    #[inline]
    pub fn has_room_for_read(&self) -> bool {
        !self.is_blocked
            && self.reads.len() < BATCH_READS
            && self.bytes.len() + self.payload_bytes < BATCH_BYTES
    }

    #[inline]
    pub fn add_payload(&mut self, slot: Slot, place: Place) {
        self.payloads.push((self.bytes.len(), place));
        self.payload_bytes += place.bytes as usize;
        self.reads.push(slot);
    }

    /// Adds a copy, and returns that.
    pub fn add_copy(&mut self, slot: Slot, payload: Span<'_>) -> &[u8] {
        let start = self.bytes.len();
        self.bytes.resize(start + payload.bytes(), 0);
        payload.read(&mut self.bytes[start..]);
        self.reads.push(slot);
        &self.bytes[start..]
    }

    /// Sends what the stream takes. Once the whole batch has gone, its reads are added to `gone`.
    #[inline]
    pub fn send(
        &mut self,
        stream: &mut dyn Stream,
        (scratch, given): (&Memory, Option<&Memory>),
        gone: &mut VecDeque<Slot>,
    ) -> Result<()> {
        while self.sent < self.bytes.len() + self.payload_bytes {
            let sent = self.send_some(stream, |place| place.span(scratch, given))?;
            (self.sent, self.is_blocked) = (self.sent + sent, sent == 0);
            if self.is_blocked {
                return Ok(());
            }
        }
        self.bytes.clear();
        self.payloads.clear();
        gone.extend(self.reads.drain(..));
        (self.sent, self.payload_bytes) = (0, 0);
        Ok(())
    }

    #[inline]
    fn send_some<'a>(
        &mut self,
        stream: &mut dyn Stream,
        span: impl Fn(Place) -> Span<'a>,
    ) -> Result<usize> {
        let is_long =
            |(_, place): &(usize, Place)| place.bytes >= WORTH_SPLICING && !place.is_scratch;
        // A splice into a full socket would take and drop a reference to every page.
        if self.may_splice && !self.is_blocked && self.payloads.iter().all(is_long) {
            let (mut start, mut skip) = (0, self.sent);
            for &(end, place) in &self.payloads {
                match skip.checked_sub(end - start + place.bytes as usize) {
                    Some(rest) => (start, skip) = (end, rest),
                    None => {
                        return stream.send_by_reference(
                            &mut self.bytes[start..end],
                            span(place),
                            skip,
                        );
                    }
                }
            }
        }
        let (bytes, mut start) = (Span::from(&mut self.bytes[..]), 0);
        let last = bytes.part(self.payloads.last().map_or(0, |&(end, _)| end)..bytes.bytes());
        let pairs = self.payloads.iter().flat_map(|&(end, place)| {
            [bytes.part(std::mem::replace(&mut start, end)..end), span(place)]
        });
        stream.send(&mut pairs.chain([last]), self.sent)
    }
}
