//! One region of the guest's memory.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU16;

use rustix::fs::{MemfdFlags, memfd_create};
use vhost::VhostUserMemoryRegionInfo;
use zcstore_os::{Memory, MemoryFile, Span};

/// Where the front end says that it has mapped guest address 0.
pub const FRONTEND_BASE: u64 = 0x7000_0000_0000;

/// Its methods take guest addresses. Clones are handles on the same region.
#[derive(Clone)]
pub struct Ram {
    /// What it lies in.
    pub file: Arc<File>,
    /// Its first address.
    pub start: u64,
    /// Its size.
    pub bytes: u64,
    offset: u64,
    memory: Memory,
}

impl Ram {
    /// One in a memfd of its own, without seals.
    pub fn new(start: u64, bytes: u64) -> Self {
        Self::in_file(Self::memfd(MemfdFlags::empty(), bytes), 0, start, bytes)
    }

    /// A file for regions, with no page allocated.
    pub fn memfd(flags: MemfdFlags, bytes: u64) -> Arc<File> {
        let file = File::from(memfd_create("guest", flags | MemfdFlags::CLOEXEC).unwrap());
        file.set_len(bytes).unwrap();
        file.into()
    }

    /// One at `offset` of `file`.
    pub fn in_file(file: Arc<File>, offset: u64, start: u64, bytes: u64) -> Self {
        let all = MemoryFile::borrow(file.try_clone().unwrap().into(), 0, offset + bytes).unwrap();
        Self { memory: Memory::shared(&all).unwrap(), file, start, bytes, offset }
    }

    /// What a back end is told of it.
    pub fn description(&self) -> VhostUserMemoryRegionInfo {
        VhostUserMemoryRegionInfo {
            guest_phys_addr: self.start,
            memory_size: self.bytes,
            userspace_addr: FRONTEND_BASE + self.start,
            mmap_offset: self.offset,
            mmap_handle: self.file.as_raw_fd(),
        }
    }

    /// Stores `data`.
    #[inline]
    pub fn write(&self, address: u64, data: &[u8]) {
        self.span(address, data.len()).write(data);
    }

    /// A copy of a range.
    pub fn read(&self, address: u64, length: usize) -> Vec<u8> {
        let mut data = vec![0; length];
        self.span(address, length).read(&mut data);
        data
    }

    #[inline]
    pub(super) fn load<const N: usize>(&self, address: u64) -> [u8; N] {
        self.memory.read_once(self.place(address)).unwrap()
    }

    #[inline]
    pub(super) fn half_word(&self, address: u64) -> &AtomicU16 {
        self.memory.half_word(self.place(address)).unwrap()
    }

    #[inline]
    fn span(&self, address: u64, length: usize) -> Span<'_> {
        self.memory.span(self.place(address), length).unwrap()
    }

    #[inline]
    fn place(&self, address: u64) -> u64 {
        address - self.start + self.offset
    }
}
