//! What a target stores data in. A volume knows of memory and of jobs, and nothing of fabrics.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod claim;
mod custody;
mod error_log;
mod evictions;
mod file;
mod memory;
mod paths;
mod pool;
mod progress;
mod rbd;
mod seam;
mod words;

pub use claim::{ClaimRecord, Claimant, HandOver, Holder, StoredClaim, Tenure};
pub use custody::{
    Inspection, LockOwner, LockState, MultiTarget, Problem, Records, StepDone, StepOutcome,
    StorageEvent, StorageStep,
};
pub use file::{
    BackingFile, FileKey, FileRequest, FileVolume, FolderPool, FolderRequest, ForeignFormat, InUse,
    ServedPath, Tuning, UnfitFile, is_among_devices, keep_out_others,
};
pub use memory::MemoryVolume;
pub use paths::{HostPath, PathId};
pub use pool::{Draft, Pool, PoolVolume};
pub use progress::Progress;
pub use rbd::{CephPool, RbdRequest, RbdVolume};
pub use seam::{Buffers, Identity, QueueBuilder, Snapshot, Volume, VolumeIo, VolumeQueue};
