//! What goes into a queue, and what comes out.

use std::ops::{Deref, DerefMut};

use zcstore_os::Piece;
use zcstore_protocol::{Operation, RegionId};

use crate::Error;
use crate::control::Serial;

/// Bytes in a region that was lent to one connection. The target reads and writes them in place.
#[derive(Debug)]
pub struct Buffer {
    pub(crate) piece: Piece,
    pub(crate) region: RegionId,
    pub(crate) lent_to: Serial,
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

/// A read or a write, ready to submit.
#[derive(Debug)]
#[must_use]
pub struct Request {
    pub(crate) operation: Operation,
    pub(crate) offset: u64,
    pub(crate) length: usize,
    pub(crate) buffer: Buffer,
    pub(crate) user_data: u64,
}

impl Request {
    /// Fills `buffer` from `offset` bytes into the volume.
    #[inline]
    pub fn read(offset: u64, buffer: Buffer) -> Self {
        Self { operation: Operation::Read, offset, length: buffer.len(), buffer, user_data: 0 }
    }

    /// Stores `buffer` at `offset` bytes into the volume.
    #[inline]
    pub fn write(offset: u64, buffer: Buffer) -> Self {
        Self { operation: Operation::Write, ..Self::read(offset, buffer) }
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
    /// Its buffer, unless the connection ended first.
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
