//! What the application is told of a volume.

use zcstore_protocol as protocol;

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
}

impl Geometry {
    /// Whether a range has no part of a block.
    #[inline]
    pub(crate) fn is_whole_blocks(&self, offset: u64, length: u64) -> bool {
        length == 0 || (offset | length) & (self.io_alignment as u64 - 1) == 0
    }

    pub(crate) fn new(geometry: protocol::Geometry, durable: bool) -> Self {
        Self {
            capacity: geometry.capacity,
            block_size: geometry.block_size as usize,
            io_alignment: geometry.io_alignment as usize,
            buffer_alignment: geometry.buffer_alignment as usize,
            max_transfer: geometry.max_transfer as usize,
            max_discard: geometry.max_discard as usize,
            read_only: geometry.read_only,
            durable,
        }
    }
}
