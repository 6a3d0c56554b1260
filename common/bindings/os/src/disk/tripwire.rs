//! Tells with one load from memory whether a file has ever been truncated, even if it has been filled
//! again since.
//!
//! A page of a private mapping becomes our own copy once we write to it. Nothing that happens to the
//! file touches that copy, except a truncation, at which Linux drops it.

use std::fs::File;
use std::io;
use std::num::NonZero;
use std::ptr::{self, NonNull};

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::host;
use crate::sigbus::SigbusGuard;

/// Lies across one page of a file.
#[derive(Debug)]
pub struct Tripwire {
    word: NonNull<u64>,
    /// What the word holds in our copy. The file cannot know it.
    secret: u64,
    guard: Option<SigbusGuard>,
}

// SAFETY: a mapping belongs to the process, and this one is only read once it can be shared.
unsafe impl Send for Tripwire {}
// SAFETY: as above.
unsafe impl Sync for Tripwire {}

impl Tripwire {
    /// One that trips when `file` loses the page with the byte at `offset`.
    pub fn new(file: &File, offset: u64) -> io::Result<Self> {
        let (bytes, secret) = (host::page_bytes(), u64::from_ne_bytes(host::random()?) | 1);
        let (offset, access) = (offset - offset % bytes as u64, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: with no address given, `mmap` replaces nothing.
        let page =
            unsafe { mm::mmap(ptr::null_mut(), bytes, access, MapFlags::PRIVATE, file, offset) }?;
        let word = NonNull::new(page.cast::<u64>()).ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: the page is ours until `drop`, which ends the guard first. The advice, against
        // reading ahead, leaves its contents alone.
        let guard = unsafe {
            let _ = mm::madvise(page, bytes, mm::Advice::Random);
            let guard = SigbusGuard::new(page.addr()..page.addr() + bytes, bytes);
            word.write_volatile(secret);
            guard
        };
        // A page in the cache would slow down the direct writes to it.
        let _ = rustix::fs::fadvise(
            file,
            offset,
            NonZero::new(bytes as u64),
            rustix::fs::Advice::DontNeed,
        );
        let has_faulted = guard.has_faulted();
        let tripwire = Self { word, secret, guard: Some(guard) };
        if has_faulted {
            Err(io::Error::other("its last page cannot be read"))
        } else {
            Ok(tripwire)
        }
    }

    /// It stays tripped. The first call after that may wait for the disk.
    #[inline]
    pub fn is_tripped(&self) -> bool {
        // SAFETY: the word is mapped, and the guard supplies a page if the file has none.
        unsafe { self.word.read_volatile() != self.secret }
    }
}

impl Drop for Tripwire {
    fn drop(&mut self) {
        self.guard = None;
        // SAFETY: the page came from `mmap`, and nothing else points into it.
        let _ = unsafe { mm::munmap(self.word.as_ptr().cast(), host::page_bytes()) };
    }
}
