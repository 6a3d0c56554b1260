//! A state file that has missed some of its last owner's changes.
//!
//! On a copy-on-write file system, even a change to an existing block needs room. If there is none, the
//! owner goes on with a [copy in memory](zcstore_os::Memory::of_locked_file), and the file is marked.

use std::io;
use std::sync::atomic::Ordering::{AcqRel, Release};

use super::file::LockedFile;
use super::{State, layout};
use crate::disk::identity::Identity;

/// More than the owner can have made meanwhile, and few among those of one boot.
const MISSED_ATTEMPTS: u64 = 1 << 28;

impl State {
    /// Assumes the worst of every change that `file` may lack, and then trusts it again.
    pub(super) fn catch_up(&self, file: &LockedFile, saved: Option<Identity>) -> io::Result<()> {
        log::warn!(
            "{} could not be written while it was last in use; check its file system for room",
            file.path.display()
        );
        self.durability().note_changes();
        self.words.word(layout::MEMO_END).store(0, Release);
        // Any process will do. It makes the disk look for access locks.
        self.words.word(layout::REGISTRANT).fetch_max(1, AcqRel);
        if let Some(mut identity) = saved {
            identity.epoch.0 = identity.epoch.0.saturating_add(MISSED_ATTEMPTS);
            self.save(&identity);
        }
        if self.words.has_faulted() { Ok(()) } else { file.make_private() }
    }
}
