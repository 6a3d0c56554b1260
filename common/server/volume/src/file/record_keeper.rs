//! Reads and stores a file volume's claim, evictions and paths. Its thread also looks at the file:
//! before each step, when another program changes it, and once a second. So an idle volume's trouble shows
//! too, and is on record before the target can be restarted.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender, TryRecvError};
use std::thread::{self, Thread};
use std::time::Duration;

use zcstore_os::spawn_thread;
use zcstore_protocol::Status;
use zcstore_protocol::control::{Cause, ClientId, VolumeId};

use super::other_users::let_in_others;
use super::record_store::{Places, RecordStore};
use super::storage::Storage;
use crate::claim::{ClaimRecord, StoredClaim};
use crate::custody::{Problem, Records, StepDone, StorageStep};
use crate::error_log::status_of;
use crate::paths::HostPath;
use crate::{evictions, paths};

/// With the other records, this many fit the extended attributes of a file system with 4 KiB blocks.
const MAX_EVICTIONS: usize = 24;
const EVICTIONS_ROOM: usize = 848;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);

pub struct RecordKeeper {
    volume: VolumeId,
    claim_store: RecordStore,
    /// For the latest evictions, and in the state folder for any older ones.
    eviction_stores: [RecordStore; 2],
    /// What each of them has, oldest first.
    evicted: [Vec<ClientId>; 2],
    path_store: RecordStore,
    paths: Vec<HostPath>,
}

/// A handle on a keeper's thread, which ends with it.
pub struct Steps {
    sender: Sender<(StorageStep, StepDone)>,
    thread: Thread,
}

impl Steps {
    pub fn start(&self, step: StorageStep, done: StepDone) {
        self.sender.send((step, done)).expect("the thread outlives its volume");
        self.thread.unpark();
    }
}

impl RecordKeeper {
    /// Finds a volume's stores, and reads them.
    pub fn open(file: &File, volume: VolumeId, places: Places<'_>) -> (Self, Records) {
        let claim_store = RecordStore::new(places, "claim", ClaimRecord::MAX_BYTES);
        let claim = match claim_store.read(file) {
            Ok(None) => StoredClaim::None,
            Ok(Some(bytes)) => StoredClaim::parse(&bytes, volume),
            Err(_) => StoredClaim::Unreadable,
        };

        let eviction_stores = [
            RecordStore::new(places, "evicted", EVICTIONS_ROOM),
            RecordStore::new(Places { file: None, ..places }, "evicted-earlier", 0),
        ];
        let [latest, earlier] = eviction_stores.each_ref().map(|store| {
            let clients = store.read(file).ok().and_then(|stored| match stored {
                Some(bytes) => evictions::parse(&bytes, volume),
                None => Some(Vec::new()),
            });
            clients.ok_or_else(|| Problem {
                cause: Cause::Io,
                why: format!(
                    "its evictions cannot be read from {store}; remove that, which lets its evicted \
                     clients back, and restart the target"
                ),
            })
        });
        let evicted = latest.and_then(|latest| Ok([latest, earlier?]));
        let evictions = evicted.clone().map(|lists| lists.into_iter().flatten().collect());
        let evicted = evicted.unwrap_or_default();

        let path_store = RecordStore::new(places, "paths", HostPath::ROOM);
        let listed = path_store.read(file).ok().and_then(|stored| {
            stored.map_or(Some(Vec::new()), |bytes| paths::parse(&bytes, volume))
        });
        let paths = listed.clone().ok_or_else(|| Problem {
            cause: Cause::Io,
            why: format!(
                "its NVMe hosts cannot be read from {path_store}; disconnect them all, remove that, \
                 and restart the target"
            ),
        });
        let listed = listed.unwrap_or_default();
        let keeper =
            Self { volume, claim_store, eviction_stores, evicted, path_store, paths: listed };
        (keeper, Records { claim, evictions, paths })
    }

    pub fn report_unreadable(&self, records: &Records, name: &str) {
        if records.claim == StoredClaim::Unreadable {
            log::error!("{name}: cannot read its claim from {}", self.claim_store);
        }
    }

    /// Whether it has ever admitted a writer.
    pub fn has_claim(places: Places<'_>, file: &File) -> bool {
        let stored = RecordStore::new(places, "claim", 0).read(file).ok().flatten();
        stored.is_some_and(|bytes| StoredClaim::parse(&bytes, places.volume).record().is_some())
    }

    pub fn reserve(&self, storage: &Storage) {
        self.claim_store.reserve(&storage.data);
        self.eviction_stores[0].reserve(&storage.data);
    }

