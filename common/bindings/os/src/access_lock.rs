//! Proof that no other process can still reach some memory.
//!
//! A closed socket proves nothing, and nor does a process's exit, since its io_uring is torn down
//! later. So the lender passes an open file with the memory, and holds a lock through it. Whoever
//! has the memory keeps that file open, and so does every io_uring that transfers to it. The kernel
//! drops the lock when the last of them has let go, however that came about.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use crate::{Doing, byte_lock};

/// An open file that holds a lock on one of its bytes. Clones share the descriptor.
#[derive(Clone, Debug)]
pub struct AccessLock(Arc<File>);

impl AccessLock {
    /// Opens `file` anew, and locks the byte with this number.
    pub fn take(file: &impl AsFd, number: u32) -> io::Result<Self> {
        let take = || {
            let again = File::open(format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()))?;
            byte_lock::share(&again, number)?;
            io::Result::Ok(Self(again.into()))
        };
        take().doing("take the lock that goes with lent memory")
    }

    /// Whether anybody still holds a lock with one of these numbers.
    pub fn is_held(file: &impl AsFd, numbers: Range<u32>) -> bool {
        byte_lock::is_held(file, numbers)
    }

    /// Checks a peer's descriptor.
    pub fn accept(fd: OwnedFd) -> io::Result<Self> {
        let file = File::from(fd);
        if !file.metadata()?.is_file() {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "passed an access lock that is not a regular file",
            ));
        }
        Ok(Self(file.into()))
    }
}

impl AsFd for AccessLock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether a process has begun to exit, and has yet to finish closing its devices. It closes its
/// files in no particular order, so its lock can go before its RDMA queues do.
pub fn is_exiting(process: u32) -> bool {
    let stat = std::fs::read(format!("/proc/{process}/stat")).unwrap_or_default();
    stat_shows_exiting(&String::from_utf8_lossy(&stat)).unwrap_or(false)
}

fn stat_shows_exiting(stat: &str) -> Option<bool> {
    const PF_EXITING: u32 = 4;
    // The fields from the third on. The second is a name, which can hold anything.
    let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    let (state, flags, threads) =
        (*fields.first()?, fields.get(6)?.parse::<u32>().ok()?, *fields.get(17)?);
    Some(flags & PF_EXITING != 0 && (state, threads) != ("Z", "1"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MemoryFile;

    #[test]
    fn a_lock_lasts_until_its_last_descriptor_is_closed() {
        let file = MemoryFile::create("test", 1).unwrap();
        let lock = AccessLock::take(&file, 7).unwrap();
        let passed = AccessLock::accept(lock.as_fd().try_clone_to_owned().unwrap()).unwrap();
        drop(lock);
        assert_eq!(
            [0..7, 7..8, 8..u32::MAX].map(|it| AccessLock::is_held(&file, it)),
            [false, true, false]
        );
        drop(passed);
        assert!(!AccessLock::is_held(&file, 0..u32::MAX));
    }

    #[test]
    fn a_process_is_exiting_until_its_last_thread_is_a_zombie() {
        let exiting = |state, flags, threads| {
            stat_shows_exiting(&format!(
                "9 (a) Z b) {state} 1 9 9 0 -1 {flags} 0 0 0 0 0 0 0 0 20 0 {threads} 0 5"
            ))
        };
        let cases = [
            exiting("T", 0x40_0100, 3),
            exiting("D", 0x40_0104, 1),
            exiting("Z", 0x40_0104, 2),
            exiting("Z", 0x40_0104, 1),
        ];
        assert_eq!(cases, [false, true, true, false].map(Some));
        assert!(!is_exiting(std::process::id()));
    }
}
