//! What goes into a queue, and what comes out.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};

use zcstore_os::Piece;
use zcstore_protocol::{self as protocol, Operation, RegionId};

use crate::Error;

/// Bytes in a region that was lent to one connection or [`Disk`](crate::Disk). The target reads and
/// writes them in place.
#[derive(Debug)]
pub struct Buffer {
    pub(crate) piece: Piece,
    pub(crate) region: RegionId,
    pub(crate) lent_to: Serial,
    pub(crate) place: Place,
}

/// Which buffer this is of those that were lent together. A disk's buffer keeps its place when it
/// moves to the memory of a new connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub pool: PoolId,
    pub index: usize,
}

/// Tells this process's calls of `lend` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PoolId(u64);

impl PoolId {
    pub fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// The arguments of one call of `lend`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PoolSize {
    pub count: usize,
    pub buffer_bytes: usize,
}

/// Tells this process's connections apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Serial(pub u64);

impl Serial {
    /// That of no connection.
    pub const NONE: Self = Self(u64::MAX);

    pub fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// The number of its access lock. Only one connection of a disk has a lock at a time, so the
    /// numbers may repeat.
    pub fn lock_number(self) -> u32 {
        (self.0 % u64::from(u32::MAX)) as u32
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.piece
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.piece
    }
}

/// Something to ask of a volume, ready to submit. Offsets and lengths are in bytes.
#[derive(Debug)]
#[must_use]
pub struct Request {
    pub(crate) operation: Operation,
    pub(crate) offset: u64,
    pub(crate) length: usize,
    pub(crate) flags: u8,
    pub(crate) buffer: Option<Buffer>,
    pub(crate) user_data: u64,
}

impl Request {
    #[inline]
    fn new(operation: Operation, offset: u64, length: usize, buffer: Option<Buffer>) -> Self {
        Self { operation, offset, length, flags: 0, buffer, user_data: 0 }
    }

    /// Fills `buffer` from `offset` bytes into the volume.
    #[inline]
    pub fn read(offset: u64, buffer: Buffer) -> Self {
        Self::new(Operation::Read, offset, buffer.len(), Some(buffer))
    }

    /// Stores `buffer` at `offset` bytes into the volume.
    #[inline]
    pub fn write(offset: u64, buffer: Buffer) -> Self {
        Self::new(Operation::Write, offset, buffer.len(), Some(buffer))
    }

    /// Makes every change that has completed so far, on any connection, survive a loss of power.
    /// Once a flush has failed, all later ones do.
    pub fn flush() -> Self {
        Self::new(Operation::Flush, 0, 0, None)
    }

    /// Lets the volume forget a range, which may then read as anything until it is written.
    pub fn discard(offset: u64, length: usize) -> Self {
        Self::new(Operation::Discard, offset, length, None)
    }

    /// Makes a range read as zeros, and frees its space if the disk can.
    pub fn write_zeroes(offset: u64, length: usize) -> Self {
        Self::new(Operation::WriteZeroes, offset, length, None)
    }

    /// Has a change complete only once it would survive a loss of power.
    #[inline]
    pub fn force_unit_access(self) -> Self {
        Self { flags: self.flags | protocol::Request::FORCE_UNIT_ACCESS, ..self }
    }

    /// Has [`write_zeroes`](Self::write_zeroes) keep the range's space.
    pub fn keep_allocated(self) -> Self {
        Self { flags: self.flags | protocol::Request::KEEP_ALLOCATED, ..self }
    }

    /// Has [`write_zeroes`](Self::write_zeroes) fail with [`Cause::Unsupported`](crate::Cause::Unsupported),
    /// unless it is faster than writing the zeros.
    pub fn only_if_fast(self) -> Self {
        Self { flags: self.flags | protocol::Request::FAST_ZERO, ..self }
    }

    /// Moves only the first `length` bytes of the buffer.
    #[inline]
    pub fn length(self, length: usize) -> Self {
        Self { length, ..self }
    }

    /// Attaches a value that comes back in the [`Completion`].
    #[inline]
    pub fn user_data(self, user_data: u64) -> Self {
        Self { user_data, ..self }
    }
}

/// The end of a request.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// What was attached to the request.
    pub user_data: u64,
    /// Whether it was carried out.
    pub result: Result<(), Error>,
    /// Its buffer if it had one, unless the connection ended first. A [`Disk`](crate::Disk) returns
    /// it even then, unless this process is out of memory.
    pub buffer: Option<Buffer>,
}

/// A request that was not submitted.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Rejected {
    /// Why not.
    pub error: Error,
    /// The request's buffer, untouched.
    pub buffer: Option<Buffer>,
}
