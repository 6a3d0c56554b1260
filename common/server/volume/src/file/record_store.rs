//! Where a file volume keeps a small record about itself: in an extended attribute, or else in a
//! file of the target's state folder. It is never among the volume's bytes.

use std::fmt;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::{XattrFlags, fgetxattr, fremovexattr, fsetxattr};
use rustix::io::Errno;
use zcstore_protocol::control::VolumeId;

use super::storage::Storage;

/// More than any record has.
const MAX_BYTES: usize = 1024;

pub enum RecordStore {
    Attribute(String),
    File(PathBuf),
    /// The volume takes no attribute, and the target has no state folder.
    Nowhere,
}

impl RecordStore {
    /// Finds the store for one `kind` of record, and reads it.
    pub fn open(
        storage: &Storage,
        kind: &str,
        id: VolumeId,
        folder: Option<&Path>,
    ) -> (Self, io::Result<Option<Vec<u8>>>) {
        let (name, mut bytes) = (format!("user.zcstore.{kind}"), [0; MAX_BYTES]);
        let attribute = (!storage.is_device).then(|| fgetxattr(&storage.data, &name, &mut bytes));
        match (attribute, folder) {
            (None | Some(Err(Errno::NOTSUP)), None) => (Self::Nowhere, Ok(None)),
            (None | Some(Err(Errno::NOTSUP)), Some(folder)) => {
                let path = folder.join(format!("{kind}-{}", hex::encode(id.0)));
                let read = read_file(&path);
                (Self::File(path), read)
            }
            (Some(Err(Errno::NODATA)), _) => (Self::Attribute(name), Ok(None)),
            (Some(read), _) => (
                Self::Attribute(name),
                read.map(|length| Some(bytes[..length].into())).map_err(Into::into),
            ),
        }
    }

    /// Returns once the record would survive a loss of power.
    pub fn write(&self, storage: &Storage, text: &str) -> io::Result<()> {
        match self {
            Self::Attribute(name) => {
                fsetxattr(&storage.data, name, text.as_bytes(), XattrFlags::empty())?;
                storage.data.sync_all().inspect_err(|error| storage.note_loss(error))
            }
            Self::File(path) => replace_file(path, text),
            Self::Nowhere => Err(io::Error::other("there is none")),
        }
    }

    /// Removes the record, if that can be done.
    pub fn clear(&self, storage: &Storage) {
        match self {
            Self::Attribute(name) => _ = fremovexattr(&storage.data, name),
            Self::File(path) => _ = fs::remove_file(path),
            Self::Nowhere => {}
        }
    }
}

impl fmt::Display for RecordStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Attribute(name) => write!(f, "its extended attribute {name}"),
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
