//! Cuts a request of any offset and length into parts that the volume accepts.

use std::ops::Range;

use zcstore_protocol::{Geometry, Operation};

use crate::request::PoolSize;

/// Each reservation of a range comes with a scratch buffer, and has one bit in a word.
pub const SCRATCH_BUFFERS: usize = u64::BITS as usize;

/// How many bytes a scratch buffer has, if the volume allows.
const SCRATCH_BYTES: u32 = 32 << 10;

/// How a part's data travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Straight to or from the request's buffer, if it has one.
    Direct,
    /// Through a scratch buffer, because the request's buffer does not line up with the blocks.
    Bounce,
    /// One block is read into a scratch buffer, changed there and written back.
    Patch,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub method: Method,
    /// Whole blocks of the volume.
    pub blocks: Range<u64>,
    /// The bytes of those that the request names.
    pub wanted: Range<u64>,
}

pub fn scratch_bytes(geometry: &Geometry) -> u32 {
    SCRATCH_BYTES.clamp(geometry.io_alignment, geometry.max_transfer)
}

pub fn scratch_pool(geometry: &Geometry) -> PoolSize {
    PoolSize { count: SCRATCH_BUFFERS, buffer_bytes: scratch_bytes(geometry) as usize }
}

#[inline]
pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// How a request's data lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// From the start of an aligned buffer, if it has any data.
    Contiguous,
    /// In segments, which may each be whole blocks at an aligned address.
    Scattered { is_aligned: bool },
}

/// The part of `request` that starts at `from`, or `None` if nothing is left to do.
#[inline]
pub fn next_part(
    operation: Operation,
    request: &Range<u64>,
    from: u64,
    layout: Layout,
    geometry: &Geometry,
) -> Option<Part> {
    let unit = u64::from(geometry.io_alignment);
    let round_down = |offset: u64| offset & !(unit - 1);
    let round_up = |offset: u64| round_down(offset.saturating_add(unit - 1));
    let from = if operation == Operation::Discard { round_up(from) } else { from };
    let (start, whole_end) = (round_down(from), round_down(request.end));
    let is_whole = start == from && from < whole_end;
    let lines_up = match layout {
        Layout::Contiguous => {
            (from - request.start) & u64::from(geometry.buffer_alignment - 1) == 0
        }
        Layout::Scattered { is_aligned } => {
            is_aligned && round_down(request.start) == request.start
        }
    };

    let (method, end, most) = match operation {
        Operation::Flush => {
            return Some(Part { method: Method::Direct, blocks: 0..0, wanted: 0..0 });
        }
        _ if from >= request.end => return None,
        Operation::Discard | Operation::WriteZeroes if is_whole => {
            (Method::Direct, whole_end, geometry.max_discard)
        }
        Operation::Discard => return None,
        _ if is_whole && lines_up => (Method::Direct, whole_end, geometry.max_transfer),
        Operation::Read => (Method::Bounce, round_up(request.end), scratch_bytes(geometry)),
        _ if is_whole => (Method::Bounce, whole_end, scratch_bytes(geometry)),
        _ => (Method::Patch, u64::MAX, geometry.io_alignment),
    };
    let end = end.min(start.saturating_add(most.into()));
    Some(Part { method, blocks: start..end, wanted: from..end.min(request.end) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(operation: Operation, request: Range<u64>, geometry: &Geometry) -> Vec<Part> {
        let after = |from| next_part(operation, &request, from, Layout::Contiguous, geometry);
        std::iter::successors(after(request.start), |part| after(part.wanted.end)).collect()
    }

    fn geometry(io_alignment: u32, buffer_alignment: u32, max_transfer: u32) -> Geometry {
        Geometry {
            capacity: 1 << 40,
            block_size: io_alignment,
            io_alignment,
            buffer_alignment,
            max_transfer,
            max_discard: 2 * max_transfer,
            read_only: false,
        }
    }

    #[test]
    fn only_the_ends_of_a_write_that_lines_up_are_copied() {
        let routes = |request| {
            let parts = parts(Operation::Write, request, &geometry(4096, 512, 8192));
            Vec::from_iter(parts.into_iter().map(|part| (part.method, part.blocks)))
        };
        assert_eq!(routes(4096..8192), [(Method::Direct, 4096..8192)]);
        assert_eq!(
            routes(512..16_385),
            [
                (Method::Patch, 0..4096),
                (Method::Direct, 4096..12_288),
                (Method::Direct, 12_288..16_384),
                (Method::Patch, 16_384..20_480)
            ]
        );
        assert_eq!(routes(1..8192), [(Method::Patch, 0..4096), (Method::Bounce, 4096..8192)]);
    }

    #[test]
    fn parts_cover_a_request_exactly_and_fit_the_geometry() {
        use Operation::{Discard, Read, Write, WriteZeroes};
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let unit = 1 << rng.u32(0..17);
            let geometry = geometry(unit, 1 << rng.u32(0..13), unit * rng.u32(1..20));
            let unit = u64::from(unit);
            let mut point = || rng.u64(..50) * unit + if rng.bool() { rng.u64(..unit) } else { 0 };
            let (start, length) = (point(), point());
            let operation = [Read, Write, Discard, WriteZeroes][rng.usize(..4)];

            let (mut next, mut end) = (start, start + length);
            if operation == Discard {
                next = next.next_multiple_of(unit);
                end = (end / unit * unit).max(next);
            }
            for Part { method, blocks, wanted } in
                parts(operation, start..start + length, &geometry)
            {
                assert!(blocks.start % unit == 0 && blocks.end % unit == 0);
                assert!(wanted.start == next && !wanted.is_empty());
                assert!(wanted.start - blocks.start < unit && blocks.end - wanted.end < unit);
                next = wanted.end;
                let bytes = (blocks.end - blocks.start) as u32;
                let lines_up = (wanted.start - start) % u64::from(geometry.buffer_alignment) == 0;
                assert!(match (method, operation) {
                    (Method::Direct, Read | Write) =>
                        wanted == blocks && lines_up && bytes <= geometry.max_transfer,
                    (Method::Direct, _) => wanted == blocks && bytes <= geometry.max_discard,
                    (Method::Bounce, Read) => bytes <= scratch_bytes(&geometry),
                    (Method::Bounce, Write) =>
                        wanted == blocks && bytes <= scratch_bytes(&geometry),
                    (Method::Patch, Write | WriteZeroes) =>
                        wanted != blocks && bytes == geometry.io_alignment,
                    _ => false,
                });
            }
            assert_eq!(next, end);
        }
    }
}
