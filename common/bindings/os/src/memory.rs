//! Memory that another thread, process or device may change at any moment.
//!
//! It is therefore a pointer and a length, never a slice: the compiler is promised nothing about
//! its contents. A copy that races with a writer yields a mix of old and new bytes, as a disk would.

use std::io;
use std::marker::PhantomData;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering, compiler_fence};

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::huge_pages::map_aligned;
use crate::sigbus::SigbusGuard;
use crate::{AccessLock, Doing, Headroom, MemoryFile};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A readable and writable mapping, unmapped when its last clone is dropped.
#[derive(Clone, Debug)]
pub struct Memory(Arc<Mapping>);

#[derive(Debug)]
struct Mapping {
    start: NonNull<u8>,
    bytes: usize,
    /// Whole pages, which for huge ones `munmap` does not work out by itself.
    mapped_bytes: usize,
    /// Present exactly if the memory is borrowed, or is a locked file.
    guard: Option<SigbusGuard>,
    lock: Option<AccessLock>,
}

// SAFETY: a mapping belongs to the process, not to a thread, and is reached only by raw pointer.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn adopt(start: Result<*mut std::ffi::c_void, Errno>, bytes: usize) -> io::Result<Self> {
        let start = start.and_then(|start| NonNull::new(start.cast()).ok_or(Errno::NOMEM));
        let start = start.doing(format_args!("map {bytes} bytes of memory"))?;
        Ok(Self { start, bytes, mapped_bytes: bytes, guard: None, lock: None })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.guard = None;
        // SAFETY: the range came from `mmap`, and every pointer into it borrows a `Memory`.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.mapped_bytes) };
    }
}

impl Memory {
    /// Zeroed memory of this process alone, on transparent huge pages where the system has them.
    pub fn private(bytes: usize) -> io::Result<Self> {
        Self::anonymous(bytes, 0, Advice::LinuxHugepage)
    }

    /// The same on small pages, so that only what is touched takes up any room.
    pub fn sparse(bytes: usize) -> io::Result<Self> {
        Self::anonymous(bytes, 0, Advice::LinuxNoHugepage)
    }

    /// At least `bytes` for buffers that are taken from the front. A light load touches only a few
    /// small pages there. The rest is on huge ones, where a device needs one segment for a long buffer.
    pub fn for_buffers(bytes: usize) -> io::Result<Self> {
        const FRONT_BYTES: usize = 64 << 10;
        let huge = crate::host::huge_page_bytes();
        if bytes < huge {
            return Self::sparse(bytes);
        }
        Self::anonymous(FRONT_BYTES + bytes, huge - FRONT_BYTES, Advice::LinuxHugepage)
    }

    /// Only takes up room under the limits on mappings, from their reserve too.
    pub(crate) fn placeholder(bytes: usize) -> io::Result<Self> {
        // SAFETY: with no address given, `mmap` replaces nothing.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), bytes, READ_WRITE, MapFlags::PRIVATE) };
        Ok(Self(Mapping::adopt(start, bytes)?.into()))
    }

    /// It starts `phase` bytes into a huge page.
    fn anonymous(bytes: usize, phase: usize, page_size: Advice) -> io::Result<Self> {
        let _headroom = Self::headroom(bytes, true)?;
        // SAFETY: without `MAP_FIXED`, `mmap` replaces nothing.
        let start = unsafe {
            map_aligned(bytes, phase as u64, |hint| {
                mm::mmap_anonymous(hint, bytes, READ_WRITE, MapFlags::PRIVATE)
            })
        };
        let memory = Self(Mapping::adopt(start, bytes)?.into());
        // SAFETY: advice on the page size leaves the contents alone, and may be ignored.
        let _ = unsafe { mm::madvise(memory.as_ptr().cast(), bytes, page_size) };
        Ok(memory)
    }

