//! The regions that the front end has added, each of them lent to the disk.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, ensure};
use vhost::vhost_user::message::VhostUserMemoryRegion;
use zcstore_client::Disk;

use super::chain::GuestAddress;
use super::memory::{FrontendAddress, GuestMemory, GuestRegion};

/// The most regions at a time, as QEMU needs for virtio-mem. A disk takes more files, which leaves
/// room for those that have been removed, and for those that are lent in several pieces.
pub const MAX_REGIONS: usize = 509;
const MAX_REMOVED: usize = 8;

/// A longer region is lent in pieces.
const PIECE_BYTES: u64 = 128 << 30;

#[derive(Default)]
pub struct MemoryTable {
    present: Vec<Entry>,
    /// QEMU changes a region by removing it and adding its new parts, while the guest goes on. So a
    /// region stays usable for a moment after its removal. The latest is last.
    removed: Vec<Entry>,
}

struct Entry {
    key: RegionKey,
    pieces: Vec<GuestRegion>,
}

/// All that makes two regions the same.
#[derive(Clone, Copy, PartialEq, Eq)]
struct RegionKey {
    guest: u64,
    frontend: u64,
    bytes: u64,
    offset: u64,
    inode: (u64, u64),
}

impl MemoryTable {
    pub fn add(
        &mut self,
        disk: &Disk,
        region: &VhostUserMemoryRegion,
        file: &File,
    ) -> anyhow::Result<()> {
        let &VhostUserMemoryRegion {
            guest_phys_addr: guest,
            user_addr: frontend,
            memory_size: bytes,
            mmap_offset: offset,
        } = region;
        let metadata = file.metadata()?;
        let key =
            RegionKey { guest, frontend, bytes, offset, inode: (metadata.dev(), metadata.ino()) };
        ensure!(
            bytes > 0 && guest.max(frontend).max(offset).checked_add(bytes).is_some(),
            "a region is empty, or wraps round"
        );
        ensure!(self.present.len() < MAX_REGIONS, "a device has at most {MAX_REGIONS} regions");
        let overlaps =
            |it: &Entry| it.key.guest < guest + bytes && guest < it.key.guest + it.key.bytes;
        ensure!(!self.present.iter().any(overlaps), "the region at {guest:#x} overlaps another");

        let same = self
            .removed
            .extract_if(.., |it| {
                it.key == key && it.pieces.iter().all(|it| it.file.status().is_ok())
            })
            .next();
        let entry = same.map_or_else(|| Entry::lend(disk, key, file), Ok);
        let entry = entry.with_context(|| {
            format!("cannot use the {bytes} bytes of guest memory at {guest:#x}")
        })?;
        self.present.insert(self.present.partition_point(|other| other.key.guest < guest), entry);
        Ok(())
    }

    pub fn remove(&mut self, region: &VhostUserMemoryRegion) -> anyhow::Result<()> {
        let (guest, bytes) = (region.guest_phys_addr, region.memory_size);
        let index =
            self.present.iter().position(|it| (it.key.guest, it.key.bytes) == (guest, bytes));
        let index =
            index.with_context(|| format!("there is no region of {bytes} bytes at {guest:#x}"))?;
        self.removed.push(self.present.remove(index));
        self.removed.drain(..self.removed.len().saturating_sub(MAX_REMOVED));
        Ok(())
    }

    /// Makes these the only regions. Those that it has already stay lent.
    pub fn replace(
        &mut self,
        disk: &Disk,
        regions: &[VhostUserMemoryRegion],
        files: &[File],
    ) -> anyhow::Result<()> {
        self.removed = std::mem::take(&mut self.present);
        let added =
            regions.iter().zip(files).try_for_each(|(region, file)| self.add(disk, region, file));
        self.removed.clear();
        added
    }

    /// Returns whether there were any.
    pub fn forget_removed(&mut self) -> bool {
        !std::mem::take(&mut self.removed).is_empty()
    }

    pub fn memory(&self) -> GuestMemory {
        GuestMemory {
            present: self.present.iter().flat_map(|entry| entry.pieces.clone()).collect(),
            removed: self.removed.iter().rev().flat_map(|entry| entry.pieces.clone()).collect(),
        }
    }
}

impl Entry {
    fn lend(disk: &Disk, key: RegionKey, file: &File) -> Result<Self, zcstore_client::Error> {
        // Its page faults could stall a relay or target. The guest need not use it for this disk.
        if rustix::fs::fcntl_get_seals(file).is_err()
            && file.metadata().is_ok_and(|found| found.is_file())
        {
            log::warn!(
                "requests cannot use the {} bytes of guest memory at {:#x}, which are in an ordinary file; if \
         they must, use a memfd, /dev/shm or huge pages",
                key.bytes,
                key.guest
            );
            return Ok(Self { key, pieces: Vec::new() });
        }
        let piece = |start| {
            let file =
                disk.lend_file(file, key.offset + start, PIECE_BYTES.min(key.bytes - start))?;
            Ok(GuestRegion {
                guest: GuestAddress(key.guest + start),
                frontend: FrontendAddress(key.frontend + start),
                file,
            })
        };
        let pieces: Result<_, _> =
            (0..key.bytes).step_by(PIECE_BYTES as usize).map(piece).collect();
        pieces.map(|pieces| Self { key, pieces })
    }
}
