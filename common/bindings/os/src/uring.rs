//! Reads and writes of one file through io_uring.
//!
//! The kernel uses a buffer long after the call that names it. So the ring owns a share of every
//! memory that it can be pointed at, and is not dropped while anything is in flight. It also holds
//! each memory's [access lock](crate::AccessLock) in the kernel, where that outlives a killed process
//! for as long as its transfers do.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use io_uring::{IoUring, opcode, types};

use crate::{Event, Memory, ScatterList};

/// The places among a ring's memories at which it can hold an access lock.
const LOCKS: usize = 256;
const NO_FILE: i32 = -1;

/// One read or write.
#[derive(Clone, Copy, Debug)]
pub struct DiskIo {
    /// Which way.
    pub kind: DiskIoKind,
    /// Fail with "again" where the kernel would hand the transfer to a thread. All the rings that
    /// one of our threads uses share those threads, and a stuck file can occupy every one.
    pub never_waits: bool,
    /// An index into the ring's memories.
    pub memory: usize,
    /// Where the buffer starts in that.
    pub memory_offset: u64,
    /// Where the data starts in the file.
    pub file_offset: u64,
    /// How much.
    pub bytes: u32,
}

/// What a [`DiskIo`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskIoKind {
    /// From the file.
    Read,
    /// To the file.
    Write,
    /// To the file, and through to its medium.
    SyncedWrite,
}

/// A ring for one file.
pub struct DiskRing {
    ring: IoUring,
    file: Arc<File>,
    memories: Vec<Option<Buffer>>,
    /// For each token, what its transfer is using.
    in_use: Box<[Option<InUse>]>,
    /// Pushed, and not yet taken by the kernel.
    unsubmitted: usize,
    /// Pushed, and not yet popped.
    in_flight: usize,
}

#[derive(Clone)]
struct InUse {
    memory: usize,
    _pieces: Option<Arc<ScatterList>>,
}

struct Buffer {
    memory: Memory,
    /// Its number in the kernel, if it is pinned.
    registration: Option<u16>,
    transfers: usize,
}

impl DiskRing {
    /// One for up to `depth` transfers at a time, whose tokens are below that.
    pub fn new(file: Arc<File>, depth: usize) -> io::Result<Self> {
        let entries = depth.next_power_of_two() as u32;
        // Since Linux 5.19, a completion can wait for our next poll in place of interrupting us.
        let ring = IoUring::builder().setup_coop_taskrun().setup_taskrun_flag().build(entries);
        let ring = ring.or_else(|_| IoUring::new(entries))?;
        if !ring.params().is_feature_rw_cur_pos() {
            return Err(io::Error::other("it needs Linux 5.6 or later"));
        }
        // If this fails, `set_memory` refuses the memories that need it.
        let _ = ring.submitter().register_files(&[NO_FILE; LOCKS]);
        let in_use = vec![None; depth].into();
        Ok(Self { ring, file, memories: Vec::new(), in_use, unsubmitted: 0, in_flight: 0 })
    }

