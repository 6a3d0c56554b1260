//! A snapshot of a file: a new file that holds what the volume held at one moment.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, ensure};
use zcstore_protocol::Status;

use super::copy::check_room;
use super::draft::DraftFile;
use super::storage::Storage;
use crate::{Progress, Snapshot};

pub struct FileSnapshot {
    storage: Arc<Storage>,
    draft: DraftFile,
    path: PathBuf,
    /// The volume's size, from the capture until the copy is complete.
    bytes: Option<u64>,
}

impl FileSnapshot {
    /// Finds out what it can before any write is held.
    pub fn prepare(storage: Arc<Storage>, draft: DraftFile, path: PathBuf) -> io::Result<Self> {
        check_room(&storage.data, draft.file())?;
        Ok(Self { storage, draft, path, bytes: None })
    }

    fn copy(&self, bytes: u64, progress: &Progress) -> io::Result<()> {
        self.draft.file().set_len(bytes)?;
        loop {
            let start = Instant::now();
            let Some(reached) = self.storage.snapshot.step(&self.storage.data)? else {
                return Ok(());
            };
            progress.set(reached, bytes)?;
            // The file is locked during a step, so this leaves half of the time to its writers.
            if self.storage.snapshot.has_had_write() {
                std::thread::sleep(start.elapsed());
            }
        }
    }
}

impl Snapshot for FileSnapshot {
    fn capture(&mut self) -> anyhow::Result<()> {
        let bytes = self.storage.guard.served();
        ensure!(
            self.storage.snapshot.start(self.draft.file().try_clone()?, bytes),
            "another snapshot of it is being made; try again"
        );
        self.bytes = Some(bytes);
        Ok(())
    }

    fn finish(mut self: Box<Self>, progress: &Progress) -> anyhow::Result<String> {
        self.copy(self.bytes.context("it was not captured")?, progress)
            .context("cannot copy it")?;
        self.bytes = None;
        self.storage.snapshot.stop();
        ensure!(
            self.storage.flush() == Status::OK,
            "it cannot be flushed, so a copy could lack completed writes"
        );
        let path = self.path.display();
        let is_named =
            self.draft.publish(&self.path).with_context(|| format!("cannot save {path}"))?;
        ensure!(is_named, "{path} exists; choose another name");
        Ok(path.to_string())
    }
}

impl Drop for FileSnapshot {
    fn drop(&mut self) {
        if self.bytes.is_some() {
            self.storage.snapshot.stop();
        }
    }
}
