//! Lets a volume be written while a snapshot of it is still being copied.
//!
//! Even a reflink of a whole file stops its writes for a time that grows with the number of its
//! extents, which can be minutes. So the copy is made in chunks, and a write to a chunk that has not
//! been copied yet copies that chunk first.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use super::copy::copy_range;

const CHUNK_BYTES: u64 = 256 << 10;
/// The most chunks that are copied in one call, which any write may have to wait for.
const CHUNKS_PER_STEP: u64 = 16;

#[derive(Default)]
pub struct CopyBeforeWrite {
    is_active: AtomicBool,
    /// Whether a write has wanted the copy since that was last asked.
    has_had_write: AtomicBool,
    copy: Mutex<Option<PendingCopy>>,
}

struct PendingCopy {
    file: File,
    bytes: u64,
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
        let (is_free, remaining) = (copy.is_none(), 0..bytes.div_ceil(CHUNK_BYTES));
        let (copied_early, failure) = Default::default();
        copy.get_or_insert(PendingCopy { file, bytes, remaining, copied_early, failure });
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
        if !self.is_active() {
            return;
        }
        self.has_had_write.store(true, Ordering::Relaxed);
        let Some(copy) = &mut *self.copy() else { return };
        for chunk in offset / CHUNK_BYTES..(offset + bytes).div_ceil(CHUNK_BYTES) {
            if copy.remaining.contains(&chunk)
                && copy.copied_early.insert(chunk)
                && next_with_data(original, chunk) == chunk
            {
                copy.copy_chunks(original, chunk..chunk + 1);
            }
        }
    }

    pub fn has_had_write(&self) -> bool {
        self.has_had_write.swap(false, Ordering::Relaxed)
    }

    /// Copies a few more chunks. Returns the offset that it has come to, unless none are left.
    pub fn step(&self, original: &File) -> io::Result<Option<u64>> {
        let Some(copy) = &mut *self.copy() else { return Ok(None) };
        // A hole that no write has copied early was a hole at the start too.
        let mut start = next_with_data(original, copy.remaining.start).min(copy.remaining.end);
        while let Some(early) = copy.copied_early.first().copied().filter(|&early| early <= start) {
            copy.copied_early.pop_first();
            start += u64::from(early == start);
        }
        let limit = copy.copied_early.first().map_or(copy.remaining.end, |&early| early);
        let is_data = |&chunk: &u64| next_with_data(original, chunk) == chunk;
        let count = (start..limit.min(start + CHUNKS_PER_STEP)).take_while(is_data).count() as u64;
        if count > 0 {
            copy.copy_chunks(original, start..start + count);
        }
        copy.remaining.start = start + count;
        let reached = (!copy.remaining.is_empty()).then_some(copy.remaining.start * CHUNK_BYTES);
        copy.failure.take().map_or(Ok(reached), Err)
    }

    fn copy(&self) -> MutexGuard<'_, Option<PendingCopy>> {
        self.copy.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The first chunk from this one on that is not all hole.
fn next_with_data(file: &File, chunk: u64) -> u64 {
    match seek(file, SeekFrom::Data(chunk * CHUNK_BYTES)) {
        Ok(offset) => offset / CHUNK_BYTES,
        Err(Errno::NXIO) => u64::MAX,
        Err(_) => chunk,
    }
}

impl PendingCopy {
    fn copy_chunks(&mut self, original: &File, chunks: Range<u64>) {
        if self.failure.is_none() {
            let range = chunks.start * CHUNK_BYTES..self.bytes.min(chunks.end * CHUNK_BYTES);
            self.failure = copy_range(original, &self.file, range).err();
        }
    }
}
