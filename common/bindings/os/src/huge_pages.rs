//! Huge pages. A NIC caches one translation for each page, so larger ones make it miss less often.

use std::ffi::c_void;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ptr::{null_mut, without_provenance_mut};

use rustix::io::Result;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::Memory;
use crate::host::huge_page_bytes;

/// Linux has it from 6.1.
const MADV_COLLAPSE: i32 = 25;
/// Another thread can take an address between our finding it and our using it.
const ATTEMPTS: usize = 4;

/// Has `map` make a mapping in which byte `offset` of a file is as far into a huge page as it is in the
/// file. Only such a mapping can use huge pages throughout. If that cannot be had, any address does.
///
/// # Safety
///
/// `map` makes a new mapping of `bytes`, and takes the address that it is given only as a hint.
pub unsafe fn map_aligned(
    bytes: usize,
    offset: u64,
    map: impl Fn(*mut c_void) -> Result<*mut c_void>,
) -> Result<*mut c_void> {
    let huge = huge_page_bytes();
    let within = (offset % huge as u64) as usize;
    for _ in 0..if bytes < huge { 0 } else { ATTEMPTS } {
        let Ok(free) = find_free_range(bytes.saturating_add(huge)) else { break };
        let start = map(without_provenance_mut((free + huge - within - 1) / huge * huge + within))?;
        if start.addr() % huge == within {
            return Ok(start);
        }
        // SAFETY: the caller's promise; nobody has been told of the mapping.
        unsafe { mm::munmap(start, bytes)? };
    }
    map(null_mut())
}

fn find_free_range(bytes: usize) -> Result<usize> {
    // SAFETY: with no address given, `mmap` replaces nothing, and its mapping is never used.
    unsafe {
        let start = mm::mmap_anonymous(null_mut(), bytes, ProtFlags::empty(), MapFlags::PRIVATE)?;
        mm::munmap(start, bytes).map(|()| start.addr())
    }
}

impl Memory {
    /// Asks that the pages which it does not have yet be huge ones.
    pub fn prefer_huge_pages(&self) {
        // SAFETY: advice on the page size leaves the contents alone, and may be ignored.
        let _ =
            unsafe { mm::madvise(self.as_ptr().cast(), self.bytes(), mm::Advice::LinuxHugepage) };
    }

    /// Puts a new memory file on huge pages, as far as there are any. Most systems give shared memory
    /// none unless it is collapsed.
    pub(crate) fn allocate_huge_pages(&self) {
        let huge = huge_page_bytes();
        let whole = self.bytes() / huge * huge;
        if whole == 0 {
            return;
        }
        self.prefer_huge_pages();
        // SAFETY: the ranges are inside the mapping, and neither advice changes the contents. If one is
        // refused, the pages are allocated later as small ones.
        unsafe {
            // A range is collapsed only if it has a page, and with only one there is little to copy.
            for offset in (0..whole).step_by(huge) {
                let _ = mm::madvise(
                    self.as_ptr().add(offset).cast(),
                    1,
                    mm::Advice::LinuxPopulateWrite,
                );
            }
            libc::madvise(self.as_ptr().cast(), whole, MADV_COLLAPSE);
        }
    }
}

/// Says what the pages at `start` are, such as `2048 KiB pages`. It can take milliseconds.
pub fn describe_pages(start: *const u8) -> String {
    let smaps = File::open("/proc/self/smaps").ok();
    let lines = smaps.map(|it| BufReader::new(it).lines().map_while(std::io::Result::ok));
    lines
        .and_then(|it| describe(it, start.addr(), huge_page_bytes() >> 10))
        .unwrap_or("pages of unknown size".into())
}

fn describe(
    smaps: impl Iterator<Item = String>,
    address: usize,
    huge_kib: usize,
) -> Option<String> {
    let holds_address = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        Some(
            (usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
                .contains(&address),
        )
    };
    let entry: Vec<_> = smaps
        .skip_while(|it| holds_address(it) != Some(true))
        .take_while(|it| !it.starts_with("VmFlags:"))
        .collect();
    let kib = |label| {
        entry.iter().find_map(|it| {
            it.strip_prefix(label)?.strip_suffix(" kB")?.trim().parse::<usize>().ok()
        })
    };
    let (size, page) = (kib("Size:")?, kib("KernelPageSize:")?);
    Some(match kib("AnonHugePages:").unwrap_or(0) + kib("ShmemPmdMapped:").unwrap_or(0) {
        0 => format!("{page} KiB pages"),
        huge if huge == size => format!("{huge_kib} KiB pages"),
        huge => format!(
            "{huge_kib} KiB pages for {}%, and {page} KiB pages for the rest",
            huge * 100 / size
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MemoryFile;

    #[test]
    fn a_large_mapping_is_aligned_as_its_file_is() {
        let (huge, page) = (huge_page_bytes(), crate::host::page_bytes());
        let file = MemoryFile::create("test", 3 * huge + page).unwrap();
        let fd = std::os::fd::AsFd::as_fd(&file).try_clone_to_owned().unwrap();
        let part = MemoryFile::borrow(fd, page as u64, 2 * huge as u64).unwrap();
        let all = [Memory::private(huge + page), Memory::shared(&file), Memory::shared(&part)]
            .map(|it| it.unwrap());
        assert_eq!(all.map(|it| it.as_ptr().addr() % huge), [0, 0, page]);
    }

    #[test]
    fn pages_are_described_from_their_own_mapping() {
        let entry = |range, page, anonymous, shared| {
            format!(
                "{range} rw-s 00000000 00:01 7 /memfd:a-b\nSize: 8192 kB\nKernelPageSize: {page} kB\n\
                 AnonHugePages: {anonymous} kB\nShmemPmdMapped: {shared} kB\nVmFlags: rd\n"
            )
        };
        let smaps = [
            entry("10-20", 4, 0, 0),
            entry("20-30", 4, 0, 8192),
            entry("30-40", 4, 6144, 0),
            entry("40-50", 1 << 20, 0, 0),
        ]
        .concat();
        let at = |address| describe(smaps.lines().map(Into::into), address, 2048);
        assert_eq!(at(0x1F).unwrap(), "4 KiB pages");
        assert_eq!(at(0x20).unwrap(), "2048 KiB pages");
        assert_eq!(at(0x30).unwrap(), "2048 KiB pages for 75%, and 4 KiB pages for the rest");
        assert_eq!(at(0x40).unwrap(), "1048576 KiB pages");
        assert_eq!(at(0x50), None);
    }
}
