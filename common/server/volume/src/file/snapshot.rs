//! A snapshot of a file: a new file that shares its blocks, which is called a reflink.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, bail, ensure};

use rustix::io::Errno;
use tempfile::NamedTempFile;
use zcstore_os::disk;
use zcstore_protocol::Status;

use super::storage::Storage;
use crate::Snapshot;

pub struct FileSnapshot {
    storage: Arc<Storage>,
    /// It gets its name only when it is whole, and is removed if it never does.
    draft: Option<NamedTempFile>,
    path: PathBuf,
    /// The file's size, once it has been captured.
    bytes: Option<u64>,
}

impl FileSnapshot {
    /// Finds out what it can before any write is held.
    pub fn prepare(storage: Arc<Storage>, path: PathBuf) -> anyhow::Result<Self> {
        ensure!(path.symlink_metadata().is_err(), "{} exists; choose another name", path.display());
        let draft =
            tempfile::Builder::new().prefix(".zcstore-snapshot-").tempfile_in(folder_of(&path));
        let draft = draft.with_context(|| format!("cannot create {}", path.display()))?;
        let snapshot = Self { storage, draft: Some(draft), path, bytes: None };
        snapshot.check_reflinks()?;
        Ok(snapshot)
    }

    fn draft(&self) -> &File {
        self.draft.as_ref().expect("it is taken only at the end").as_file()
    }

    /// Clones a range that is empty, since it starts at the end of the file.
    fn check_reflinks(&self) -> anyhow::Result<()> {
        let Err(error) = disk::clone_range(
            &self.storage.data,
            self.draft(),
            self.storage.data.metadata()?.len(),
            0,
        ) else {
            return Ok(());
        };
        match Errno::from_io_error(&error) {
            Some(Errno::OPNOTSUPP | Errno::NOTTY | Errno::NOSYS) => bail!(
                "the file system of {} cannot make reflink copies. XFS, Btrfs, bcachefs and ZFS \
                 2.2 can; move the volume to one of them",
                self.storage.name
            ),
            Some(Errno::XDEV) => bail!(
                "{} is not on the volume's file system; choose another name",
                self.path.display()
            ),
            // Some file systems refuse that range. The copy itself will tell.
            _ => Ok(()),
        }
    }

    fn copy(&self) -> io::Result<()> {
        loop {
            let start = Instant::now();
            if !self.storage.snapshot.step(&self.storage.data)? {
                return Ok(());
            }
            // The file is locked during a step, so this leaves half of the time to its users.
            std::thread::sleep(start.elapsed());
        }
    }
}

impl Snapshot for FileSnapshot {
    fn capture(&mut self) -> anyhow::Result<()> {
        let bytes = self.storage.data.metadata()?.len();
        ensure!(
            self.storage.snapshot.start(self.draft().try_clone()?, bytes),
            "another snapshot of it is being made; try again"
        );
        self.bytes = Some(bytes);
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> anyhow::Result<String> {
        self.copy().context("cannot make the reflink copy")?;
        let (bytes, draft) =
            self.bytes.take().zip(self.draft.take()).context("it was not captured")?;
        self.storage.snapshot.stop();
        flush(&self.storage)?;
        let keep = || {
            // The volume may have grown meanwhile.
            draft.as_file().set_len(bytes)?;
            draft.as_file().sync_all()?;
            draft.persist_noclobber(&self.path)?;
            File::open(folder_of(&self.path))?.sync_all()
        };
        keep().with_context(|| format!("cannot save {}", self.path.display()))?;
        Ok(self.path.display().to_string())
    }
}

impl Drop for FileSnapshot {
    fn drop(&mut self) {
        if self.bytes.is_some() {
            self.storage.snapshot.stop();
        }
    }
}

fn flush(storage: &Storage) -> anyhow::Result<()> {
    ensure!(
        storage.flush() == Status::OK,
        "it cannot be flushed, so a copy could lack completed writes"
    );
    Ok(())
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
