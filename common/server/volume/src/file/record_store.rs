//! Where a file volume keeps a small record about itself: in an extended attribute, or else in a
//! file of the target's state folder. It is never among the volume's bytes.
//!
//! A record is padded to a fixed size and overwritten in place, so a disk that fills up later still
//! has room for it.

use std::fmt;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};
use rustix::io::Errno;
use zcstore_protocol::control::VolumeId;

/// More than any attribute has.
const MAX_BYTES: usize = 2048;

/// Where one volume's records can go.
#[derive(Clone, Copy)]
pub struct Places<'a> {
    /// Its file, unless it is a device.
    pub file: Option<&'a File>,
    pub folder: Option<&'a Path>,
    pub volume: VolumeId,
}

/// Every kind of record that a volume can have.
const KINDS: [&str; 8] =
    ["claim", "evicted", "evicted-earlier", "paths", "lost", "overwritten", "raw", "label"];

impl<'a> Places<'a> {
    /// Those of a regular file.
    pub fn of(file: &'a File, folder: Option<&'a Path>) -> io::Result<Self> {
        Ok(Self { file: Some(file), folder, volume: super::probe::volume_id(file)? })
    }

    /// The volume is gone, and so are its attributes.
    pub fn forget(self) {
        for kind in KINDS {
            if let Place::File(path) = RecordStore::new(Self { file: None, ..self }, kind, 0).place
            {
                let _ = fs::remove_file(path);
            }
        }
    }
}

pub struct RecordStore {
    place: Place,
    room: usize,
}

enum Place {
    Attribute(String),
    File(PathBuf),
    /// The volume takes no attribute, and the target has no state folder.
    Nowhere,
}

impl RecordStore {
    /// Finds the store for one `kind` of record.
    pub fn new(Places { file, folder, volume }: Places<'_>, kind: &str, room: usize) -> Self {
        let name = format!("user.zcstore.{kind}");
        let attribute = file.map(|file| fgetxattr(file, &name, &mut [0; MAX_BYTES]));
        let place = match (attribute, folder) {
            (None | Some(Err(Errno::NOTSUP)), None) => Place::Nowhere,
            (None | Some(Err(Errno::NOTSUP)), Some(folder)) => {
                Place::File(folder.join(format!("{kind}-{}", hex::encode(volume.0))))
            }
            (Some(_), _) => Place::Attribute(name),
        };
        Self { place, room }
    }

    /// The record, unless there is none or only its room.
    pub fn read(&self, volume: &File) -> io::Result<Option<Vec<u8>>> {
        Ok(Some(self.read_padded(volume)?).filter(|bytes| !bytes.trim_ascii().is_empty()))
    }

    fn read_padded(&self, volume: &File) -> io::Result<Vec<u8>> {
        match &self.place {
            Place::Attribute(name) => {
                let mut bytes = [0; MAX_BYTES];
                match fgetxattr(volume, name, &mut bytes) {
                    Err(Errno::NODATA) => Ok(Vec::new()),
                    length => Ok(bytes[..length?].into()),
                }
            }
            Place::File(path) => fs::read(path).or_else(|error| match error.kind() {
                ErrorKind::NotFound | ErrorKind::NotADirectory => Ok(Vec::new()),
                _ => Err(error),
            }),
            Place::Nowhere => Ok(Vec::new()),
        }
    }

    /// Takes the record's room now. If that fails, so will the first write, which says why.
    pub fn reserve(&self, volume: &File) {
        if let Ok(bytes) = self.read_padded(volume)
            && bytes.len() < self.room
            && (bytes.is_empty() || bytes.ends_with(b"\n"))
        {
            let _ = self.write(volume, &bytes);
        }
    }

    /// Stores a line. If [`Self::is_attribute`], it survives a loss of power once the volume has
    /// been synced, and otherwise at once.
    pub fn write(&self, volume: &File, line: &[u8]) -> io::Result<()> {
        let mut padded = line.trim_ascii_end().to_vec();
        padded.resize(padded.len().max(self.room.saturating_sub(1)), b' ');
        padded.push(b'\n');
        match &self.place {
            Place::Attribute(name) => {
                let set = |value| fsetxattr(volume, name, value, XattrFlags::empty());
                // On ext4 with 1 KiB blocks, the records fit only without some of their padding.
                Ok(set(&padded)
                    .or_else(|error| if error == Errno::NOSPC { set(line) } else { Err(error) })?)
            }
            Place::File(path) => write_file(path, &padded),
            Place::Nowhere => Err(io::Error::other("there is none")),
        }
    }

    pub fn is_attribute(&self) -> bool {
        matches!(self.place, Place::Attribute(_))
    }
}

impl fmt::Display for RecordStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Place::Attribute(name) => write!(f, "its extended attribute {name}"),
            Place::File(path) => write!(f, "{} (see --state-dir)", path.display()),
            Place::Nowhere => f.write_str("a state folder (see --state-dir)"),
        }
    }
}

/// Stores a file that only this user can read, so that it survives a loss of power.
pub fn write_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let write = |mut file: File| file.write_all(bytes).and_then(|()| file.sync_all());
    if path.metadata().is_ok_and(|present| present.len() == bytes.len() as u64) {
        return write(File::options().write(true).open(path)?);
    }
    let (folder, draft) = (path.with_file_name("."), path.with_extension("new"));
    DirBuilder::new().recursive(true).mode(0o700).create(path.with_file_name(""))?;
    write(File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?)?;
    fs::rename(draft, path)?;
    File::open(folder)?.sync_all()
}
