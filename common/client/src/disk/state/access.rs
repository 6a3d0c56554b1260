//! Who can still reach the files that a disk has lent.
//!
//! The [`AccessLock`]s are on the state file, so a successor waits for its predecessor's peers
//! without having been told of them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Release};

use zcstore_os::{AccessLock, MemoryFile, is_exiting};

use super::{State, layout};
use crate::request::Serial;

impl State {
    /// The lock for one connection. No earlier one may still be held.
    pub(in crate::disk) fn take_access_lock(
        &self,
        connection: Serial,
        relay: Option<u32>,
    ) -> io::Result<AccessLock> {
        // Behind a DPU, it is this process that has the memory registered. It also stands in for a
        // relay that cannot be seen, since 0 means that no lock was ever taken.
        let registrant = relay.unwrap_or_else(std::process::id);
        self.words.word(layout::REGISTRANT).store(registrant.into(), Release);
        let file = match self.lock_file() {
            Some(file) => file,
            None => {
                let new = MemoryFile::create("zcstore-access", 1)?;
                self.anonymous_file.get_or_init(|| new).as_fd()
            }
        };
        AccessLock::take(&file, connection.lock_number())
    }

    /// Whether the peers of this connection, or of any, have yet to let go.
    pub(in crate::disk) fn is_memory_reachable(&self, through: Option<Serial>) -> bool {
        let numbers =
            through.map(Serial::lock_number).map_or(0..u32::MAX, |number| number..number + 1);
        let registrant = self.words.word(layout::REGISTRANT).load(Acquire) as u32;
        // In this order: if its exit has dropped the lock, then that exit has begun.
        registrant != 0
            && (self.lock_file().is_some_and(|file| AccessLock::is_held(&file, numbers))
                || is_exiting(registrant))
    }

    fn lock_file(&self) -> Option<BorrowedFd<'_>> {
        self.file()
            .map(|locked| locked.file.as_fd())
            .or_else(|| self.anonymous_file.get().map(AsFd::as_fd))
    }
}
