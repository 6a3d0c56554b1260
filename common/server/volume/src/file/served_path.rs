//! Remembers in the state folder which volume a path has led to.
//!
//! While a disk is not mounted, its files look as if they had never been made, and files of the mount
//! point's own may show in their place. Only a record on another disk can tell.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{self, Path, PathBuf};
use std::sync::Once;
use std::time::Duration;

use anyhow::bail;
use zcstore_os::host;

use super::probe;
use super::record_store::write_file;
use crate::words::Words;

const VERSION: &str = "zcstore-served-1";
const PREFIX: &str = "served-";

/// How long the record of a temporary file is kept in any case.
const KEPT_FOR: Duration = Duration::from_secs(24 * 60 * 60);

/// The path of a volume's file or device, or of a pool's folder, and its record.
pub struct ServedPath {
    path: PathBuf,
    record: PathBuf,
}

impl ServedPath {
    /// `None` for a link to a device, which is that device's lasting name.
    pub fn new(state_folder: &Path, path: &Path) -> Option<Self> {
        if path.is_symlink() && !path.is_file() {
            return None;
        }
        let in_real_folder =
            || Some(path.with_file_name(".").canonicalize().ok()?.join(path.file_name()?));
        let path = path.canonicalize().ok().or_else(in_real_folder).or(path::absolute(path).ok())?;
        let name = hex::encode(host::digest(&path.to_string_lossy()));
        Some(Self { record: state_folder.join(format!("{PREFIX}{name}")), path })
    }

    /// Fails if the path has been served, and now leads to nothing, or to something that nobody has
    /// put there since.
    pub fn check(&self) -> anyhow::Result<()> {
        let Ok(record) = self.record.metadata() else { return Ok(()) };
        let (why, otherwise) = match self.path.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => (
                "it has been served before, and is missing now; mount its disk, or restore it",
                "its data is no longer wanted",
            ),
            Ok(found) if found.file_type().is_block_device() && self.is_another() => (
                "it is not the device that was served by this name; use its link in /dev/disk/by-id",
                "this one is meant",
            ),
            Ok(found) if found.is_dir() && is_older(&found, &record) && self.is_another() => (
                "it is not the folder that was served by this path, but an older one; mount its disk",
                "this one is meant",
            ),
            Ok(found) if found.is_file() && is_older(&found, &record) && self.is_another() => (
                "it is not the file that was served by this path, but an older one; mount the right \
                 disk",
                "this one is meant",
            ),
            _ => return Ok(()),
        };
        bail!("{}: {why}. If {otherwise}, remove {}", self.path.display(), self.record.display())
    }

    /// Records what the path leads to now. Returns the record's path if there was none before.
    pub fn remember(&self) -> io::Result<Option<PathBuf>> {
        static PRUNING: Once = Once::new();
        PRUNING.call_once(|| prune(&self.record.with_file_name(".")));
        let (line, last) = (self.line()?, fs::read(&self.record).ok());
        if last.as_deref() != Some(line.as_bytes()) {
            // Its disk may have been unmounted since the caller's check.
            self.check().map_err(io::Error::other)?;
            write_file(&self.record, line.as_bytes())?;
        }
        Ok(last.is_none().then(|| self.record.clone()))
    }

    fn line(&self) -> io::Result<String> {
        let id = probe::lasting_id(&File::open(&self.path)?)?.unwrap_or_default();
        Ok(format!("{VERSION} {} {}\n", hex::encode(id.0), self.path.display()))
    }

    fn is_another(&self) -> bool {
        let id_in = |line: &[u8]| {
            let mut words = Words::of(line)?;
            words.next().filter(|&version| version == VERSION)?;
            words.id().filter(|&id| id != [0; 16])
        };
        let served = fs::read(&self.record).ok().and_then(|line| id_in(&line));
        let present = self.line().ok().and_then(|line| id_in(line.as_bytes()));
        served.zip(present).is_some_and(|(served, present)| served != present)
    }
}

/// To rename a file, or to link it, counts as a change.
fn is_older(file: &Metadata, other: &Metadata) -> bool {
    (file.ctime(), file.ctime_nsec()) < (other.ctime(), other.ctime_nsec())
}

/// Forgets the files of temporary folders that have gone.
fn prune(state_folder: &Path) {
    let is_obsolete = |record: &fs::DirEntry| {
        record.file_name().to_str()?.strip_prefix(PREFIX)?;
        let age = record.metadata().ok()?.modified().ok()?.elapsed().ok()?;
        let line = fs::read_to_string(record.path()).ok()?;
        let folder = Path::new(line.strip_prefix(VERSION)?.splitn(3, ' ').nth(2)?).parent()?;
        let is_temporary = probe::is_temporary(folder) || folder.starts_with("/var/tmp");
        Some(age > KEPT_FOR && is_temporary && !folder.exists())
    };
    for record in fs::read_dir(state_folder).into_iter().flatten().flatten() {
        if is_obsolete(&record) == Some(true) {
            let _ = fs::remove_file(record.path());
        }
    }
}
