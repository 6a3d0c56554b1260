//! What the application is told of a volume.

use zcstore_protocol::{self as protocol, Refusal};

use crate::Error;

/// A range of a volume that is all data or all hole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// Where it starts in the volume.
    pub offset: u64,
    /// Its length, which is not zero.
    pub length: u64,
    /// Whether it is known to read as zeros. Data may be zeros too.
    pub is_hole: bool,
}

/// A volume's size and the shape of the requests that it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(fuzzing, derive(Default))]
#[non_exhaustive]
pub struct Geometry {
    /// Bytes in the volume.
    pub capacity: u64,
    /// The preferred request size.
    pub block_size: usize,
    /// Offsets and lengths must be multiples of this.
    pub io_alignment: usize,
    /// The alignment of the buffers that [`Connection::lend`](crate::Connection::lend) returns.
    pub buffer_alignment: usize,
    /// The longest read or write.
    pub max_transfer: usize,
    /// The longest discard or write of zeroes.
    pub max_discard: usize,
    /// Whether this connection can only read and flush.
    pub read_only: bool,
    /// Whether the data outlives the target, as it does in a file and does not in memory.
    pub durable: bool,
    /// Whether it is a scratch volume, which is in memory and holds nobody's data.
    pub scratch: bool,
}

impl Geometry {
    #[inline]
    pub(crate) fn check_range(&self, offset: u64, length: u64) -> Result<(), Error> {
        match offset.checked_add(length) {
            Some(end) if end <= self.capacity => Ok(()),
            _ => Err(Error::refused(Refusal::Outside {
                what: "volume",
                offset,
                length,
                size: self.capacity,
            })),
        }
    }

    pub(crate) fn new(geometry: protocol::Geometry, durable: bool, scratch: bool) -> Self {
        Self {
            capacity: geometry.capacity,
            block_size: geometry.block_size as usize,
            io_alignment: geometry.io_alignment as usize,
            buffer_alignment: geometry.buffer_alignment as usize,
            max_transfer: geometry.max_transfer as usize,
            max_discard: geometry.max_discard as usize,
            read_only: geometry.read_only,
            durable,
            scratch,
        }
    }
}
