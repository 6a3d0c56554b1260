//! The limits on what this process may map: `ulimit -v` and `ulimit -d`.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::host;

/// What is always left to the heap, since a failed allocation there aborts the process.
const HEAP_RESERVE: u64 = 4 << 20;

/// What has been promised and may not have been mapped yet.
static PROMISED: AtomicU64 = AtomicU64::new(0);

/// A limit that is set.
pub struct MappingLimit {
    pub limit: u64,
    pub used: u64,
    /// Its names for `ulimit` and for systemd.
    pub flag: &'static str,
    pub setting: &'static str,
}

/// The limits that a private or a shared mapping counts against.
pub fn mapping_limits(is_private: bool) -> impl Iterator<Item = MappingLimit> {
    let limits = [(Resource::As, "VmSize:", "-v", "AS"), (Resource::Data, "VmData:", "-d", "DATA")];
    let limits = limits.into_iter().take(if is_private { 2 } else { 1 });
    limits.filter_map(|(resource, label, flag, setting)| {
        let limit = getrlimit(resource).current?;
        let used = host::kibibytes("/proc/self/status", label).unwrap_or(0);
        Some(MappingLimit { limit, used, flag, setting })
    })
}

/// What may still be mapped privately, if a limit is set.
pub fn unmapped_bytes() -> Option<u64> {
    mapping_limits(true).map(|it| it.limit.saturating_sub(it.used)).min()
}

/// The sum of all present [`Headroom`]s.
pub fn promised_bytes() -> u64 {
    PROMISED.load(Relaxed)
}

/// Room under the limits that is kept for one user, until it is dropped.
#[derive(Debug)]
pub struct Headroom(u64);

impl Headroom {
    /// Fails as `mmap` would, but while there is still room to report the failure.
    pub(crate) fn for_mapping(bytes: u64, is_private: bool) -> Result<Self, Errno> {
        let promised = PROMISED.fetch_add(bytes, Relaxed).saturating_add(bytes);
        let headroom = Self(bytes);
        let fits = |it: MappingLimit| promised <= it.limit.saturating_sub(it.used + HEAP_RESERVE);
        if mapping_limits(is_private).all(fits) { Ok(headroom) } else { Err(Errno::NOMEM) }
    }

    /// Room for `bytes` on the heap. Drop it once they have been allocated.
    pub fn for_heap(bytes: u64) -> std::io::Result<Self> {
        host::check_available_memory(bytes + HEAP_RESERVE)?;
        Ok(Self::for_mapping(bytes, true)?)
    }
}

impl Drop for Headroom {
    fn drop(&mut self) {
        PROMISED.fetch_sub(self.0, Relaxed);
    }
}
