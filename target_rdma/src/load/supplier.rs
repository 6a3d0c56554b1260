//! Gives the running target what the loader has planned: for a reload, and by itself for whatever
//! has become available.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::Error;
use zcstore_control::Handle;
use zcstore_os::spawn_thread;
use zcstore_transport::TargetFabric;

use super::Loader;
use super::carrying_out::Committed;
use super::plan::Planned;
use crate::Target;

/// The shortest pause between two tries. It grows with what a try costs, up to the longest.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How long a file must have been left alone before it is opened without being asked for.
const QUIET: Duration = Duration::from_secs(3);

pub struct Supplier {
    target: Handle<Target>,
    loader: Mutex<Loader>,
    fabrics: Vec<Arc<dyn TargetFabric>>,
}

impl Supplier {
    /// Starts the thread that keeps trying the unavailable volumes and keys. It ends once the result
    /// has been dropped, so that the devices are closed before the process exits.
    pub fn start(
        target: Handle<Target>,
        loader: Loader,
        fabrics: Vec<Arc<dyn TargetFabric>>,
    ) -> io::Result<Arc<Self>> {
        let supplier = Arc::new(Self { target, loader: loader.into(), fabrics });
        let own = Arc::downgrade(&supplier);
        spawn_thread("recovery", move || {
            let mut took = Duration::ZERO;
            loop {
                thread::sleep((4 * took).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
                let Some(supplier) = own.upgrade() else { return };
                took = supplier.try_again();
            }
        })?;
        Ok(supplier)
    }

    pub fn loader(&self) -> MutexGuard<'_, Loader> {
        self.loader.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns how long that took.
    fn try_again(&self) -> Duration {
        let (mut loader, start) = (self.loader(), Instant::now());
        if let Err(error) = self.recover(&mut loader, QUIET) {
            log::debug!("cannot try the unavailable volumes again: {error:#}");
        }
        start.elapsed()
    }

    /// Serves what has become available. A file must have been left alone for `quiet`.
    pub fn recover(&self, loader: &mut Loader, quiet: Duration) -> anyhow::Result<()> {
        let Some(plan) = loader.plan_recovery(quiet)? else { return Ok(()) };
        let opened = loader.open(plan, &self.fabrics, None)?;
        if loader.has_news(&opened) {
            let catalog = opened.catalog();
            self.target.call(move |target| target.reload(catalog, false))?.map_err(Error::msg)?;
        }
        loader.commit(opened);
        Ok(())
    }

    /// Returns a line for each change, and for each connection that has been ended.
    pub fn carry_out(
        &self,
        loader: &mut Loader,
        plan: Planned,
        force: bool,
        timeout: Duration,
    ) -> anyhow::Result<Vec<String>> {
        let opened = loader.open(plan, &self.fabrics, Some(timeout))?;
        let catalog = opened.catalog();
        let reloaded =
            self.target.call(move |target| target.reload(catalog, force))?.map_err(Error::msg)?;
        let Committed { changes, grown } = loader.commit(opened);
        self.target
            .call(move |target| grown.iter().for_each(|volume| target.update_capacity(volume)))?;
        Ok([changes, reloaded.ended].concat())
    }
}
