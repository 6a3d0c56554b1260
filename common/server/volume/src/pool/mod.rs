//! What a folder and a Ceph pool have in common. The storage is the only catalog: a pool keeps no
//! list, and every call asks the storage and waits for it.
//!
//! A volume is made as a [`Draft`], which has no name that anybody could ask for, and gets its name in
//! one step. So a kill at any moment leaves either a whole volume, or a draft for [`Pool::sweep`].

mod compare;
mod label;

use std::any::Any;
use std::sync::Arc;

use zcstore_protocol::control::pool::{LimitChange, Limits, Space, VolumeInfo};
use zcstore_protocol::control::{Cause, Name, VolumeId};

pub(crate) use self::compare::are_same;
pub(crate) use self::label::Label;
use crate::custody::Problem;
use crate::progress::Progress;
use crate::seam::{Snapshot, Volume};

/// Where volumes are kept. Of each name, a pool ignores the part that names the pool.
pub trait Pool: Any + Send + Sync {
    /// Whether other targets can serve its volumes too. This does not wait.
    fn is_multi_target(&self) -> bool;

    /// Checks that it can be used.
    fn space(&self) -> Result<Space, Problem>;

    /// Clears away what commands have left that were cut short.
    fn sweep(&self) -> Result<(), Problem>;

    /// Its volumes, in the order of their names.
    fn volumes(&self) -> Result<Vec<VolumeInfo>, Problem>;

    /// The name and the id of each of its volumes that can be read.
    fn ids(&self) -> Result<Vec<(String, VolumeId)>, Problem>;

    /// A volume's snapshots, oldest first.
    fn snapshots(&self, volume: &Name) -> Result<Vec<VolumeInfo>, Problem>;

    /// The total size of its volumes and drafts.
    fn provisioned_bytes(&self) -> Result<u64, Problem>;

    /// The size of a volume or a snapshot, if there is one of this name.
    fn size_of(&self, name: &Name) -> Result<Option<u64>, Problem>;

    /// Opens a volume, a snapshot or a draft. Other targets are told that `user` has it.
    fn open(&self, name: &Name, user: &str) -> Result<Arc<dyn PoolVolume>, Problem>;

    /// Makes a draft that reads as zeros. `source` is what lists are to show.
    fn draft(&self, name: &Name, bytes: u64, source: &str) -> Result<Box<dyn Draft>, Problem>;

    /// Makes a draft that will read as a snapshot, which is in the pool `from`.
    fn clone_of(
        &self,
        name: &Name,
        bytes: u64,
        from: &dyn Pool,
        snapshot: &Name,
    ) -> Result<Box<dyn Draft>, Problem>;

    /// Whether a snapshot holds what its volume holds now.
    fn is_current(&self, snapshot: &Name, progress: &Progress) -> Result<bool, Problem>;

    /// Removes a volume or a snapshot, unless it is in use, and returns whether there was one. This
    /// target must not have it open.
    fn remove(&self, name: &Name, progress: &Progress) -> Result<bool, Problem>;

    /// Gives a snapshot's contents back to its volume, on the same terms. That makes it another
    /// volume to every client, and leaves its size as it is.
    fn roll_back(&self, snapshot: &Name, progress: &Progress) -> Result<(), Problem>;
}

/// A volume that is being made. Dropping it removes it, unless it has been published.
pub trait Draft: Send {
    /// Copies a clone's data, if that is needed.
    fn fill(&mut self, _progress: &Progress) -> Result<(), Problem> {
        Ok(())
    }

    /// Gives it a name for good. Returns false if that is taken.
    fn publish(&mut self, name: &Name) -> Result<bool, Problem>;

    /// Whether it has the size and the contents of this volume.
    fn is_same_as(&self, name: &Name, progress: &Progress) -> Result<bool, Problem>;
}

/// A pool's volume that is open.
pub trait PoolVolume: Volume {
    /// As they were last read. This does not wait.
    fn limits(&self) -> Limits;

    /// Stores new ones.
    fn change_limits(&self, change: LimitChange) -> Result<(), Problem>;

    /// Makes it larger. Only one thread may do that at a time.
    fn grow_to(&self, bytes: u64) -> Result<(), Problem>;

    /// Starts the snapshot of this name.
    fn start_snapshot(&self, name: &Name) -> Result<Box<dyn Snapshot>, Problem>;

    /// Leaves it so that it can be opened again at once. It has no queue any more.
    fn close(&self) {}
}

impl Problem {
    /// There is no volume or snapshot of this name.
    pub fn missing(name: &Name) -> Self {
        let (kind, listed) = match name.snapshot() {
            Some(_) => ("snapshot", name.without_snapshot().to_string()),
            None => ("volume", name.pool().into()),
        };
        let why = format!(
            "there is no {kind} '{name}'; `zcstore {kind} list {listed}` shows those that there are"
        );
        Self::new(Cause::NoSuchVolume, why)
    }

    pub(crate) fn has_snapshots(count: usize) -> Self {
        let why = format!(
            "it has snapshots ({count}); remove them first, with `zcstore snapshot remove`"
        );
        Self::new(Cause::Exists, why)
    }

    pub(crate) fn other_storage() -> Self {
        let why = "a clone has to be on the storage of its snapshot; copy that with `zcstore get`, \
                   and give the file to --from";
        Self::new(Cause::Unsupported, why)
    }
}
