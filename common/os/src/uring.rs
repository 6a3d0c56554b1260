//! Reads and writes of one file through io_uring.
//!
//! The kernel uses a buffer long after the call that names it. So the ring owns a share of every
//! memory that it can be pointed at, and is not dropped while anything is in flight.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use io_uring::{IoUring, opcode, types};

use crate::{Event, Memory};

/// One read or write.
#[derive(Clone, Copy, Debug)]
pub struct DiskIo {
    /// Which way.
    pub kind: DiskIoKind,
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
    memories: Vec<Memory>,
    is_registered: bool,
    /// Pushed, and not yet taken by the kernel.
    unsubmitted: usize,
    /// Pushed, and not yet popped.
    in_flight: usize,
}

impl DiskRing {
    /// One for up to `depth` transfers at a time between `file` and `memories`.
    pub fn new(file: Arc<File>, memories: Vec<Memory>, depth: usize) -> io::Result<Self> {
        let entries = depth.next_power_of_two() as u32;
        // Since Linux 5.19, a completion can wait for our next poll in place of interrupting us.
        let ring = IoUring::builder().setup_coop_taskrun().setup_taskrun_flag().build(entries);
        let ring = ring.or_else(|_| IoUring::new(entries))?;
        if !ring.params().is_feature_rw_cur_pos() {
            return Err(io::Error::other("it needs Linux 5.6 or later"));
        }
        Ok(Self { ring, file, memories, is_registered: false, unsubmitted: 0, in_flight: 0 })
    }

    /// Pins the memories once, so that the kernel need not for each transfer.
    pub fn register(&mut self) -> io::Result<()> {
        let vector =
            |it: &Memory| libc::iovec { iov_base: it.as_ptr().cast(), iov_len: it.bytes() };
        let vectors: Vec<_> = self.memories.iter().map(vector).collect();
        // SAFETY: the memories stay mapped until after the ring is closed.
        unsafe { self.ring.submitter().register_buffers(&vectors) }?;
        self.is_registered = true;
        Ok(())
    }

    /// Queues a transfer for [`Self::submit`].
    ///
    /// # Panics
    ///
    /// If it lies outside its memory, or more than the depth are queued.
    #[inline]
    pub fn push(&mut self, io: DiskIo, token: u16) {
        let DiskIo { kind, memory, memory_offset, file_offset: at, bytes } = io;
        let span = self.memories[memory].span(memory_offset, bytes as usize);
        let start = span.expect("a checked request is in bounds").as_ptr();
        let (fd, index) = (types::Fd(self.file.as_raw_fd()), memory as u16);
        let sync = if kind == DiskIoKind::SyncedWrite { libc::RWF_DSYNC } else { 0 };
        let entry = match (kind, self.is_registered) {
            (DiskIoKind::Read, true) => {
                opcode::ReadFixed::new(fd, start, bytes, index).offset(at).build()
            }
            (DiskIoKind::Read, false) => opcode::Read::new(fd, start, bytes).offset(at).build(),
            (_, true) => {
                opcode::WriteFixed::new(fd, start, bytes, index).offset(at).rw_flags(sync).build()
            }
            (_, false) => opcode::Write::new(fd, start, bytes).offset(at).rw_flags(sync).build(),
        };
        // SAFETY: the buffer is inside one of our memories, which `drop` keeps mapped, and the file
        // open, until the transfer has been popped.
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
