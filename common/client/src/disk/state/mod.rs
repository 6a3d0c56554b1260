//! What a disk must remember to be the same client after a restart. It lies in shared memory, so
//! saving it takes no system call, and it outlives a process that is killed.

mod access;
mod file;
mod layout;
#[cfg(test)]
mod tests;

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Arc, OnceLock};

use zcstore_os::{Memory, MemoryFile};
use zcstore_protocol::control::Cause;

use self::file::LockedFile;
pub use self::file::StateFile;
use super::durability::Durability;
use super::identity::Identity;
use crate::Error;

/// Clones are handles on the same state.
#[derive(Clone, Debug)]
pub struct State {
    words: Memory,
    file: Option<Arc<LockedFile>>,
    /// Bears the access locks if there is no `file`.
    anonymous_file: Arc<OnceLock<MemoryFile>>,
}

/// The saved identity does not match its checksum.
#[derive(Debug, PartialEq, Eq)]
pub struct Damaged;

impl State {
    /// One that ends with its last handle.
    pub fn in_memory() -> Result<Self, Error> {
        Ok(Self {
            words: Memory::sparse(layout::FILE_BYTES).map_err(Error::resources)?,
            file: None,
            anonymous_file: Arc::default(),
        })
    }

    #[inline]
    pub(super) fn durability(&self) -> Durability<'_> {
        Durability {
            changes: self.words.word(layout::CHANGES),
            flushed: self.words.word(layout::FLUSHED),
            failed: self.words.word(layout::FLUSH_FAILED),
        }
    }

    /// The largest size that the volume is known to have had.
    pub(super) fn capacity(&self) -> u64 {
        self.words.word(layout::CAPACITY).load(Acquire)
    }

    pub(super) fn note_capacity(&self, bytes: u64) {
        if bytes > self.capacity() {
            self.words.word(layout::CAPACITY).fetch_max(bytes, AcqRel);
        }
    }

    pub(super) fn identity(&self) -> Result<Option<Identity>, Damaged> {
        let Some(index) = self.words.word(layout::CURRENT_RECORD).load(Acquire).checked_sub(1)
        else {
            return Ok(None);
        };
        let first = layout::RECORDS.get(index as usize).ok_or(Damaged)?;
        let words = std::array::from_fn(|it| self.words.word(first + it).load(Acquire));
        layout::decode(words).map(Some).ok_or(Damaged)
    }

    /// Only one thread may save.
    pub(super) fn save(&self, identity: &Identity) {
        let current = self.words.word(layout::CURRENT_RECORD);
        let other = usize::from(current.load(Acquire) == 1);
        for (index, word) in layout::encode(identity).into_iter().enumerate() {
            self.words.word(layout::RECORDS[other] + index).store(word, Release);
        }
        current.store(other as u64 + 1, Release);
        // An eviction is all that still counts after a reboot.
        if let (Some(file), Some(Cause::Evicted)) = (&self.file, identity.fault) {
            file.sync();
        }
    }

    /// Forgets what an earlier client knew of its volume. Save the new identity first.
    pub(super) fn forget_volume(&self) {
        self.durability().reset();
        self.words.word(layout::CAPACITY).store(0, Release);
    }

    /// Nothing is left that a successor needs.
    pub(super) fn remove_file(&self) {
        self.file.iter().for_each(|file| file.remove());
    }

    /// Says that the saved client cannot be resumed because of `why`.
    pub(super) fn refusal(&self, why: impl std::fmt::Display, cause: Cause) -> Error {
        let name = self.file.as_ref().map_or("the state".into(), |it| it.path.to_string_lossy());
        let reason = format!(
            "cannot resume the client in {name}: {why}; to start as a new client, remove {name}"
        );
        Error::State { reason, cause }
    }
}
