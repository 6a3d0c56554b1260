//! Memory files that are safe to map even when they come from a stranger.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, MemfdFlags, OFlags, SealFlags};
use rustix::io::Errno;

use crate::disk::is_in_memory;
use crate::error::check_file_size;
use crate::{AccessLock, Doing};

/// A part of a file that lives in memory. Clones share the descriptor.
///
/// One of zcstore's own is a memfd on tmpfs that can no longer shrink, so a mapping of it never
/// raises `SIGBUS`. One that is *borrowed* belongs to somebody else, such as a virtual machine. Its
/// pages need not exist yet, and can vanish.
#[derive(Clone, Debug)]
pub struct MemoryFile {
    fd: Arc<OwnedFd>,
    bytes: usize,
    pub(crate) borrowed: Option<Borrowed>,
}

#[derive(Clone, Debug)]
pub(crate) struct Borrowed {
    /// A multiple of `page_bytes`.
    pub offset: u64,
    pub page_bytes: usize,
    pub lock: Option<AccessLock>,
}

impl MemoryFile {
    /// A new one, full of zeros. `name` shows in `/proc/PID/maps`.
    pub fn create(name: &str, bytes: usize) -> io::Result<Self> {
        let create = || {
            check_file_size(bytes)?;
            let fd = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            fs::ftruncate(&fd, bytes as u64)?;
            fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            rustix::io::Result::Ok(Self { fd: fd.into(), bytes, borrowed: None })
        };
        create().doing(format_args!("create {bytes} bytes of shared memory"))
    }

    /// Checks a peer's descriptor, of which the first `bytes` are to be used.
    pub fn accept(fd: OwnedFd, bytes: u64) -> io::Result<Self> {
        // Seals come first: asking for them never calls into a file system that the peer runs, and
        // the size means nothing until it cannot shrink.
        let seals = fs::fcntl_get_seals(&fd).unwrap_or(SealFlags::empty());
        if !seals.contains(SealFlags::SHRINK) {
            return Err(refuse(
                "passed memory that is not a memfd sealed against shrinking".into(),
            ));
        }
        check_writable(&fd, seals)?;
        if !is_in_memory(&fs::fstatfs(&fd)?) {
            return Err(refuse("passed a memfd that is not on tmpfs".into()));
        }
        let size = fs::fstat(&fd)?.st_size as u64;
        match usize::try_from(bytes) {
            Ok(used) if (1..=size).contains(&bytes) => {
                Ok(Self { fd: fd.into(), bytes: used, borrowed: None })
            }
            _ => Err(refuse(format!("passed a memfd of {size} bytes as one of {bytes}"))),
        }
    }

    /// As [`Self::accept`], and the peer must have allocated the pages: whoever first touches a
    /// page is charged for it.
    pub fn accept_allocated(fd: OwnedFd, bytes: u64) -> io::Result<Self> {
        let file = Self::accept(fd, bytes)?;
        let allocated = fs::fstat(&file)?.st_blocks as u64 * 512;
        if allocated < bytes {
            return Err(refuse(format!("lent {bytes} bytes, and allocated only {allocated}")));
        }
        Ok(file)
    }

    /// Takes the `bytes` at `offset` of a file on tmpfs or hugetlbfs. The result starts at the page
    /// boundary before them. It fails with `EFAULT` if the file is too short.
    pub fn borrow(fd: OwnedFd, offset: u64, bytes: u64) -> io::Result<Self> {
        // Only those two file systems know seals, and no peer can delay their page faults.
        let seals = fs::fcntl_get_seals(&fd).map_err(|_| {
            refuse("passed memory that is neither a memfd nor a file on tmpfs or hugetlbfs".into())
        })?;
        check_writable(&fd, seals)?;
        let page_bytes = fs::fstatfs(&fd)?.f_bsize as usize;
        let within = offset % page_bytes as u64;
        let bytes =
            bytes.checked_add(within).and_then(|it| it.try_into().ok()).ok_or(Errno::FAULT)?;
        let borrowed = Some(Borrowed { offset: offset - within, page_bytes, lock: None });
        let file = Self { fd: fd.into(), bytes, borrowed };
        if file.is_truncated() { Err(Errno::FAULT.into()) } else { Ok(file) }
    }

