//! Memory that this process lends out, and the only shared memory that is ever seen as a slice.
//!
//! The lender trusts its peers to touch a piece only while a request names it. The client library
//! holds on to the piece for exactly that time, so nobody has a slice of it then.

use std::io;
use std::ops::{Deref, DerefMut};
use std::slice;

use crate::{Memory, SealedFile};

/// The whole of what is lent. It gives no access to the bytes; its [`Piece`]s do.
#[derive(Debug)]
pub struct Region {
    file: SealedFile,
    memory: Memory,
}

/// Keeps a region mapped for a device that knows it by address. It gives no access either.
#[derive(Debug)]
pub struct Lease(Memory);

impl Lease {
    /// The region's first byte, and its size.
    pub fn range(&self) -> (*mut u8, usize) {
        (self.0.as_ptr(), self.0.bytes())
    }
}

impl Region {
    /// A zeroed region cut into `count` pieces of `piece_bytes`, which start `stride` apart.
    ///
    /// # Panics
    ///
    /// If the pieces would overlap.
    pub fn create(
        count: usize,
        piece_bytes: usize,
        stride: usize,
    ) -> io::Result<(Self, Vec<Piece>)> {
        assert!(piece_bytes <= stride);
        let bytes = count.checked_mul(stride).ok_or(io::ErrorKind::OutOfMemory)?;
        crate::host::check_available_memory(bytes as u64)?;
        let file = SealedFile::create("zcstore-region", bytes)?;
        let memory = Memory::shared(&file)?;
        memory.fault_in()?;
        let piece = |i| Piece { memory: memory.clone(), offset: i * stride, bytes: piece_bytes };
        let pieces = (0..count).map(piece).collect();
        Ok((Self { file, memory }, pieces))
    }

    /// Its address, for as long as the lease is held.
    pub fn lease(&self) -> Lease {
        Lease(self.memory.clone())
    }

    /// The file to pass to a peer. Whoever maps it, in this process too, is such a trusted peer.
    pub fn file(&self) -> &SealedFile {
        &self.file
    }
}

/// Sole ownership of a part of a [`Region`].
#[derive(Debug)]
pub struct Piece {
    memory: Memory,
    offset: usize,
    bytes: usize,
}

impl Piece {
    /// Where it starts in its region.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.offset as u64
    }
}

impl Deref for Piece {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: `Region::create` put the piece inside the mapping, apart from all others. Only
        // a peer has another way to those bytes, and takes it only while the piece is lent.
        unsafe { slice::from_raw_parts(self.memory.as_ptr().add(self.offset), self.bytes) }
    }
}

impl DerefMut for Piece {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and a piece cannot be cloned.
        unsafe { slice::from_raw_parts_mut(self.memory.as_ptr().add(self.offset), self.bytes) }
    }
}
