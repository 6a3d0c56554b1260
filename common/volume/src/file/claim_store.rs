//! Where a file volume keeps its last claim: in an extended attribute, or else in a file of the
//! target's state folder. It is never among the volume's bytes.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use rustix::fs::{XattrFlags, fgetxattr, fremovexattr, fsetxattr};
use rustix::io::Errno;
use zcstore_protocol::control::VolumeId;

use super::blocking_pool::spawn;
use super::storage::Storage;
use crate::{ClaimRecord, StoredClaim};

const ATTRIBUTE: &str = "user.zcstore.claim";

/// More than any claim has.
const MAX_BYTES: usize = 256;

/// A claim, and what to call once it has been stored.
pub type PendingClaim = (ClaimRecord, Box<dyn FnOnce() + Send>);

pub enum ClaimStore {
    Attribute,
    File(PathBuf),
    /// The volume takes no attribute, and the target has no state folder.
    Nowhere,
}

impl ClaimStore {
    /// Finds a volume's store, and reads it.
    pub fn open(storage: &Storage, id: VolumeId, folder: Option<&Path>) -> (Self, StoredClaim) {
        let mut bytes = [0; MAX_BYTES];
        let attribute =
            (!storage.is_device).then(|| fgetxattr(&storage.data, ATTRIBUTE, &mut bytes));
        let (store, read) = match (attribute, folder) {
            (None | Some(Err(Errno::NOTSUP)), None) => (Self::Nowhere, Ok(None)),
            (None | Some(Err(Errno::NOTSUP)), Some(folder)) => {
                let path = folder.join(format!("claim-{}", hex::encode(id.0)));
                let read = read_file(&path);
                (Self::File(path), read)
            }
            (Some(Err(Errno::NODATA)), _) => (Self::Attribute, Ok(None)),
            (Some(read), _) => (
                Self::Attribute,
                read.map(|length| Some(bytes[..length].into())).map_err(Into::into),
            ),
        };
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
        (store, claim)
    }

    /// Starts the thread that stores claims. That waits for the disk, so it is the volume's own.
    pub fn start(self, storage: &Arc<Storage>) -> io::Result<Sender<PendingClaim>> {
        let (claims, waiting) = mpsc::channel::<PendingClaim>();
        // It must not keep the file, and so its lock, after the volume has gone.
        let storage = Arc::downgrade(storage);
        spawn("claims", move || {
            let mut has_warned = false;
            for (claim, done) in waiting {
                if let Some(storage) = storage.upgrade()
                    && let Err(error) = self.write(&storage, claim)
                    && !std::mem::replace(&mut has_warned, true)
                {
                    log::warn!(
                        "{}: cannot store its claim in {self}: {error}. After a restart of the target, \
                     a client that was replaced could resume writing",
                        storage.name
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
        let text = claim.to_string();
        match self {
            Self::Attribute => {
                let set = fsetxattr(&storage.data, ATTRIBUTE, text.as_bytes(), XattrFlags::empty());
                set.inspect_err(|_| _ = fremovexattr(&storage.data, ATTRIBUTE))?;
                storage.data.sync_all().inspect_err(|error| storage.note_loss(error))
            }
            Self::File(path) => {
                replace_file(path, &text).inspect_err(|_| _ = fs::remove_file(path))
            }
            Self::Nowhere => Err(io::Error::other("there is none")),
        }
    }
}

impl std::fmt::Display for ClaimStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Attribute => write!(f, "its extended attribute {ATTRIBUTE}"),
            Self::File(path) => write!(f, "{} (see --state-dir)", path.display()),
            Self::Nowhere => f.write_str("a state folder (see --state-dir)"),
        }
    }
}

fn read_file(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    match File::open(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        file => file?.take(MAX_BYTES as u64).read_to_end(&mut bytes).map(|_| Some(bytes)),
    }
}

fn replace_file(path: &Path, text: &str) -> io::Result<()> {
    let (folder, draft) = (path.with_file_name("."), path.with_extension("new"));
    DirBuilder::new().recursive(true).mode(0o700).create(path.with_file_name(""))?;
    let mut file = File::create(&draft)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    File::open(folder)?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Holder;

    const RECORD: ClaimRecord =
        ClaimRecord { holder: Holder::Shared, take_overs: 3, replaced: None };

    fn device() -> Storage {
        let [data, sync] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let sync = (sync, Arc::new(File::sync_data) as _);
        Storage {
            data: data.into(),
            sync,
            is_device: true,
            name: "test".into(),
            lost: Default::default(),
        }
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
