//! The bitmap in which a migrating front end learns of the pages that we, or the target, have written.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::Release;

use vhost::vhost_user::message::VhostUserLog;
use zcstore_os::{Memory, MemoryFile};

use super::chain::GuestRange;

const PAGE_BYTES: u64 = 4096;
const WORD_BYTES: u64 = 8;
const PAGES_PER_WORD: u64 = 64;

/// Clones are handles on the same one.
#[derive(Clone)]
pub struct DirtyLog {
    memory: Memory,
    first_word: u64,
    words: u64,
}

impl DirtyLog {
    pub fn open(
        &VhostUserLog { mmap_size, mmap_offset }: &VhostUserLog,
        file: File,
    ) -> io::Result<Self> {
        if !(mmap_offset | mmap_size).is_multiple_of(WORD_BYTES) {
            return Err(io::Error::other("it is misaligned"));
        }
        let file = MemoryFile::borrow(file.into(), mmap_offset, mmap_size)?;
        let first_word = (file.bytes() as u64 - mmap_size) / WORD_BYTES;
        Ok(Self { memory: Memory::shared(&file)?, first_word, words: mmap_size / WORD_BYTES })
    }

    /// Call once the range has been written. Pages beyond the log are no memory of the guest's.
    pub fn mark(&self, GuestRange { address, length }: GuestRange) {
        let end = address.0.saturating_add(length.into()).div_ceil(PAGE_BYTES);
        let (mut page, end) =
            (address.0 / PAGE_BYTES, end.min(self.words.saturating_mul(PAGES_PER_WORD)));
        // Each page that is found missing costs a mapping.
        while page < end && !self.memory.has_faulted() {
            let (word, bit) = (page / PAGES_PER_WORD, page % PAGES_PER_WORD);
            let count = (end - page).min(PAGES_PER_WORD - bit);
            let bits = u64::MAX >> (PAGES_PER_WORD - count) << bit;
            self.memory.word((self.first_word + word) as usize).fetch_or(bits, Release);
            page += count;
        }
    }
}
