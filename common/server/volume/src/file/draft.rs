//! A file that gets its name only when it is whole, and is removed if it never does.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tempfile::TempPath;
use zcstore_os::byte_lock;

use super::marks::Marks;
use super::record_store::{Places, RecordStore};
use crate::pool::Label;

/// What a snapshot's hidden name starts with.
pub const SNAPSHOT_DRAFT: &str = ".zcstore-snapshot-";
/// Its maker has a lock on this byte. QEMU's locks are on lower ones.
const OWNED: u32 = 300;

pub struct DraftFile {
    file: File,
    /// Until it has been published.
    path: Option<TempPath>,
    state_folder: Option<PathBuf>,
}

impl DraftFile {
    /// One with a hidden name of its own, in the folder of `path`.
    pub fn beside(path: &Path) -> io::Result<Self> {
        Self::new(tempfile::Builder::new().prefix(SNAPSHOT_DRAFT), &path.with_file_name("."))
    }

    /// One that has this name for now.
    pub fn named(folder: &Path, name: &str) -> io::Result<Self> {
        Self::new(tempfile::Builder::new().prefix(name).rand_bytes(0), folder)
    }

    fn new(naming: &tempfile::Builder<'_, '_>, folder: &Path) -> io::Result<Self> {
        let (file, path) = naming.tempfile_in(folder)?.into_parts();
        // Without such locks, another target that starts takes it for a stray, and this command fails.
        let _ = byte_lock::share(&file, OWNED);
        Ok(Self { file, path: Some(path), state_folder: None })
    }

    /// Whether a draft's maker has died.
    pub fn is_stray(file: &File) -> bool {
        !byte_lock::is_held(file, OWNED..OWNED + 1)
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Makes it a pool's volume of this size, which is raw whatever its bytes will look like.
    pub fn with_label(
        mut self,
        bytes: u64,
        label: &Label,
        state_folder: Option<&Path>,
    ) -> io::Result<Self> {
        self.state_folder = state_folder.map(Path::to_owned);
        self.file.set_len(bytes).map_err(explain_size)?;
        let places = Places::of(&self.file, state_folder)?;
        places.forget();
        Marks::renew(places, &self.file)?;
        Marks::read(places, &self.file).note_raw(&self.file, bytes);
        store_label(places, &self.file, label)?;
        Ok(self)
    }

    /// Gives it a name that survives a loss of power. Returns false if that is taken.
    pub fn publish(&mut self, path: &Path) -> io::Result<bool> {
        self.rename(path, |hidden| hidden.persist_noclobber(path))
    }

    /// The same, in place of the file that has the name.
    pub fn replace(&mut self, path: &Path) -> io::Result<()> {
        self.rename(path, |hidden| hidden.persist(path)).map(drop)
    }

    fn rename(
        &mut self,
        path: &Path,
        rename: impl FnOnce(TempPath) -> Result<(), tempfile::PathPersistError>,
    ) -> io::Result<bool> {
        self.file.sync_all()?;
        match rename(self.path.take().ok_or(ErrorKind::NotFound)?) {
            Ok(()) => sync_folder(path).map(|()| true),
            Err(failure) => {
                self.path = Some(failure.path);
                (failure.error.kind() == ErrorKind::AlreadyExists)
                    .then_some(false)
                    .ok_or(failure.error)
            }
        }
    }
}

impl Drop for DraftFile {
    fn drop(&mut self) {
        if self.path.is_some()
            && let Ok(places) = Places::of(&self.file, self.state_folder.as_deref())
        {
            places.forget();
        }
    }
}

pub fn explain_size(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::FileTooLarge | ErrorKind::InvalidInput => {
            io::Error::other("its file system, or `ulimit -f`, allows no file of that size")
        }
        _ => error,
    }
}

pub fn read_label(places: Places<'_>, file: &File) -> Label {
    let line = RecordStore::new(places, "label", 0).read(file).ok().flatten();
    line.and_then(|line| Label::parse(&line)).unwrap_or_default()
}

pub fn store_label(places: Places<'_>, file: &File, label: &Label) -> io::Result<()> {
    RecordStore::new(places, "label", 0).write(file, label.to_string().as_bytes())
}

/// Removes a file for good, with its records.
pub fn remove(path: &Path, places: Places<'_>) -> io::Result<()> {
    fs::remove_file(path)?;
    sync_folder(path)?;
    places.forget();
    Ok(())
}

fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(path.with_file_name("."))?.sync_all()
}
