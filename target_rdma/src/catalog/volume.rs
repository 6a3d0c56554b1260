//! A volume that is open. It stays the same one through any number of catalogs and names.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use zcstore_control::{Footprint, JobGroup};
use zcstore_protocol::Capacity;
use zcstore_transport::{TargetFabric, VolumeRegistration};
use zcstore_volume::{Pool, Volume};

use super::stand_in::StandIn;

/// Names a volume among all that this process has opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct VolumeKey(u64);

impl VolumeKey {
    fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }

    /// That of the jobs that wait for its storage.
    pub(crate) fn job_group(self) -> JobGroup {
        JobGroup(self.0)
    }
}

/// A volume that is ready to be served. Dropping it may block.
pub struct ServedVolume {
    pub(crate) key: VolumeKey,
    pub(crate) volume: Arc<dyn Volume>,
    /// What its queues accept.
    pub(crate) capacity: Capacity,
    /// Whether it only stands in for a volume that could not be opened.
    pub(crate) is_absent: bool,
    /// The pool that it stands for. Only observers connect to it then.
    pub(crate) pool: Option<Arc<ServedPool>>,
    _registrations: Vec<Option<VolumeRegistration>>,
}

pub struct ServedPool {
    pub storage: Box<dyn Pool>,
    sizing: Mutex<()>,
}

impl ServedPool {
    /// Held from the check of a new size or limit to its effect, and while a draft gets its name.
    pub fn hold_sizing(&self) -> MutexGuard<'_, ()> {
        self.sizing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ServedVolume {
    /// Registers a volume's memory, if it has any, with each of `fabrics`. This may block.
    pub fn new(
        volume: Arc<dyn Volume>,
        fabrics: &[Arc<dyn TargetFabric>],
    ) -> io::Result<Arc<Self>> {
        let registrations = volume
            .pages()
            .into_iter()
            .flat_map(|pages| fabrics.iter().map(|it| it.register_volume(pages)));
        Ok(Arc::new(Self {
            _registrations: registrations.collect::<io::Result<_>>()?,
            key: VolumeKey::next(),
            is_absent: false,
            pool: None,
            capacity: Capacity::new(volume.geometry().capacity),
            volume,
        }))
    }

    pub(crate) fn absent(why: String, is_durable: bool) -> Arc<Self> {
        Self::stand_in(StandIn { why: Some(why), is_durable }, None)
    }

    pub(crate) fn of_pool(storage: Box<dyn Pool>) -> Arc<Self> {
        let pool = Arc::new(ServedPool { storage, sizing: Mutex::default() });
        Self::stand_in(StandIn { why: None, is_durable: true }, Some(pool))
    }

    fn stand_in(volume: StandIn, pool: Option<Arc<ServedPool>>) -> Arc<Self> {
        Arc::new(Self {
            key: VolumeKey::next(),
            is_absent: volume.why.is_some(),
            volume: Arc::new(volume),
            capacity: Capacity::new(0),
            pool,
            _registrations: Vec::new(),
        })
    }

    /// Whether other targets can serve it, or its volumes, too.
    pub(crate) fn is_multi_target(&self) -> bool {
        self.volume.multi_target().is_some()
            || self.pool.as_ref().is_some_and(|pool| pool.storage.is_multi_target())
    }

    /// Why it could not be opened, if so.
    pub(crate) fn absence(&self) -> Option<String> {
        self.volume.problem().filter(|_| self.is_absent).map(|problem| problem.why)
    }

    pub(crate) fn footprint(&self) -> Footprint {
        Footprint::volume(self.volume.pages().map(|it| it.bytes() as u64))
    }
}