    /// Fills or empties a place among its memories. If the ring cannot hold the memory's access
    /// lock, it fails and leaves the place empty.
    ///
    /// # Panics
    ///
    /// If a transfer is using that place.
    pub fn set_memory(&mut self, index: usize, memory: Option<Memory>) -> io::Result<()> {
        if index >= self.memories.len() {
            self.memories.resize_with(index + 1, || None);
        }
        if let Some(Buffer { registration, transfers, .. }) = self.memories[index] {
            assert_eq!(transfers, 0, "a memory is kept while the kernel may use it");
            if let Some(number) = registration {
                let nothing = libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 };
                // SAFETY: it names no memory. Before Linux 5.13 this fails, and the pages stay
                // pinned, but unused, until the ring is closed.
                let _ = unsafe {
                    self.ring.submitter().register_buffers_update(number.into(), &[nothing], None)
                };
            }
        }
        let had_lock =
            self.memories[index].take().is_some_and(|it| it.memory.access_lock().is_some());
        let lock = memory.as_ref().and_then(Memory::access_lock).map(|it| it.as_fd().as_raw_fd());
        if had_lock || lock.is_some() {
            self.ring
                .submitter()
                .register_files_update(index as u32, &[lock.unwrap_or(NO_FILE)])?;
        }
        self.memories[index] =
            memory.map(|memory| Buffer { memory, registration: None, transfers: 0 });
        Ok(())
    }

    /// Pins as many of its memories as fit into `most_bytes`, so that the kernel need not pin
    /// their pages for each transfer. It leaves borrowed memory alone, and works once.
    pub fn register(&mut self, mut most_bytes: usize) -> io::Result<()> {
        let fits = |it: &&mut Buffer| {
            let left = most_bytes.checked_sub(it.memory.bytes());
            left.map(|left| most_bytes = left).is_some()
        };
        let own = self.memories.iter_mut().flatten().filter(|it| !it.memory.is_borrowed());
        let chosen: Vec<_> = own.filter(fits).collect();
        let vector = |it: &&mut Buffer| libc::iovec {
            iov_base: it.memory.as_ptr().cast(),
            iov_len: it.memory.bytes(),
        };
        let vectors: Vec<_> = chosen.iter().map(vector).collect();
        if !vectors.is_empty() {
            // SAFETY: a registration is used only while its memory is in its place, and so mapped.
            unsafe { self.ring.submitter().register_buffers(&vectors) }?;
        }
        (0..).zip(chosen).for_each(|(number, buffer)| buffer.registration = Some(number));
        Ok(())
    }

    /// Queues a transfer for [`Self::submit`]. If its buffer is in `pieces`, then `io` gives the
    /// first of those.
    ///
    /// # Panics
    ///
    /// If it lies outside its memory, or its token is in use or not below the depth.
    #[inline]
    pub fn push(&mut self, io: DiskIo, pieces: Option<&Arc<ScatterList>>, token: u16) {
        let DiskIo { kind, never_waits, memory, memory_offset, file_offset: at, bytes } = io;
        let buffer = self.memories[memory].as_mut().expect("a checked request has its memory");
        let span = buffer.memory.span(memory_offset, bytes as usize);
        let start = span.expect("a checked request is in bounds").as_ptr();
        assert!(self.in_use[usize::from(token)].is_none());
        self.in_use[usize::from(token)] = Some(InUse { memory, _pieces: pieces.cloned() });
        buffer.transfers += 1;

        let fd = types::Fd(self.file.as_raw_fd());
        let sync = if kind == DiskIoKind::SyncedWrite { libc::RWF_DSYNC } else { 0 };
        let flags = sync | if never_waits { libc::RWF_NOWAIT } else { 0 };
        let entry = match (kind, pieces.map(|it| it.vectors()), buffer.registration) {
            (DiskIoKind::Read, Some(all), _) => {
                opcode::Readv::new(fd, all.as_ptr(), all.len() as u32)
                    .offset(at)
                    .rw_flags(flags)
                    .build()
            }
            (DiskIoKind::Read, None, Some(number)) => {
                opcode::ReadFixed::new(fd, start, bytes, number).offset(at).rw_flags(flags).build()
            }
            (DiskIoKind::Read, None, None) => {
                opcode::Read::new(fd, start, bytes).offset(at).rw_flags(flags).build()
            }
            (_, Some(all), _) => opcode::Writev::new(fd, all.as_ptr(), all.len() as u32)
                .offset(at)
                .rw_flags(flags)
                .build(),
            (_, None, Some(number)) => {
                opcode::WriteFixed::new(fd, start, bytes, number).offset(at).rw_flags(flags).build()
            }
            (_, None, None) => {
                opcode::Write::new(fd, start, bytes).offset(at).rw_flags(flags).build()
            }
        };
        // SAFETY: the buffer is inside one of our memories, which `set_memory` and `drop` keep
        // mapped, and the file open, until the transfer has been popped. For that long `in_use` also
        // keeps a list of pieces alive and unchanged.
        let pushed = unsafe { self.ring.submission().push(&entry.user_data(token.into())) };
        pushed.expect("the ring has an entry for each request");
        self.unsubmitted += 1;
        self.in_flight += 1;
    }

    /// Starts what was pushed, and has the kernel post what is done. It makes no system call if
    /// there is neither.
    #[inline]
    pub fn submit(&mut self) {
        if self.unsubmitted > 0 || self.ring.submission().taskrun() {
            // A kernel that is short of memory takes the rest at the next call.
            self.unsubmitted -= self.ring.submit().unwrap_or(0);
        }
    }

    /// Whether [`Self::submit`] has to be called again although no event will say so.
    pub fn is_backed_up(&self) -> bool {
        self.unsubmitted > 0
    }

    /// The token of a transfer that has ended, and how many bytes it moved.
    #[inline]
    pub fn pop(&mut self) -> Option<(u16, io::Result<u32>)> {
        let entry = self.ring.completion().next()?;
        self.in_flight -= 1;
        let InUse { memory, .. } = self.in_use[entry.user_data() as usize].take()?;
        if let Some(buffer) = &mut self.memories[memory] {
            buffer.transfers -= 1;
        }
        let result = entry.result();
        let moved = u32::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
        Some((entry.user_data() as u16, moved))
    }

    /// Signals when a transfer has ended.
    pub fn event(&self) -> Event<'_> {
        Event::input(&self.ring)
    }
}

impl Drop for DiskRing {
    fn drop(&mut self) {
        while self.in_flight > 0 {
            // Whatever it fails with, there is nothing for it but to wait again.
            let _ = self.ring.submit_and_wait(1);
            while self.pop().is_some() {}
        }
    }
}
