//! Memory that this process lends out, and the only shared memory that is ever seen as a slice.
//!
//! The lender trusts its peers to touch a piece only while a request names it. The client library
//! holds on to the piece for exactly that time, so nobody has a slice of it then.

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::slice;
use std::sync::Arc;

use crate::{Memory, MemoryFile};

/// The whole of what is lent. It gives no access to the bytes; its [`Piece`]s do.
#[derive(Debug)]
pub struct Region {
    file: MemoryFile,
    /// Each piece has a clone, which is how they are counted.
    memory: Arc<Memory>,
}

/// Keeps a region mapped for a device that knows it by address. It gives no access either.
#[derive(Debug)]
pub struct RegionAddress(Memory);

impl RegionAddress {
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
        let file = MemoryFile::create("zcstore-region", bytes)?;
        let memory = Arc::new(Memory::shared(&file)?);
        memory.allocate_huge_pages();
        memory.fault_in()?;
        let piece = |i| Piece { memory: memory.clone(), offset: i * stride, bytes: piece_bytes };
        let pieces = (0..count).map(piece).collect();
        Ok((Self { file, memory }, pieces))
    }

    /// A region in somebody else's file, of which `memory` is a mapping. It has no pieces.
    pub fn borrowed(file: MemoryFile, memory: Memory) -> Self {
        Self { file, memory: memory.into() }
    }

    /// Its address, which stays valid for as long as the result is held.
    pub fn address(&self) -> RegionAddress {
        RegionAddress(Memory::clone(&self.memory))
    }

    /// Whether it is in somebody else's file.
    pub fn is_borrowed(&self) -> bool {
        self.memory.is_borrowed()
    }

    /// How many of its pieces have not been dropped.
    pub fn pieces(&self) -> usize {
        Arc::strong_count(&self.memory) - 1
    }

    /// The file to pass to a peer. Whoever maps it, in this process too, is such a trusted peer.
    pub fn file(&self) -> &MemoryFile {
        &self.file
    }
}

/// Sole ownership of a part of a [`Region`].
#[derive(Debug)]
pub struct Piece {
    memory: Arc<Memory>,
    offset: usize,
    bytes: usize,
}

impl Piece {
    /// A zeroed piece that is in no region, so that no peer can reach it.
    pub fn private(bytes: usize) -> io::Result<Self> {
        Ok(Self { memory: Arc::new(Memory::sparse(bytes)?), offset: 0, bytes })
    }

    /// Its size.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Some of its bytes. A peer may be using the others.
    ///
    /// # Panics
    ///
    /// If the range reaches outside.
    #[inline]
    pub fn part(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: `start_of` checks that the range is inside the piece, which is inside the mapping
        // and apart from all others. Only a peer has another way to those bytes, and takes it only
        // while a request names them.
        unsafe { slice::from_raw_parts(self.start_of(&range), range.len()) }
    }

    /// As [`Self::part`].
    #[inline]
    pub fn part_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: as in `part`, and a piece cannot be cloned.
        unsafe { slice::from_raw_parts_mut(self.start_of(&range), range.len()) }
    }

    #[inline]
    fn start_of(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.bytes);
        self.memory.as_ptr().wrapping_add(self.offset + range.start)
    }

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
        self.part(0..self.bytes)
    }
}

impl DerefMut for Piece {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.part_mut(0..self.bytes)
    }
}
