//! A buffer in several pieces, as vectored system calls take it.

use crate::{Memory, Span};

/// Checked ranges of any number of memories, which it keeps mapped.
#[derive(Debug, Default)]
pub struct ScatterList {
    vectors: Vec<libc::iovec>,
    memories: Vec<Memory>,
}

// SAFETY: the pointers lead only into `memories`, which any thread may use.
unsafe impl Send for ScatterList {}
// SAFETY: as above.
unsafe impl Sync for ScatterList {}

impl ScatterList {
    /// Adds a part of `memory` to the end.
    ///
    /// # Panics
    ///
    /// If the part lies outside.
    #[inline]
    pub fn push(&mut self, memory: &Memory, offset: u64, bytes: usize) {
        let span = memory.span(offset, bytes).expect("a checked request is in bounds");
        self.vectors.push(libc::iovec { iov_base: span.as_ptr().cast(), iov_len: bytes });
        if !self.memories.iter().any(|it| it.as_ptr() == memory.as_ptr()) {
            self.memories.push(memory.clone());
        }
    }

    /// Empties it, and keeps its room.
    pub fn clear(&mut self) {
        self.vectors.clear();
        self.memories.clear();
    }

    /// The pieces, in order.
    pub fn spans(&self) -> impl Iterator<Item = Span<'_>> + Clone {
        // SAFETY: each vector was a span of one of the memories, which the list holds.
        self.vectors.iter().map(|it| unsafe { Span::from_raw(it.iov_base.cast(), it.iov_len) })
    }

    pub(crate) fn vectors(&self) -> &[libc::iovec] {
        &self.vectors
    }
}
