//! Whether what an open image answers can be believed.
//!
//! librbd takes any object that it cannot find for a hole. So once a snapshot or an image has
//! been deleted, reads succeed with wrong bytes. Ceph does not delete an image that is being watched,
//! but nothing protects a snapshot, a pool, or an image whose watch has lapsed.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use zcstore_rbd::{Error, Image, LockWatch, Pool};

/// For how long a watch is sure to last. Ceph ends one whose client has been silent for half a minute.
const WATCH_LASTS: Duration = Duration::from_secs(15);

/// Dropping it may wait for the cluster.
pub struct Guard {
    pools: Mutex<Vec<Pool>>,
    /// Until when the image cannot be deleted.
    safe_until: Mutex<Instant>,
    lock_watch: Mutex<Option<LockWatch>>,
    /// Whether another client has had the lock since that was last asked.
    has_seen_stranger: Arc<AtomicBool>,
    on_stranger: Arc<dyn Fn() + Send + Sync>,
}

impl Guard {
    /// `on_stranger` is called, on any thread, when [`Self::has_seen_stranger`] has news.
    pub fn new(
        image: &Image,
        on_stranger: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let guard = Self {
            pools: Mutex::default(),
            safe_until: Mutex::new(Instant::now()),
            lock_watch: Mutex::default(),
            has_seen_stranger: Arc::default(),
            on_stranger: Arc::new(on_stranger),
        };
        if image.is_watched() {
            guard.watch_lock(image)?;
        }
        guard.renew(image)?;
        Ok(guard)
    }

    /// Fails if the requests that have ended by now may have gone to a deleted pool. This never waits.
    pub fn check_pools(&self) -> Result<(), Error> {
        locked(&self.pools).iter().try_for_each(Pool::check_presence)
    }

    /// Whether the reads that have ended by now can do without [`Self::confirm`].
    pub fn is_safe(&self) -> bool {
        Instant::now() < *locked(&self.safe_until)
    }

    /// Fails unless the reads that have ended by now were of the image as it was opened.
    pub fn confirm(&self, image: &Image) -> Result<(), Error> {
        let start = Instant::now();
        self.check_pools()?;
        image.check_presence()?;
        if image.is_watched() {
            *locked(&self.safe_until) = start + WATCH_LASTS;
        } else if image.client().name().snapshot.is_none() {
            // Nobody tells this handle of anything.
            if image.present_bytes()? != image.bytes()? {
                return Err(Error::Changed("the image has been resized".into()));
            }
            if image.locker()?.is_some_and(|locker| !locker.is_manual) {
                self.has_seen_stranger.store(true, Relaxed);
            }
        }
        Ok(())
    }

    /// Confirms the image, and finds its pools again, since a flattened clone needs fewer.
    pub fn renew(&self, image: &Image) -> Result<(), Error> {
        self.confirm(image)?;
        let mut pools = image.pools()?;
        std::mem::swap(&mut pools, &mut locked(&self.pools));
        Ok(())
    }

    /// Whether another client may have had the lock since the last call, however briefly.
    pub fn has_seen_stranger(&self, image: &Image) -> Result<bool, Error> {
        let has_lapsed = locked(&self.lock_watch).as_ref().is_some_and(|watch| !watch.catch_up());
        if has_lapsed {
            self.watch_lock(image)?;
        }
        Ok(self.has_seen_stranger.swap(false, Relaxed) || has_lapsed)
    }

    fn watch_lock(&self, image: &Image) -> Result<(), Error> {
        let (has_seen, on_stranger) = (self.has_seen_stranger.clone(), self.on_stranger.clone());
        let watch = LockWatch::new(image, move || {
            has_seen.store(true, Relaxed);
            on_stranger();
        })?;
        *locked(&self.lock_watch) = Some(watch);
        Ok(())
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
