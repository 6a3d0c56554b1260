//! Reads and stores a file volume's claim and its evictions.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use zcstore_os::spawn_thread;
use zcstore_protocol::Status;
use zcstore_protocol::control::{Cause, ClientId, VolumeId};

use super::record_store::{Places, RecordStore};
use super::storage::Storage;
use crate::claim::{ClaimRecord, StoredClaim};
use crate::custody::{Problem, Records, StepDone, StorageStep};
use crate::error_log::status_of;
use crate::evictions;

/// With the other records, this many fit the extended attributes of a file system with 4 KiB blocks.
const MAX_EVICTIONS: usize = 24;
const EVICTIONS_ROOM: usize = 848;

pub struct RecordKeeper {
    volume: VolumeId,
    claim_store: RecordStore,
    eviction_store: RecordStore,
    /// Oldest first.
    evicted: Vec<ClientId>,
}

impl RecordKeeper {
    /// Finds a volume's stores, and reads them.
    pub fn open(storage: &Storage, places: Places<'_>) -> (Self, Records) {
        let (file, volume) = (&*storage.data, places.volume);
        let claim_store = RecordStore::new(places, "claim", ClaimRecord::MAX_BYTES);
        let claim = match claim_store.read(file) {
            Ok(None) => StoredClaim::None,
            Ok(Some(bytes)) => StoredClaim::parse(&bytes, volume),
            Err(_) => StoredClaim::Unreadable,
        };
        if claim == StoredClaim::Unreadable {
            log::error!("{}: cannot read its claim from {claim_store}", storage.name);
        }
        let eviction_store = RecordStore::new(places, "evicted", EVICTIONS_ROOM);
        let evicted = eviction_store.read(file).ok().and_then(|stored| match stored {
            Some(bytes) => evictions::parse(&bytes, volume),
            None => Some(Vec::new()),
        });
        let evictions = evicted.clone().map(FromIterator::from_iter).ok_or_else(|| Problem {
            cause: Cause::Io,
            why: format!(
                "its evictions cannot be read from {eviction_store}; remove that, which lets every \
                 evicted client back, and restart the target"
            ),
        });
        let evicted = evicted.unwrap_or_default();
        (Self { volume, claim_store, eviction_store, evicted }, Records { claim, evictions })
    }

    pub fn reserve(&self, storage: &Storage) {
        self.claim_store.reserve(&storage.data);
        self.eviction_store.reserve(&storage.data);
    }

    /// Starts the thread that takes the steps. That waits for the disk, so it is the volume's own.
    pub fn start(mut self, storage: &Arc<Storage>) -> io::Result<Sender<(StorageStep, StepDone)>> {
        let (steps, waiting) = mpsc::channel::<(StorageStep, StepDone)>();
        // It must not keep the file, and so its lock, after the volume has gone.
        let storage = Arc::downgrade(storage);
        spawn_thread("records", move || {
            for (step, done) in waiting {
                if let Some(outcome) = storage.upgrade().map(|storage| self.take(&storage, step)) {
                    done(outcome.map(|()| None));
                }
            }
        })?;
        Ok(steps)
    }

    fn take(&mut self, storage: &Storage, step: StorageStep) -> Result<(), Problem> {
        match step {
            StorageStep::StoreClaim(claim) => {
                write(storage, &self.claim_store, "claim", &claim.to_string())
            }
            StorageStep::StoreEviction(client) => {
                let kept = &self.evicted[self.evicted.len().saturating_sub(MAX_EVICTIONS - 1)..];
                let evicted = [kept, &[client]].concat();
                let line = evictions::line(&evicted, self.volume);
                write(storage, &self.eviction_store, "evictions", &line)?;
                self.evicted = evicted;
                Ok(())
            }
            step => unreachable!("a file has no lock, and so is never asked to {step:?}"),
        }
    }
}

/// Returns once the record would survive a loss of power.
fn write(storage: &Storage, store: &RecordStore, what: &str, line: &str) -> Result<(), Problem> {
    let sync = |()| if store.is_attribute() { storage.sync_all() } else { Ok(()) };
    store.write(&storage.data, line.as_bytes()).and_then(sync).map_err(|error| {
        let (cause, fix) = match status_of(&error) {
            Status::NO_SPACE => (Cause::NoSpace, "; make room on that disk"),
            _ => (Cause::Io, ""),
        };
        Problem { cause, why: format!("its {what} cannot be stored in {store}: {error}{fix}") }
    })
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::os::unix::fs::MetadataExt;
    use std::path::Path;

    use super::super::loss_mark::LossMark;
    use super::*;
    use crate::claim::Holder;

    const VOLUME: VolumeId = VolumeId([1; 16]);

    fn open(folder: &Path, volume: VolumeId) -> (Storage, RecordKeeper, Records) {
        let places = Places { file: None, folder: Some(folder), volume };
        let [data, sync] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let sync = (sync, Arc::new(File::sync_data) as _);
        let storage =
            Storage::new(data.into(), sync, true, "test".into(), 0, LossMark::new(places));
        let (keeper, records) = RecordKeeper::open(&storage, places);
        keeper.reserve(&storage);
        (storage, keeper, records)
    }

    #[test]
    fn each_device_has_its_own_claim_in_the_state_folder_and_stores_it_in_its_reserved_room() {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("not/yet/there");
        let path = folder.join(format!("claim-{}", "01".repeat(16)));
        let (storage, mut keeper, _) = open(&folder, VOLUME);
        let reserved = File::open(&path).unwrap();
        assert_eq!(open(&folder, VOLUME).2.claim, StoredClaim::None);

        let (generation, taken_over, former) = Default::default();
        let record = ClaimRecord {
            volume: VOLUME,
            generation,
            taken_over,
            former,
            holder: Holder::Shared(0),
        };
        keeper.take(&storage, StorageStep::StoreClaim(record.clone())).unwrap();
        assert_eq!(reserved.metadata().unwrap().ino(), path.metadata().unwrap().ino());
        assert_eq!(open(&folder, VOLUME).2.claim, StoredClaim::Some(record));
        assert_eq!(open(&folder, VolumeId([2; 16])).2.claim, StoredClaim::None);

        fs::write(path, "zcstore-claim-1 shared 1").unwrap();
        for _ in 0..2 {
            assert_eq!(open(&folder, VOLUME).2.claim, StoredClaim::Unreadable);
        }
    }

    #[test]
    fn only_the_oldest_eviction_is_forgotten_and_the_rest_fit_their_room() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(format!("evicted-{}", "01".repeat(16)));
        let (storage, mut keeper, _) = open(folder.path(), VOLUME);
        let clients = || (0..=MAX_EVICTIONS as u8).map(|byte| ClientId([byte; 16]));
        for client in clients() {
            keeper.take(&storage, StorageStep::StoreEviction(client)).unwrap();
        }
        assert_eq!(open(folder.path(), VOLUME).2.evictions, Ok(clients().skip(1).collect()));
        assert_eq!(path.metadata().unwrap().len(), EVICTIONS_ROOM as u64);

        fs::write(path, "zcstore-evicted-1 0").unwrap();
        assert!(open(folder.path(), VOLUME).2.evictions.is_err());
    }
}
