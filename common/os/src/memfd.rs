//! Memory files that are safe to map even when they come from a stranger.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, MemfdFlags, OFlags, SealFlags};

use crate::Doing;

const TMPFS_MAGIC: fs::FsWord = 0x0102_1994;

/// A memfd on tmpfs that can no longer shrink. A mapping of it never raises `SIGBUS`, as one of a
/// truncated file or of an exhausted hugetlbfs would.
#[derive(Debug)]
pub struct SealedFile {
    fd: OwnedFd,
    bytes: usize,
}

impl SealedFile {
    /// A new one, full of zeros. `name` shows in `/proc/PID/maps`.
    pub fn create(name: &str, bytes: usize) -> io::Result<Self> {
        let create = || {
            let fd = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            fs::ftruncate(&fd, bytes as u64)?;
            fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            rustix::io::Result::Ok(Self { fd, bytes })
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
        if seals.intersects(SealFlags::WRITE | SealFlags::FUTURE_WRITE)
            || !fs::fcntl_getfl(&fd)?.contains(OFlags::RDWR)
        {
            return Err(refuse("passed a memfd that cannot be written".into()));
        }
        if fs::fstatfs(&fd)?.f_type != TMPFS_MAGIC {
            return Err(refuse("passed a memfd that is not on tmpfs".into()));
        }
        let size = fs::fstat(&fd)?.st_size as u64;
        match usize::try_from(bytes) {
            Ok(used) if (1..=size).contains(&bytes) => Ok(Self { fd, bytes: used }),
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

    /// How much of it is in use.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

fn refuse(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

impl AsFd for SealedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(fd: impl Into<OwnedFd>, bytes: u64) -> String {
        SealedFile::accept(fd.into(), bytes).unwrap_err().to_string()
    }

    #[test]
    fn only_a_sealed_memfd_of_the_stated_size_is_accepted() {
        let sealed = || SealedFile::create("test", 4096).unwrap().fd;
        assert_eq!(SealedFile::accept(sealed(), 4096).unwrap().bytes(), 4096);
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
    fn a_region_must_come_with_its_pages() {
        let file = SealedFile::create("test", 1 << 20).unwrap();
        let accept = || SealedFile::accept_allocated(file.fd.try_clone().unwrap(), 1 << 20);
        assert!(accept().unwrap_err().to_string().contains("allocated only 0"));
        crate::Memory::shared(&file).unwrap().fault_in().unwrap();
        assert!(accept().is_ok());
    }
}
