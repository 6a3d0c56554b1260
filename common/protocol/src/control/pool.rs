//! The commands for pools. They need [`Features::POOLS`](super::Features::POOLS).
//!
//! A command is about whatever its connection has named: `POOL/`, a volume or a snapshot. So the name
//! that chooses the target is also the one whose rights are checked.

use serde::{Deserialize, Serialize};

use super::{Blob, ClaimSummary, Text, VolumeId};

/// What a client asks for. The target answers each with a [`Report`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    /// Send the next report on the last command.
    Continue,
    /// List the tenant's pools at this target, whatever the connection has named.
    Pools,
    /// List a pool's volumes, or a volume's snapshots.
    List,
    /// Create the volume.
    Create {
        /// A clone has its snapshot's size unless this gives another.
        size: Option<u64>,
        /// What it starts with.
        contents: Contents,
        /// It may be larger than the pool's whole storage.
        allows_oversize: bool,
    },
    /// Give the draft of an import its name.
    Publish,
    /// Grow the volume.
    Resize {
        /// To this many bytes.
        size: u64,
        /// As for [`Self::Create`].
        allows_oversize: bool,
    },
    /// Change the volume's limits.
    Limit(LimitChange),
    /// Remove the volume or the snapshot.
    Remove,
    /// Free the volume's claim. It need not be in a pool.
    Release,
    /// Make the snapshot.
    Snapshot,
    /// Give the snapshot's contents back to its volume.
    Rollback,
}

/// What a new volume holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Contents {
    /// Nothing.
    Zeros,
    /// What the snapshot of this name holds.
    Snapshot(Text),
    /// What the client writes to the [`Entry::Draft`]. The text says where that comes from.
    Import(Text),
}

/// A volume's own limits, for all its clients at one target together. Zero stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// Requests a second.
    pub iops: u64,
    /// Bytes a second, read and written.
    pub bandwidth: u64,
}

/// New values for some of the [`Limits`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each is that of the limits")]
pub struct LimitChange {
    pub iops: Option<u64>,
    pub bandwidth: Option<u64>,
}

impl LimitChange {
    /// The limits that follow `former`.
    pub fn applied_to(self, former: Limits) -> Limits {
        Limits {
            iops: self.iops.unwrap_or(former.iops),
            bandwidth: self.bandwidth.unwrap_or(former.bandwidth),
        }
    }
}

/// How far a command has come. One that fails is refused instead.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    /// It goes on, and has copied or compared this many bytes of that many.
    Working(u64, u64),
    /// A part of its result. Each [`Entry`] is encoded by itself, so that it can gain fields.
    Entries {
        /// As many as fit a message.
        entries: Vec<Blob>,
        /// Whether that is all.
        is_last: bool,
    },
}

/// One item of a command's result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Entry {
    /// One of a list.
    Pool(PoolInfo),
    /// The same.
    Volume(VolumeInfo),
    /// The volume to fill before [`Command::Publish`]. It is discarded when the connection ends.
    Draft(Text),
    /// All was as the command would have left it.
    Unchanged,
    /// The claim that has been freed.
    Released(ClaimSummary),
}

/// One of a tenant's pools.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolInfo {
    /// Empty for the default tenant.
    pub tenant: Text,
    /// Without a slash.
    pub name: Text,
    /// Whether it is on Ceph.
    pub is_multi_target: bool,
    /// Whether the tenant may open its volumes.
    pub may_use: bool,
    /// Whether the tenant may change which volumes it has.
    pub may_manage: bool,
    /// The limit on the total size of its volumes.
    pub max_bytes: Option<u64>,
    /// Its storage, or why that cannot be used.
    pub space: Result<Space, Text>,
}

/// The storage under a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Space {
    /// The same at every target that has this pool.
    pub id: VolumeId,
    /// How much it can hold.
    pub total_bytes: u64,
    /// How much more it can take now.
    pub free_bytes: u64,
}

/// A volume or a snapshot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeInfo {
    /// Without its pool.
    pub name: Text,
    /// Its size.
    pub bytes: u64,
    /// The space that it has allocated, if the storage can tell.
    pub used_bytes: Option<u64>,
    /// When a command made it, in seconds since 1970.
    pub created: Option<u64>,
    /// The file or the snapshot that it was made from. Empty if there is none.
    pub source: Text,
    /// Its own.
    pub limits: Limits,
    /// The claim that keeps other writers out.
    pub claim: Option<ClaimSummary>,
}
