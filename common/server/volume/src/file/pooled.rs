//! What commands do to a file of a pool while it is open.

use std::sync::{MutexGuard, PoisonError};

use zcstore_protocol::control::pool::{LimitChange, Limits};
use zcstore_protocol::control::{Cause, Name};

use super::FileVolume;
use super::draft::{DraftFile, explain_size, read_label, store_label};
use super::other_users::let_in_others;
use super::record_store::Places;
use super::snapshot::FileSnapshot;
use crate::custody::Problem;
use crate::pool::{Label, PoolVolume};
use crate::seam::{Snapshot, Volume};

impl FileVolume {
    pub(super) fn read_limits(&self) -> Result<(), Problem> {
        *self.known_limits() = read_label(self.places()?, &self.storage.data).limits;
        Ok(())
    }

    fn known_limits(&self) -> MutexGuard<'_, Limits> {
        self.limits.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails if the file is no longer the volume.
    fn places(&self) -> Result<Places<'_>, Problem> {
        self.inspect();
        self.problem().map_or(Ok(()), Err)?;
        Ok(Places::of(&self.storage.data, self.state_folder.as_deref())?)
    }
}

impl PoolVolume for FileVolume {
    fn limits(&self) -> Limits {
        *self.known_limits()
    }

    fn change_limits(&self, change: LimitChange) -> Result<(), Problem> {
        let (places, file) = (self.places()?, &self.storage.data);
        let label = read_label(places, file);
        store_label(places, file, &Label { limits: change.applied_to(label.limits), ..label })?;
        self.storage.sync_all()?;
        self.read_limits()
    }

    fn grow_to(&self, bytes: u64) -> Result<(), Problem> {
        self.places()?;
        let present = self.file_bytes()?;
        if present > bytes {
            let why = format!("its file has been grown to {present} bytes; give that size or more");
            return Err(Problem::new(Cause::Invalid, why));
        }
        self.resize_file(bytes).map_err(explain_size)?;
        self.grow(bytes);
        Ok(())
    }

    fn start_snapshot(&self, name: &Name) -> Result<Box<dyn Snapshot>, Problem> {
        let (places, bytes) = (self.places()?, self.geometry().capacity);
        let own =
            self.storage.whereabouts.as_ref().ok_or(Problem::missing(&name.without_snapshot()))?;
        let path = own.path().with_file_name(name.within_pool());
        let draft = DraftFile::beside(&path)?.with_label(bytes, &Label::new(""), places.folder)?;
        Ok(Box::new(FileSnapshot::prepare(self.storage.clone(), draft, path)?))
    }

    fn close(&self) {
        // Once the file is closed, Linux may forget that a write-back has failed.
        if !self.geometry.read_only {
            self.storage.flush();
        }
        // An io_uring keeps its file for a moment after it has been closed.
        let_in_others(&self.storage.data);
    }
}
