//! The draft of a volume in a folder.

use std::fs::File;

use zcstore_protocol::control::Name;

use super::FolderPool;
use super::entries::have_same_bytes;
use crate::custody::Problem;
use crate::file::copy::copy_all;
use crate::file::draft::DraftFile;
use crate::pool::Draft;
use crate::progress::Progress;

pub struct NewFile {
    pub pool: FolderPool,
    pub file: DraftFile,
    /// A clone's snapshot, until it has been copied.
    pub source: Option<File>,
}

impl Draft for NewFile {
    fn fill(&mut self, progress: &Progress) -> Result<(), Problem> {
        let Some(source) = self.source.take() else { return Ok(()) };
        Ok(copy_all(&source, self.file.file(), progress)?)
    }

    fn publish(&mut self, name: &Name) -> Result<bool, Problem> {
        Ok(self.file.publish(&self.pool.path_of(name))?)
    }

    fn is_same_as(&self, name: &Name, progress: &Progress) -> Result<bool, Problem> {
        let Some(other) = self.pool.find(name, false)? else { return Ok(false) };
        have_same_bytes([self.file.file(), &other], progress)
    }
}
