//! What lists say of pools, and of their volumes and snapshots.

use std::time::{Duration, SystemTime};

use zcstore_protocol::control::VolumeId;
use zcstore_protocol::control::pool::{PoolInfo, VolumeInfo};

use crate::ClaimStatus;

/// One of a tenant's pools.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PoolStatus {
    /// Empty for a target's default tenant.
    pub tenant: String,
    /// What its volumes' names start with, before the slash.
    pub name: String,
    /// Whether it is on Ceph, where several targets can serve it.
    pub is_on_ceph: bool,
    /// Whether the tenant may open its volumes.
    pub may_use: bool,
    /// Whether the tenant may create, change and remove them.
    pub may_manage: bool,
    /// The limit on the total size of its volumes.
    pub max_size: Option<u64>,
    /// Its storage, or why that cannot be used.
    pub space: Result<PoolSpace, String>,
}

/// The storage under a pool, in bytes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PoolSpace {
    /// How much it can hold.
    pub total: u64,
    /// How much more it can take now.
    pub free: u64,
    pub(super) id: VolumeId,
}

/// A pool's volume, or a snapshot of one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PoolVolume {
    /// Its whole name, as [`Options::volume`](crate::Options::volume) takes it.
    pub name: String,
    /// In bytes.
    pub size: u64,
    /// The bytes that it has allocated, if the storage can tell. Blocks that files share count for each.
    pub used: Option<u64>,
    /// When a command made it.
    pub created: Option<SystemTime>,
    /// The file or the snapshot that it was made from.
    pub source: Option<String>,
    /// Its own limit on requests a second.
    pub max_iops: Option<u64>,
    /// Its own limit on bytes a second.
    pub max_bandwidth: Option<u64>,
    /// The claim that keeps other writers out.
    pub claim: Option<ClaimStatus>,
}

impl PoolStatus {
    pub(super) fn new(info: PoolInfo) -> Self {
        let space = info.space.map_err(|why| why.to_string());
        Self {
            tenant: info.tenant.to_string(),
            name: info.name.to_string(),
            is_on_ceph: info.is_multi_target,
            may_use: info.may_use,
            may_manage: info.may_manage,
            max_size: info.max_bytes,
            space: space.map(|space| PoolSpace {
                total: space.total_bytes,
                free: space.free_bytes,
                id: space.id,
            }),
        }
    }

    /// Whether two targets have described one pool.
    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        let differs =
            matches!((&self.space, &other.space), (Ok(one), Ok(other)) if one.id != other.id);
        self.name == other.name && self.is_on_ceph && other.is_on_ceph && !differs
    }
}

impl PoolVolume {
    pub(super) fn new(pool: &str, info: VolumeInfo) -> Self {
        let date = |seconds| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds));
        Self {
            name: format!("{pool}/{}", info.name),
            size: info.bytes,
            used: info.used_bytes,
            created: info.created.and_then(date),
            source: Some(info.source.to_string()).filter(|source| !source.is_empty()),
            max_iops: Some(info.limits.iops).filter(|&rate| rate > 0),
            max_bandwidth: Some(info.limits.bandwidth).filter(|&rate| rate > 0),
            claim: info.claim.map(ClaimStatus::new),
        }
    }
}
