//! Reads and stores a file volume's last claim.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use zcstore_os::spawn_thread;
use zcstore_protocol::control::VolumeId;

use super::record_store::RecordStore;
use super::storage::Storage;
use crate::{ClaimRecord, StoredClaim};

/// A claim, and what to call once it has been stored.
pub type PendingClaim = (ClaimRecord, Box<dyn FnOnce() + Send>);

pub struct ClaimStore(RecordStore);

impl ClaimStore {
    /// Finds a volume's store, and reads it.
    pub fn open(storage: &Storage, id: VolumeId, folder: Option<&Path>) -> (Self, StoredClaim) {
        let (store, read) = RecordStore::open(storage, "claim", id, folder);
        let claim = match &read {
            Ok(None) => StoredClaim::None,
            Ok(Some(bytes)) => StoredClaim::parse(bytes),
            Err(_) => StoredClaim::Unreadable,
        };
        if claim == StoredClaim::Unreadable {
            let why = read
                .err()
                .map_or("it is damaged, or of a later release".into(), |it| it.to_string());
            log::warn!(
                "{}: cannot read its last claim from {store}: {why}. No client can resume writing; \
                 the next new writer replaces the claim",
                storage.name
            );
        }
        (Self(store), claim)
    }

    /// Starts the thread that stores claims. That waits for the disk, so it is the volume's own.
    pub fn start(self, storage: &Arc<Storage>) -> io::Result<Sender<PendingClaim>> {
        let (claims, waiting) = mpsc::channel::<PendingClaim>();
        // It must not keep the file, and so its lock, after the volume has gone.
        let storage = Arc::downgrade(storage);
        spawn_thread("claims", move || {
            let mut has_warned = false;
            for (claim, done) in waiting {
                if let Some(storage) = storage.upgrade()
                    && let Err(error) = self.write(&storage, claim)
                    && !std::mem::replace(&mut has_warned, true)
                {
                    log::warn!(
                        "{}: cannot store its claim in {}: {error}. After a restart of the target, \
                     a client that was replaced could resume writing",
                        storage.name,
                        self.0
                    );
                }
                done();
            }
        })?;
        Ok(claims)
    }

    /// Returns once the claim would survive a loss of power. If it fails, it tries to leave no
    /// earlier claim, which would let that client resume after its successor has written.
    fn write(&self, storage: &Storage, claim: ClaimRecord) -> io::Result<()> {
        self.0.write(storage, &claim.to_string()).inspect_err(|_| self.0.clear(storage))
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use super::*;
    use crate::Holder;

    const RECORD: ClaimRecord =
        ClaimRecord { holder: Holder::Shared, take_overs: 3, replaced: None };

    fn device() -> Storage {
        let [data, sync] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let sync = (sync, Arc::new(File::sync_data) as _);
        Storage::new(data.into(), sync, true, "test".into(), 0)
    }

    #[test]
    fn each_device_has_its_own_claim_in_the_state_folder() {
        let (storage, parent) = (device(), tempfile::tempdir().unwrap());
        let folder = parent.path().join("not/yet/there");
        let open = |id| ClaimStore::open(&storage, VolumeId([id; 16]), Some(&folder));
        open(1).0.write(&storage, RECORD).unwrap();
        assert_eq!([open(1).1, open(2).1], [StoredClaim::Some(RECORD), StoredClaim::None]);

        let path = folder.join(format!("claim-{}", "01".repeat(16)));
        fs::write(path, "zcstore-claim-1 sha").unwrap();
        assert_eq!(open(1).1, StoredClaim::Unreadable);
    }

    #[test]
    fn a_claim_that_cannot_be_stored_takes_the_old_one_with_it() {
        let (storage, folder) = (device(), tempfile::tempdir().unwrap());
        let open = || ClaimStore::open(&storage, VolumeId([1; 16]), Some(folder.path()));
        open().0.write(&storage, RECORD).unwrap();
        fs::create_dir(folder.path().join(format!("claim-{}.new", "01".repeat(16)))).unwrap();
        assert!(open().0.write(&storage, RECORD).is_err());
        assert_eq!(open().1, StoredClaim::None);
    }
}