    /// All of `file`, shared with whoever else maps it.
    pub fn shared(file: &MemoryFile) -> io::Result<Self> {
        let bytes = file.bytes();
        let _headroom = Self::headroom(bytes, false)?;
        let (flags, offset) = match file.borrowed_offset() {
            // Otherwise hugetlbfs would set pages aside for all of it.
            Some(offset) => (MapFlags::SHARED | MapFlags::NORESERVE, offset),
            None => (MapFlags::SHARED, 0),
        };
        // SAFETY: without `MAP_FIXED`, `mmap` replaces nothing. The file either cannot shrink, or
        // gets its guard below.
        let start = unsafe {
            map_aligned(bytes, offset, |hint| {
                mm::mmap(hint, bytes, READ_WRITE, flags, file, offset)
            })
        };
        let mut mapping = Mapping::adopt(start, bytes)?;
        if let Some(borrowed) = &file.borrowed {
            let (start, bytes) =
                (mapping.start.as_ptr(), bytes.next_multiple_of(borrowed.page_bytes));
            (mapping.mapped_bytes, mapping.lock) = (bytes, borrowed.lock.clone());
            // SAFETY: these are the mapping's pages, and it drops the guard before it unmaps them.
            mapping.guard = Some(unsafe {
                SigbusGuard::new(start.addr()..start.addr() + bytes, borrowed.page_bytes)
            });
            // SAFETY: keeping a guest's memory out of our core dumps leaves the contents alone.
            let _ = unsafe { mm::madvise(start.cast(), bytes, Advice::LinuxDontDump) };
        }
        Ok(Self(mapping.into()))
    }

    fn headroom(bytes: usize, is_private: bool) -> io::Result<Headroom> {
        let headroom = Headroom::for_mapping(bytes as u64, is_private);
        headroom.doing(format_args!("map {bytes} bytes of memory"))
    }

    /// The first `bytes`, up to a page, of a file that this user owns and this process has locked.
    ///
    /// If the file system refuses a store, the memory [has faulted](Self::has_faulted) and becomes a
    /// private copy. The file then gets the sticky bit, which takes no room, to show that it is stale.
    pub fn of_locked_file(file: &std::fs::File, bytes: usize) -> io::Result<Self> {
        assert!(bytes <= rustix::param::page_size());
        // SAFETY: with no address given, `mmap` replaces nothing. If the file is truncated despite
        // its lock, an access raises `SIGBUS`, which ends the process and corrupts no memory.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), bytes, READ_WRITE, MapFlags::SHARED, file, 0) };
        let mut mapping = Mapping::adopt(start, bytes)?;
        let (start, file) = (mapping.start.addr().get(), file.try_clone()?.into());
        // SAFETY: this is the file's first page, and the mapping drops the guard before it unmaps that.
        mapping.guard = Some(unsafe { SigbusGuard::of_own_file(start, file) });
        Ok(Self(mapping.into()))
    }

    /// Whether it maps a [borrowed](MemoryFile::borrow) file.
    #[inline]
    pub fn is_borrowed(&self) -> bool {
        self.0.guard.is_some()
    }

    /// Whether a page has vanished from it. Ask after using borrowed memory: from then on, what was
    /// read may be zeros, and what was written may be lost.
    #[inline]
    pub fn has_faulted(&self) -> bool {
        self.0.guard.as_ref().is_some_and(SigbusGuard::has_faulted)
    }

    pub(crate) fn access_lock(&self) -> Option<&AccessLock> {
        self.0.lock.as_ref()
    }

    /// Gives every page a frame of its own now, so that no request pays for a page fault. Call it
    /// before the memory is in use.
    pub fn fault_in(&self) -> io::Result<()> {
        let Mapping { start, bytes, .. } = *self.0;
        // SAFETY: this advice leaves the contents alone.
        match unsafe { mm::madvise(start.as_ptr().cast(), bytes, Advice::LinuxPopulateWrite) } {
            // Linux before 5.14 lacks it.
            Err(Errno::INVAL) => {
                for offset in (0..bytes).step_by(rustix::param::page_size()) {
                    // SAFETY: the offset is inside the mapping.
                    unsafe { start.add(offset).write_volatile(start.add(offset).read_volatile()) };
                }
                Ok(())
            }
            done => done.doing(format_args!("allocate {bytes} bytes of memory")),
        }
    }

