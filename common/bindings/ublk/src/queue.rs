//! One hardware queue of a device.
//!
//! Each of its tags has a buffer. The kernel copies a write's data there before it hands the request
//! over, and copies a read's data from there when the request is completed.

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use io_uring::{IoUring, opcode, types};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use zcstore_os::{Doing, Event, Memory, host};

use crate::Device;
use crate::abi::{self, IoCommand, IoDescriptor, SECTOR_SHIFT};

/// Names a request while it is in flight, and its buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(pub u16);

/// What the kernel asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is the block layer's operation of that name")]
pub enum Operation {
    Read,
    Write,
    Flush,
    Discard,
    WriteZeroes,
    Other,
}

/// A request of the kernel.
#[derive(Clone, Copy, Debug)]
pub struct Io {
    /// It must be completed once.
    pub tag: Tag,
    /// What to do.
    pub operation: Operation,
    /// Where the range starts, in bytes.
    pub offset: u64,
    /// Its length.
    pub length: usize,
    /// Where its buffer starts in the queue's memory.
    pub buffer: u64,
    /// It may complete only once it would survive a loss of power.
    pub is_forced: bool,
    /// Zeroes must keep the range's space.
    pub keeps_allocated: bool,
}

/// The io_uring of a queue that is not being served yet. It must stay on its thread.
pub struct QueueRing(IoUring);

impl QueueRing {
    /// This can fail, so make those of all queues before the first is served. Linux 6.12 cannot recover a
    /// device whose server has ended with only some of its queues served.
    pub fn new(device: &Device) -> io::Result<Self> {
        // A new request waits for our next poll, and does not interrupt us.
        let ring = IoUring::builder()
            .setup_coop_taskrun()
            .setup_taskrun_flag()
            .setup_single_issuer()
            .build(device.depth.into());
        let ring = ring.doing("create an io_uring")?;
        // Whoever leaves a mount namespace last unmounts its file systems, and waits for their writes. A
        // dying server does that before it lets go of its device, which then nobody could serve. The
        // kernel ends a ring later, on a thread of its own, so this has that thread leave last.
        let namespace = File::open("/proc/self/ns/mnt").doing("open /proc/self/ns/mnt")?;
        ring.submitter()
            .register_files(&[namespace.as_raw_fd()])
            .doing("hold the mount namespace")?;
        Ok(Self(ring))
    }
}

/// It stays on its thread, as the kernel requires.
pub struct Queue {
    ring: IoUring,
    file: Arc<File>,
    index: u16,
    /// The kernel's, one for each tag. They are mapped for reading only.
    descriptors: Option<NonNull<IoDescriptor>>,
    depth: u16,
    /// The buffers, each of `max_transfer` bytes, from `first_buffer` on.
    memory: Memory,
    first_buffer: u64,
    max_transfer: u32,
    /// How many tags the kernel has, and may use the buffers of.
    with_kernel: usize,
    is_stopped: bool,
}

impl Queue {
    /// How much memory the buffers of all a device's queues take.
    pub fn memory_bytes(device: &Device) -> usize {
        usize::from(device.queues) * usize::from(device.depth) * device.max_transfer as usize
    }

    /// Starts to serve a queue through the device's open `file`.
    ///
    /// # Panics
    ///
    /// If the device has no such queue, or `memory` has less than [`Self::memory_bytes`].
    pub fn new(
        QueueRing(ring): QueueRing,
        device: &Device,
        file: Arc<File>,
        index: u16,
        memory: Memory,
    ) -> io::Result<Self> {
        let Device { queues, depth, max_transfer, .. } = *device;
        assert!(index < queues && memory.bytes() >= Self::memory_bytes(device));
        let first_buffer = u64::from(index) * u64::from(depth) * u64::from(max_transfer);
        let mut queue = Self {
            ring,
            file,
            index,
            descriptors: None,
            depth,
            memory,
            first_buffer,
            max_transfer,
            with_kernel: 0,
            is_stopped: false,
        };
        (0..depth).for_each(|tag| queue.push(abi::FETCH_REQ, Tag(tag), 0));
        if queue.ring.submit().doing("fetch ublk requests")? < depth.into() || queue.is_refused() {
            return Err(io::Error::other("the kernel does not let this process serve the queue"));
        }

        // After the fetch: a successor could not map them, if we died having only mapped them.
        let offset = usize::from(index) * descriptor_bytes(abi::MAX_QUEUE_DEPTH);
        // SAFETY: with no address given, `mmap` replaces nothing.
        let mapped = unsafe {
            mm::mmap(
                ptr::null_mut(),
                descriptor_bytes(depth.into()),
                ProtFlags::READ,
                MapFlags::SHARED | MapFlags::POPULATE,
                &queue.file,
                offset as u64,
            )
        };
        queue.descriptors = NonNull::new(mapped.doing("map a ublk queue")?.cast());
        Ok(queue)
    }