    /// Starts the thread that takes the steps. That waits for the disk, so it is the volume's own.
    pub fn start(mut self, storage: &Arc<Storage>) -> io::Result<Steps> {
        let (sender, waiting) = mpsc::channel::<(StorageStep, StepDone)>();
        // It must not keep the file, and so its lock, after the volume has gone.
        let weak = Arc::downgrade(storage);
        let work = move || {
            while let Some(storage) = weak.upgrade() {
                let next = waiting.try_recv();
                storage.confirm();
                let taken = next.map(|(step, done)| (self.take(&storage, step), done));
                drop(storage);
                match taken {
                    Ok((outcome, done)) => done(outcome.map(|()| None)),
                    Err(TryRecvError::Empty) => thread::park_timeout(LOOK_INTERVAL),
                    Err(TryRecvError::Disconnected) => return,
                }
            }
        };
        let thread = spawn_thread("records", work)?.thread().clone();
        storage.guard.wake(&thread);
        Ok(Steps { sender, thread })
    }

    fn take(&mut self, storage: &Storage, step: StorageStep) -> Result<(), Problem> {
        match step {
            StorageStep::StoreClaim(claim) => {
                write(storage, &self.claim_store, "claim", &claim.to_string())
            }
            StorageStep::StoreEviction(client) => {
                let [latest, earlier] = &self.evicted;
                let (moved, kept) = latest.split_at(latest.len().saturating_sub(MAX_EVICTIONS - 1));
                self.store_evictions(
                    storage,
                    [[kept, &[client]].concat(), [earlier, moved].concat()],
                )
            }
            StorageStep::StorePath(HostPath { cache: Some(_), .. }) => {
                self.store_paths(storage, &step)
            }
            StorageStep::StorePath(_) | StorageStep::RemovePath(..) => {
                storage.make_durable()?;
                self.store_paths(storage, &step)
            }
            StorageStep::Readmit(host) => {
                self.store_paths(storage, &step)?;
                let without = |list: Vec<_>| list.into_iter().filter(|id| *id != host).collect();
                self.store_evictions(storage, self.evicted.clone().map(without))
            }
            StorageStep::Unlock => {
                // A snapshot that is being copied would take in the next target's writes.
                if !storage.snapshot.is_active() {
                    let_in_others(&storage.data);
                }
                Ok(())
            }
            step => unreachable!("a file has one target, and so is never asked to {step:?}"),
        }
    }

    /// The earlier ones go first, so that one which moves there is never in neither store.
    fn store_evictions(
        &mut self,
        storage: &Storage,
        lists: [Vec<ClientId>; 2],
    ) -> Result<(), Problem> {
        for index in [1, 0].into_iter().filter(|&index| lists[index] != self.evicted[index]) {
            let line = evictions::line(&lists[index], self.volume);
            write(storage, &self.eviction_stores[index], "evictions", &line)?;
        }
        self.evicted = lists;
        Ok(())
    }

    fn store_paths(&mut self, storage: &Storage, step: &StorageStep) -> Result<(), Problem> {
        let mut next = self.paths.clone();
        step.change_paths(&mut next);
        if next != self.paths {
            write(storage, &self.path_store, "NVMe hosts", &paths::line(&next, self.volume))?;
            self.paths = next;
        }
        Ok(())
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
    use std::fs;
    use std::os::unix::fs::MetadataExt;
    use std::path::Path;

    use super::super::FileRequest;
    use super::super::marks::Marks;
    use super::*;
    use crate::claim::Holder;

    const VOLUME: VolumeId = VolumeId([1; 16]);

    fn open(folder: &Path, volume: VolumeId) -> (Storage, RecordKeeper, Records) {
        let places = Places { file: None, folder: Some(folder), volume };
        let image = tempfile::NamedTempFile::new().unwrap();
        image.as_file().set_len(4096).unwrap();
        let file =
            FileRequest { path: image.path().into(), is_volatile: true, ..FileRequest::default() }
                .open()
                .unwrap();
        let marks = Marks::read(places, &file.data);
        let storage = Storage::new(file, Arc::new(File::sync_data), marks).unwrap();
        let (keeper, records) = RecordKeeper::open(&storage.data, storage.marks.volume, places);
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
    fn no_eviction_is_forgotten_and_the_latest_fit_their_room() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(format!("evicted-{}", "01".repeat(16)));
        let (storage, mut keeper, _) = open(folder.path(), VOLUME);
        let clients = || (0..3 * MAX_EVICTIONS as u8).map(|byte| ClientId([byte; 16]));
        for client in clients() {
            keeper.take(&storage, StorageStep::StoreEviction(client)).unwrap();
        }
        assert_eq!(open(folder.path(), VOLUME).2.evictions, Ok(clients().collect()));
        assert_eq!(path.metadata().unwrap().len(), EVICTIONS_ROOM as u64);

        // Where the oldest cannot go, there is no further one.
        keeper.eviction_stores[1] =
            RecordStore::new(Places { file: None, folder: None, volume: VOLUME }, "", 0);
        assert!(keeper.take(&storage, StorageStep::StoreEviction(ClientId([255; 16]))).is_err());
        assert_eq!(open(folder.path(), VOLUME).2.evictions, Ok(clients().collect()));

        fs::write(path, "zcstore-evicted-1 0").unwrap();
        assert!(open(folder.path(), VOLUME).2.evictions.is_err());
    }
}