    /// Has a borrowed file, and every mapping of it, hold `lock`.
    pub fn with_lock(mut self, lock: AccessLock) -> Self {
        if let Some(borrowed) = &mut self.borrowed {
            borrowed.lock = Some(lock);
        }
        self
    }

    /// Where it starts in its file, if it is borrowed.
    pub fn borrowed_offset(&self) -> Option<u64> {
        self.borrowed.as_ref().map(|it| it.offset)
    }

    /// What a peer needs: the file, and then its access lock if it has one.
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let lock = self.borrowed.as_ref().and_then(|it| it.lock.as_ref());
        [self.as_fd()].into_iter().chain(lock.map(AsFd::as_fd)).collect()
    }

    /// Whether the file now ends before this part of it does.
    pub fn is_truncated(&self) -> bool {
        let end = self.borrowed_offset().unwrap_or(0).saturating_add(self.bytes as u64);
        fs::fstat(self).is_ok_and(|it| (it.st_size as u64) < end)
    }

    /// How much of it is in use.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

fn check_writable(fd: &OwnedFd, seals: SealFlags) -> io::Result<()> {
    if seals.intersects(SealFlags::WRITE | SealFlags::FUTURE_WRITE)
        || !fs::fcntl_getfl(fd)?.contains(OFlags::RDWR)
    {
        return Err(refuse("passed a memfd that cannot be written".into()));
    }
    Ok(())
}

fn refuse(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

impl AsFd for MemoryFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(fd: impl Into<OwnedFd>, bytes: u64) -> String {
        MemoryFile::accept(fd.into(), bytes).unwrap_err().to_string()
    }

    #[test]
    fn only_a_sealed_memfd_of_the_stated_size_is_accepted() {
        let sealed = || MemoryFile::create("test", 4096).unwrap().fd.try_clone().unwrap();
        assert_eq!(MemoryFile::accept(sealed(), 4096).unwrap().bytes(), 4096);
        assert!(refusal(sealed(), 4097).contains("4096 bytes as one of 4097"));
        assert!(refusal(sealed(), 0).contains("as one of 0"));

        let unsealed = fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&unsealed, 4096).unwrap();
        assert!(refusal(unsealed, 4096).contains("sealed against shrinking"));
        assert!(refusal(std::fs::File::open("/dev/zero").unwrap(), 1).contains("not a memfd"));

        let frozen = fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::fcntl_add_seals(&frozen, SealFlags::SHRINK | SealFlags::WRITE).unwrap();
        assert!(refusal(frozen, 1).contains("cannot be written"));
    }

    #[test]
    fn a_borrowed_page_that_vanishes_reads_as_zeros_and_is_reported() {
        let (fd, page) = (
            fs::memfd_create("test", MemfdFlags::CLOEXEC).unwrap(),
            rustix::param::page_size() as u64,
        );
        rustix::io::pwrite(&fd, &[7], 3 * page - 1).unwrap();
        let borrow = |offset, bytes| MemoryFile::borrow(fd.try_clone().unwrap(), offset, bytes);
        assert!(borrow(page + 1, 2 * page).is_err() && borrow(u64::MAX, u64::MAX).is_err());
        let file = borrow(page + 1, 2 * page - 1).unwrap();
        assert_eq!((file.borrowed_offset(), file.bytes() as u64), (Some(page), 2 * page));

        let memory = crate::Memory::shared(&file).unwrap();
        let last_byte = || (memory.read_once(2 * page - 1).unwrap(), memory.has_faulted());
        assert_eq!(last_byte(), ([7], false));
        fs::ftruncate(&fd, page).unwrap();
        assert_eq!((last_byte(), file.is_truncated()), (([0], true), true));
    }

    #[test]
    fn a_region_must_come_with_its_pages() {
        let file = MemoryFile::create("test", 1 << 20).unwrap();
        let accept = || MemoryFile::accept_allocated(file.fd.try_clone().unwrap(), 1 << 20);
        assert!(accept().unwrap_err().to_string().contains("allocated only 0"));
        crate::Memory::shared(&file).unwrap().fault_in().unwrap();
        assert!(accept().is_ok());
    }
}
