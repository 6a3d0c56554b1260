//! A request from its submission to its completion.

use std::ops::Range;

use zcstore_protocol::{self as protocol, Geometry, Operation};

use crate::disk::segments::Segments;
use crate::disk::split::{Layout, Method, Part, next_part, overlap};
use crate::{Buffer, Error};

/// Memory of which a peer may be using one part while we use another.
pub trait Bytes {
    fn part(&self, range: Range<usize>) -> &[u8];
    fn part_mut(&mut self, range: Range<usize>) -> &mut [u8];
}

impl Bytes for Buffer {
    fn part(&self, range: Range<usize>) -> &[u8] {
        self.piece.part(range)
    }

    fn part_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        self.piece.part_mut(range)
    }
}

/// A request's place among the submissions to its queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sequence(pub u64);

pub struct PendingRequest<B> {
    pub operation: Operation,
    pub range: Range<u64>,
    pub flags: u8,
    pub buffer: Option<B>,
    /// In place of a buffer.
    pub segments: Segments,
    pub user_data: u64,
    /// Once it has one, no more of it is sent.
    pub error: Option<Box<Error>>,
    /// Some of it has been sent, on this connection or an earlier one.
    pub was_sent: bool,
    /// Its buffer was in flight when a connection was lost, so a late transfer may reach it.
    pub is_exposed: bool,
    /// Some of its data has gone through a scratch buffer.
    pub was_copied: bool,
    pub(super) sequence: Sequence,
    /// Where its next part starts. `None` once it has left the line of waiting requests.
    pub(super) next: Option<u64>,
    pub(super) parts_in_flight: usize,
    /// Requests from this one on wait for it, if they overlap it.
    pub(super) precedes: Option<Sequence>,
}

impl<B> PendingRequest<B> {
    #[inline]
    pub fn new(
        operation: Operation,
        range: Range<u64>,
        flags: u8,
        buffer: Option<B>,
        user_data: u64,
    ) -> Self {
        Self {
            operation,
            next: Some(range.start),
            range,
            flags,
            buffer,
            user_data,
            error: None,
            was_sent: false,
            segments: Segments::default(),
            is_exposed: false,
            was_copied: false,
            sequence: Sequence::default(),
            parts_in_flight: 0,
            precedes: None,
        }
    }

    /// Moves one that has finished out of its place.
    pub fn take(&mut self) -> Self {
        let finished = Self { next: None, ..Self::new(self.operation, 0..0, 0, None, 0) };
        std::mem::replace(self, finished)
    }

    #[inline]
    pub(super) fn is_finished(&self) -> bool {
        self.next.is_none() && self.parts_in_flight == 0
    }

    /// How many bytes at the start of its buffer it overwrites, which need not be kept.
    #[inline]
    pub fn overwritten_bytes(&self) -> usize {
        if self.operation == Operation::Read { self.within(&self.range).end } else { 0 }
    }

    /// What it has to send next, and in how many messages, of which a part has at most `most`.
    #[inline]
    pub(super) fn next_part(&self, geometry: &Geometry, most: usize) -> Option<(Part, usize)> {
        let from = self.next.filter(|_| self.error.is_none())?;
        if self.segments.is_empty() {
            return Some((
                next_part(self.operation, &self.range, from, Layout::Contiguous, geometry)?,
                1,
            ));
        }
        let layout = Layout::Scattered { is_aligned: self.segments.are_aligned(geometry) };
        let part = next_part(self.operation, &self.range, from, layout, geometry)?;
        if part.method != Method::Direct {
            return Some((part, 1));
        }
        let pieces = self.segments.pieces(self.within(&part.wanted)).take(most);
        let (end, count) =
            pieces.fold((from, 0), |(end, count), piece| (end + piece.length as u64, count + 1));
        Some((Part { blocks: from..end, wanted: from..end, ..part }, count))
    }

    /// Whether it leaves something to flush.
    #[inline]
    pub(super) fn needs_flush(&self) -> bool {
        self.operation.modifies() && self.flags & protocol::Request::FORCE_UNIT_ACCESS == 0
    }

    pub(super) fn blocks(&self, later: &Self) -> bool {
        self.precedes.is_some_and(|first| later.sequence >= first)
            && overlap(&self.range, &later.range)
    }

    /// Where these bytes of the volume lie in its buffer.
    #[inline]
    pub(super) fn within(&self, bytes: &Range<u64>) -> Range<usize> {
        (bytes.start - self.range.start) as usize..(bytes.end - self.range.start) as usize
    }
}

impl<B: Bytes> PendingRequest<B> {
    /// Puts the new data for `part` into the scratch buffer that holds its blocks.
    pub(super) fn copy_to(&self, scratch: &mut B, part: &Part) -> Result<(), Error> {
        let (place, source) = (scratch.part_mut(within_scratch(part)), self.within(&part.wanted));
        match &self.buffer {
            Some(buffer) => place.copy_from_slice(buffer.part(source)),
            None if self.segments.is_empty() => place.fill(0),
            None => return self.segments.gather(source.start, place),
        }
        Ok(())
    }

    pub(super) fn copy_from(&mut self, scratch: &B, part: &Part) -> Result<(), Error> {
        let (place, data) = (self.within(&part.wanted), scratch.part(within_scratch(part)));
        let Some(buffer) = &mut self.buffer else {
            return self.segments.scatter(place.start, data);
        };
        buffer.part_mut(place).copy_from_slice(data);
        Ok(())
    }
}

fn within_scratch(Part { blocks, wanted, .. }: &Part) -> Range<usize> {
    (wanted.start - blocks.start) as usize..(wanted.end - blocks.start) as usize
}