    /// Whether a command has failed. Other completions are requests, which newer kernels send as soon as
    /// the queues of a device that is being recovered are served.
    fn is_refused(&mut self) -> bool {
        // Dropping it would take the entries off the ring.
        ManuallyDrop::new(self.ring.completion()).any(|entry| entry.result() < 0)
    }

    /// Passes on what has been completed, and lets the kernel hand over new requests. It makes no system
    /// call if there is neither.
    #[inline]
    pub fn submit(&mut self) {
        let submissions = self.ring.submission();
        let is_due = !submissions.is_empty() || submissions.taskrun();
        drop(submissions);
        if is_due {
            // A kernel that is short of memory takes the rest at the next call.
            let _ = self.ring.submit();
        }
    }

    /// The next new request. It fails if the kernel has refused a command.
    #[inline]
    pub fn next_request(&mut self) -> io::Result<Option<Io>> {
        let tag = loop {
            let Some(entry) = self.ring.completion().next() else { return Ok(None) };
            self.with_kernel -= 1;
            match entry.result() {
                0.. => break Tag(entry.user_data() as u16),
                error if Errno::from_raw_os_error(-error) == Errno::NODEV => self.is_stopped = true,
                error => {
                    return Err(Errno::from_raw_os_error(-error)).doing("fetch a ublk request");
                }
            }
        };
        let descriptors = self.descriptors.expect("a queue is handed out with its descriptors");
        // SAFETY: `push` has checked the tag against the depth, for which descriptors are mapped. The
        // kernel has written this one before the completion, and leaves it alone until the next command.
        let IoDescriptor { op_flags, nr_sectors, start_sector, .. } =
            unsafe { descriptors.add(tag.0.into()).read_volatile() };
        let operation = match op_flags as u8 {
            abi::OP_READ => Operation::Read,
            abi::OP_WRITE => Operation::Write,
            abi::OP_FLUSH => Operation::Flush,
            abi::OP_DISCARD => Operation::Discard,
            abi::OP_WRITE_ZEROES => Operation::WriteZeroes,
            _ => Operation::Other,
        };
        Ok(Some(Io {
            tag,
            operation,
            // A flush has no position, and says so with the largest.
            offset: start_sector.wrapping_shl(SECTOR_SHIFT),
            length: (nr_sectors as usize) << SECTOR_SHIFT,
            buffer: self.buffer(tag),
            is_forced: op_flags & abi::IO_F_FUA != 0,
            keeps_allocated: op_flags & abi::IO_F_NOUNMAP != 0,
        }))
    }

    /// Ends a request, with the length of a read or a write or with an error.
    #[inline]
    pub fn complete(&mut self, tag: Tag, result: Result<u32, Errno>) {
        self.push(
            abi::COMMIT_AND_FETCH_REQ,
            tag,
            result.map_or_else(|it| -it.raw_os_error(), u32::cast_signed),
        );
    }

    /// Whether the device has been stopped, and the kernel has given every tag back.
    pub fn has_ended(&self) -> bool {
        self.is_stopped && self.with_kernel == 0
    }

    /// Whether [`Self::submit`] has to be called again although no event will say so.
    pub fn is_backed_up(&mut self) -> bool {
        !self.ring.submission().is_empty()
    }

    /// Signals when there is a new request.
    pub fn event(&self) -> Event<'_> {
        Event::input(&self.ring)
    }

    #[inline]
    fn buffer(&self, Tag(tag): Tag) -> u64 {
        self.first_buffer + u64::from(tag) * u64::from(self.max_transfer)
    }

    #[inline]
    fn push(&mut self, code: u32, tag: Tag, result: i32) {
        assert!(tag.0 < self.depth);
        let addr = self.memory.as_ptr() as u64 + self.buffer(tag);
        let command = IoCommand { q_id: self.index, tag: tag.0, result, addr };
        let entry = opcode::UringCmd16::new(types::Fd(self.file.as_raw_fd()), code)
            .cmd(zerocopy::transmute!(command))
            .build();
        // SAFETY: the kernel uses at most `max_transfer` bytes of the buffer, which `new` has found to be
        // inside the memory. `drop` keeps that mapped for as long as the kernel has any tag.
        let pushed = unsafe { self.ring.submission().push(&entry.user_data(tag.0.into())) };
        pushed.expect("the ring has an entry for each tag");
        self.with_kernel += 1;
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.with_kernel > 0 {
            std::mem::forget(self.memory.clone());
        }
        if let Some(descriptors) = self.descriptors {
            // SAFETY: the range came from `mmap`, and nothing borrows it.
            let _ = unsafe {
                mm::munmap(descriptors.as_ptr().cast(), descriptor_bytes(self.depth.into()))
            };
        }
    }
}

fn descriptor_bytes(depth: usize) -> usize {
    (depth * size_of::<IoDescriptor>()).next_multiple_of(host::page_bytes())
}
