//! What a disk must remember to be the same client after a restart. It lies in shared memory, so
//! saving it takes no system call, and it outlives a process that is killed.

mod access;
mod file;
mod layout;
mod memo;
mod stale;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Arc, Mutex, OnceLock};

use zcstore_os::disk::is_in_memory;
use zcstore_os::{Memory, MemoryFile};
use zcstore_protocol::control::Text;
use zerocopy::IntoBytes;

use self::file::LockedFile;
pub use self::memo::Memo;
use super::durability::Durability;
use super::identity::Identity;
use crate::Error;
use crate::sync::lock;

/// A locked file that makes a restarted [`Disk`](crate::Disk) the same client: it resumes the
/// claim, fences its predecessor, and knows whether that left anything unflushed.
///
/// If the file is on persistent storage, the disk's claim lasts until it is
/// [closed](crate::Disk::close), and the client keeps its id through a reboot.
#[derive(Debug)]
pub struct StateFile(pub(super) State);

impl StateFile {
    /// Opens and locks the file at `path`, or creates it. It waits a moment for a process that has
    /// just been killed. Anything that is neither a state file nor empty is refused and left alone.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let (file, words) = LockedFile::open(path).map_err(|error| file::failure(path, &error))?;
        let state = State::new(words, Storage::File(file));
        let damaged = file::unfit("it is damaged; remove it to start afresh");
        let saved = state.identity().map_err(|Damaged| file::failure(path, &damaged))?;
        // This migrates version 1. It must stay the same file, which bears the access locks.
        state.words.word(layout::VERSION_WORD).store(layout::VERSION, Release);
        if let Some(file) = state.file().filter(|file| file.is_stale()) {
            state.catch_up(file, saved).map_err(|error| file::failure(path, &error))?;
        }
        Ok(Self(state))
    }

    /// The program's own part of the file, which stays locked for as long as the result lasts.
    pub fn memo(&self) -> Memo {
        Memo(self.0.clone())
    }

    /// Whether a state file at or in `path`, which must exist, would outlast a reboot.
    pub fn is_persistent_at(path: impl AsRef<Path>) -> bool {
        rustix::fs::statfs(path.as_ref()).is_ok_and(|system| !is_in_memory(&system))
    }
}

/// Clones are handles on the same state.
#[derive(Clone, Debug)]
pub struct State {
    words: Memory,
    storage: Arc<Storage>,
    /// Bears the access locks if there is no file.
    anonymous_file: Arc<OnceLock<MemoryFile>>,
}

#[derive(Debug)]
enum Storage {
    Memory,
    File(LockedFile),
    /// With the words as they were last synced.
    SimulatedDisk(Mutex<Vec<u64>>),
}

/// The saved identity does not match its checksum.
#[derive(Debug, PartialEq, Eq)]
pub struct Damaged;

impl State {
    fn new(words: Memory, storage: Storage) -> Self {
        Self { words, storage: Arc::new(storage), anonymous_file: Arc::default() }
    }

    fn empty(storage: Storage) -> Result<Self, Error> {
        Ok(Self::new(Memory::sparse(layout::FILE_BYTES).map_err(Error::resources)?, storage))
    }

    /// One that ends with its last handle or with a power cut, like a file on tmpfs.
    pub fn in_memory() -> Result<Self, Error> {
        Self::empty(Storage::Memory)
    }

    /// One that is like a file on persistent storage, so that its client keeps its id.
    pub fn on_simulated_disk() -> Result<Self, Error> {
        Self::empty(Storage::SimulatedDisk(Mutex::default()))
    }

    /// A state of its own with the same contents, as on the disk of a machine's clone.
    pub fn copy_to_simulated_disk(&self) -> Result<Self, Error> {
        let copy = Self::empty(Storage::SimulatedDisk(self.load_all().into()))?;
        copy.cut_power();
        Ok(copy)
    }

    /// Loses all that has not been synced. No disk may be using it.
    pub fn cut_power(&self) {
        let synced = match &*self.storage {
            Storage::SimulatedDisk(synced) => lock(synced).clone(),
            _ => Vec::new(),
        };
        for index in 0..layout::FILE_BYTES / 8 {
            self.words.word(index).store(synced.get(index).copied().unwrap_or(0), Release);
        }
    }

    fn load_all(&self) -> Vec<u64> {
        (0..layout::FILE_BYTES / 8).map(|index| self.words.word(index).load(Acquire)).collect()
    }

    pub(super) fn is_persistent(&self) -> bool {
        match &*self.storage {
            Storage::Memory => false,
            Storage::File(file) => file.is_persistent,
            Storage::SimulatedDisk(_) => true,
        }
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
        let words = std::array::from_fn(|index| self.words.word(first + index).load(Acquire));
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
    }

    /// Makes the state survive a power cut. `identity` has just been saved.
    pub(super) fn sync(&self, identity: &Identity) -> Result<(), Error> {
        // Of a later save, a power cut may keep only which record is current. So both must do.
        self.save(identity);
        match &*self.storage {
            Storage::Memory => {}
            Storage::File(file) => {
                let copy = self.words.has_faulted().then(|| self.load_all());
                file.sync(copy.as_deref()).map_err(|error| file::failure(&file.path, &error))?
            }
            Storage::SimulatedDisk(synced) => *lock(synced) = self.load_all(),
        }
        Ok(())
    }

    /// The name under which the client has last asked for a lasting claim.
    pub(super) fn volume_name(&self) -> Text {
        let words = self.load_all();
        let bytes = words[layout::NAME].as_bytes();
        let name = bytes.get(..words[layout::NAME_LENGTH] as usize).unwrap_or_default();
        Text::of(String::from_utf8_lossy(name))
    }

    pub(super) fn set_volume_name(&self, name: &Text) {
        let mut words = vec![0_u64; layout::NAME.len()];
        let name = name.as_str().as_bytes();
        words.as_mut_bytes()[..name.len()].copy_from_slice(name);
        for (index, word) in layout::NAME.zip(words) {
            self.words.word(index).store(word, Release);
        }
        self.words.word(layout::NAME_LENGTH).store(name.len() as u64, Release);
    }

    /// Forgets what an earlier client knew of its volume. Save the new identity first.
    pub(super) fn forget_volume(&self) {
        self.durability().reset();
        self.words.word(layout::CAPACITY).store(0, Release);
    }

    /// Nothing is left that a successor needs.
    pub(super) fn remove_file(&self) {
        match &*self.storage {
            Storage::Memory => {}
            Storage::File(file) => file.remove(),
            Storage::SimulatedDisk(synced) => {
                lock(synced).clear();
                self.words.word(layout::CURRENT_RECORD).store(0, Release);
            }
        }
    }

    /// What to call it in a message.
    pub(super) fn name(&self) -> String {
        self.file().map_or("the state".into(), |file| file.path.display().to_string())
    }

    fn file(&self) -> Option<&LockedFile> {
        if let Storage::File(file) = &*self.storage { Some(file) } else { None }
    }
}
