//! Lets a volume be written while a snapshot of it is still being copied.
//!
//! A reflink of a whole file stops its writes for a time that grows with the number of its extents,
//! which can be minutes. So the copy is made in chunks, and a write to a chunk that has not been
//! copied yet copies that chunk first.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use zcstore_os::disk;

const CHUNK_BYTES: u64 = 256 << 10;
/// The most chunks that are copied in one call, which any write may have to wait for.
const CHUNKS_PER_STEP: u64 = 16;

#[derive(Default)]
pub struct CopyBeforeWrite {
    is_active: AtomicBool,
    copy: Mutex<Option<PendingCopy>>,
}

struct PendingCopy {
    file: File,
    /// The chunks that have yet to be copied, but for those that writes have had copied early.
    remaining: Range<u64>,
    copied_early: BTreeSet<u64>,
    /// Writes go on after a failure, and the snapshot is given up.
    failure: Option<io::Error>,
}

impl CopyBeforeWrite {
    /// While this is so, every change has to call [`Self::preserve`] first.
    #[inline]
    pub fn is_active(&self) -> bool {
        self.is_active.load(Ordering::Acquire)
    }

    /// Starts a copy of the first `bytes` as they are now, unless one is being made already.
    pub fn start(&self, file: File, bytes: u64) -> bool {
        let mut copy = self.copy();
        let is_free = copy.is_none();
        let remaining = 0..bytes.div_ceil(CHUNK_BYTES);
        copy.get_or_insert(PendingCopy {
            file,
            remaining,
            copied_early: BTreeSet::new(),
            failure: None,
        });
        self.is_active.store(true, Ordering::Release);
        is_free
    }

    pub fn stop(&self) {
        let mut copy = self.copy();
        self.is_active.store(false, Ordering::Release);
        *copy = None;
    }

    /// Copies whatever a change of this range would destroy.
    pub fn preserve(&self, original: &File, offset: u64, bytes: u64) {
        if self.is_active()
            && let Some(copy) = &mut *self.copy()
        {
            for chunk in offset / CHUNK_BYTES..(offset + bytes).div_ceil(CHUNK_BYTES) {
                if copy.remaining.contains(&chunk) && copy.copied_early.insert(chunk) {
                    copy.clone_chunks(original, chunk..chunk + 1);
                }
            }
        }
    }

    /// Copies a few more chunks, and returns whether any are left.
    pub fn step(&self, original: &File) -> io::Result<bool> {
        let Some(copy) = &mut *self.copy() else { return Ok(false) };
        while copy.copied_early.remove(&copy.remaining.start) {
            copy.remaining.start += 1;
        }
        let Range { start, end } = copy.remaining;
        let end = copy.copied_early.first().map_or(end, |&it| it).min(start + CHUNKS_PER_STEP);
        if start < end {
            copy.clone_chunks(original, start..end);
        }
        copy.remaining.start = end;
        copy.failure.take().map_or(Ok(!copy.remaining.is_empty()), Err)
    }

    fn copy(&self) -> MutexGuard<'_, Option<PendingCopy>> {
        self.copy.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl PendingCopy {
    fn clone_chunks(&mut self, original: &File, chunks: Range<u64>) {
        // The last chunk may be short.
        let count = if chunks.end == self.remaining.end { 0 } else { chunks.end - chunks.start };
        if self.failure.is_none() {
            self.failure = disk::clone_range(
                original,
                &self.file,
                chunks.start * CHUNK_BYTES,
                count * CHUNK_BYTES,
            )
            .err();
        }
    }
}
