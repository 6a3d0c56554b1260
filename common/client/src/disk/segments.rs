//! Requests whose buffers are scattered over lent files.

use std::ops::Range;

use zcstore_os::Span;
use zcstore_protocol::{self as protocol, Geometry, Operation};

use super::lent_file::{Borrowed, Segment};
use crate::Error;

/// A read or a write of one range of the volume, whose buffer is a list of [`Segment`]s.
#[derive(Debug)]
#[must_use]
pub struct SegmentRequest<I> {
    pub(super) operation: Operation,
    pub(super) offset: u64,
    pub(super) segments: I,
    pub(super) flags: u8,
    pub(super) user_data: u64,
}

impl<I: IntoIterator<Item = Segment>> SegmentRequest<I> {
    /// Fills `segments`, in order, from `offset` bytes into the volume.
    #[inline]
    pub fn read(offset: u64, segments: I) -> Self {
        Self { operation: Operation::Read, offset, segments, flags: 0, user_data: 0 }
    }

    /// Stores `segments`, in order, at `offset` bytes into the volume.
    #[inline]
    pub fn write(offset: u64, segments: I) -> Self {
        Self { operation: Operation::Write, ..Self::read(offset, segments) }
    }

    /// Has a write complete only once it would survive a loss of power.
    #[inline]
    pub fn force_unit_access(self) -> Self {
        Self { flags: protocol::Request::FORCE_UNIT_ACCESS, ..self }
    }

    /// Attaches a value that comes back in the [`Completion`](crate::Completion).
    #[inline]
    pub fn user_data(self, user_data: u64) -> Self {
        Self { user_data, ..self }
    }
}

/// A request's segments, of which none is empty. Ranges count bytes from the start of the first.
#[derive(Default)]
pub struct Segments(pub Vec<Segment>);

/// The part of one segment that lies in a range.
pub struct Piece<'a> {
    pub file: &'a Borrowed,
    pub offset: u64,
    pub length: usize,
}

impl Segments {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether each could be a request of its own, if the first starts on a block boundary.
    #[inline]
    pub fn are_aligned(&self, geometry: &Geometry) -> bool {
        let (offsets, lengths) = self.0.iter().fold((0, 0), |(offsets, lengths), segment| {
            (offsets | segment.offset, lengths | segment.length as u64)
        });
        offsets & u64::from(geometry.buffer_alignment - 1) == 0
            && lengths & u64::from(geometry.io_alignment - 1) == 0
    }

    #[inline]
    pub fn pieces(&self, range: Range<usize>) -> impl Iterator<Item = Piece<'_>> {
        let (mut skip, mut left) = (range.start, range.len());
        self.0.iter().filter_map(move |Segment { file, offset, length }| {
            let skipped = skip.min(*length);
            let length = left.min(length - skipped);
            (skip, left) = (skip - skipped, left - length);
            (length > 0).then(|| Piece { file, offset: offset + skipped as u64, length })
        })
    }

    /// Fills `data` from `start` on.
    pub fn gather(&self, start: usize, data: &mut [u8]) -> Result<(), Error> {
        self.copy(start..start + data.len(), |span, part| span.read(&mut data[part]))
    }

    /// Stores `data` from `start` on.
    pub fn scatter(&self, start: usize, data: &[u8]) -> Result<(), Error> {
        self.copy(start..start + data.len(), |span, part| span.write(&data[part]))
    }

    fn copy(
        &self,
        range: Range<usize>,
        mut copy: impl FnMut(Span<'_>, Range<usize>),
    ) -> Result<(), Error> {
        let mut done = 0;
        for Piece { file, offset, length } in self.pieces(range) {
            copy(
                file.memory.span(offset, length).expect("a segment lies inside its file"),
                done..done + length,
            );
            file.status()?;
            done += length;
        }
        Ok(())
    }
}