    /// Its size.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.0.bytes
    }

    /// Its size, with the rest of its last huge page if it has any.
    pub fn mapped_bytes(&self) -> usize {
        self.0.mapped_bytes
    }

    /// Its first byte, on a page boundary.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.start.as_ptr()
    }

    /// A part of it, if all of that part is inside.
    #[inline]
    pub fn span(&self, offset: u64, bytes: usize) -> Option<Span<'_>> {
        let offset = usize::try_from(offset).ok()?;
        (offset.checked_add(bytes)? <= self.bytes()).then(|| Span {
            start: self.as_ptr().wrapping_add(offset),
            bytes,
            memory: PhantomData,
        })
    }

    /// A copy of the bytes at `offset`, if they are inside. It is made once, so it stays as it was
    /// checked while a peer changes the original.
    #[inline]
    pub fn read_once<const N: usize>(&self, offset: u64) -> Option<[u8; N]> {
        let mut copy = [0; N];
        self.span(offset, N)?.read(&mut copy);
        compiler_fence(Ordering::SeqCst);
        Some(copy)
    }

    /// The 16-bit word that starts `offset` bytes in, if that is inside and even.
    #[inline]
    pub fn half_word(&self, offset: u64) -> Option<&AtomicU16> {
        let span = self.span(offset, size_of::<u16>()).filter(|_| offset.is_multiple_of(2))?;
        // SAFETY: the word is inside, aligned because the mapping is, and mapped while `self` lives.
        Some(unsafe { AtomicU16::from_ptr(span.as_ptr().cast()) })
    }

    /// The 64-bit word at `index`.
    ///
    /// # Panics
    ///
    /// If the word is outside.
    #[inline]
    pub fn word(&self, index: usize) -> &AtomicU64 {
        assert!(index < self.bytes() / size_of::<u64>());
        // SAFETY: the word is inside, aligned because the mapping is, and mapped while `self` lives.
        unsafe { AtomicU64::from_ptr(self.as_ptr().cast::<u64>().add(index)) }
    }
}

/// A checked range of a [`Memory`], or a slice that is borrowed to be treated as one.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: *mut u8,
    bytes: usize,
    memory: PhantomData<&'a Memory>,
}

impl<'a> From<&'a mut [u8]> for Span<'a> {
    fn from(slice: &'a mut [u8]) -> Self {
        Self { start: slice.as_mut_ptr(), bytes: slice.len(), memory: PhantomData }
    }
}

impl Span<'_> {
    /// # Safety
    ///
    /// The range must lie in a [`Memory`] that outlives the span.
    pub(crate) unsafe fn from_raw(start: *mut u8, bytes: usize) -> Self {
        Self { start, bytes, memory: PhantomData }
    }

    /// Its size.
    #[inline]
    pub fn bytes(self) -> usize {
        self.bytes
    }

    /// Its first byte.
    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    /// A part of it.
    ///
    /// # Panics
    ///
    /// If the part is not inside.
    #[inline]
    pub fn part(self, range: std::ops::Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.bytes);
        Self { start: self.start.wrapping_add(range.start), bytes: range.len(), ..self }
    }

    /// Fills it from `source` with a plain `memmove`.
    ///
    /// # Panics
    ///
    /// If the sizes differ.
    #[inline]
    pub fn copy_from(self, source: Span<'_>) {
        assert_eq!(self.bytes, source.bytes);
        // SAFETY: both spans are mapped for this many bytes, and `copy` allows overlap.
        unsafe { ptr::copy(source.start, self.start, self.bytes) };
    }

    /// Fills it from `source`.
    ///
    /// # Panics
    ///
    /// If the sizes differ.
    #[inline]
    pub fn write(self, source: &[u8]) {
        assert_eq!(self.bytes, source.len());
        // SAFETY: both are valid for this many bytes, and no live slice overlaps a span: a `Piece`'s
        // memory yields no spans, and a slice that became one is still borrowed.
        unsafe { ptr::copy_nonoverlapping(source.as_ptr(), self.start, self.bytes) };
    }

    /// Fills it with zeros.
    pub fn clear(self) {
        // SAFETY: the span is mapped for this many bytes.
        unsafe { ptr::write_bytes(self.start, 0, self.bytes) };
    }

    /// Copies it into `destination`.
    ///
    /// # Panics
    ///
    /// If the sizes differ.
    #[inline]
    pub fn read(self, destination: &mut [u8]) {
        assert_eq!(self.bytes, destination.len());
        // SAFETY: as in `write`.
        unsafe { ptr::copy_nonoverlapping(self.start, destination.as_mut_ptr(), self.bytes) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_never_reaches_outside() {
        let memory = Memory::private(100).unwrap();
        assert!(memory.span(0, 100).is_some() && memory.span(100, 0).is_some());
        for (offset, bytes) in [(0, 101), (100, 1), (u64::MAX, 2), (2, usize::MAX)] {
            assert!(memory.span(offset, bytes).is_none(), "{offset} + {bytes}");
        }
    }
}
