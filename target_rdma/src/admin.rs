//! The target's admin commands. They wait for disks here, so that the control thread never does.

use std::sync::mpsc;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, ensure};
use zcstore_admin::{Administration, ConnectionInfo, ConnectionNumber, Eviction, SnapshotInfo};
use zcstore_cli::Usage;
use zcstore_control::Handle;
use zcstore_os::spawn_thread;
use zcstore_transport::TargetFabric;

use crate::Target;
use crate::catalog::ServedVolume;
use crate::load::{Committed, Loader};

const FENCE_POLL: Duration = Duration::from_millis(2);

pub struct TargetAdmin {
    pub target: Handle<Target>,
    pub loader: Mutex<Loader>,
    pub fabrics: Vec<Arc<dyn TargetFabric>>,
    /// How long a volume may take to finish the requests that it has.
    pub timeout: Duration,
}

impl Administration for TargetAdmin {
    fn reload(&self, force: bool) -> anyhow::Result<Vec<String>> {
        let mut loader = self.loader.lock().unwrap_or_else(PoisonError::into_inner);
        let plan = loader.plan()?;
        if !force {
            // The target checks this again, but by then files have been created.
            let kept = plan.kept_volumes();
            self.target.call(move |it| it.check_removals(&kept))?.map_err(Error::msg)?;
        }
        let opened = loader.open(plan, &self.fabrics, Some(self.timeout))?;
        let catalog = opened.catalog();
        let reloaded =
            self.target.call(move |it| it.reload(catalog, force))?.map_err(Error::msg)?;
        let Committed { changes, grown } = loader.commit(opened);
        self.target.call(move |target| grown.iter().for_each(|it| target.update_capacity(it)))?;
        Ok([changes, reloaded.ended].concat())
    }

    fn connections(&self) -> anyhow::Result<Vec<ConnectionInfo>> {
        let mut connections = self.target.call(|it| it.connections())?;
        connections.sort_by_key(|it| it.id);
        Ok(connections)
    }

    fn evict(&self, id: ConnectionNumber) -> anyhow::Result<Eviction> {
        // Once it is fenced, it could turn to another target before that knew of its eviction.
        let shared = self.target.call(move |it| it.shared_client(id))?;
        let stored_early = shared.map(|(served, client)| {
            // A cluster that does not answer must not delay the fence for ever.
            let (tell, told) = mpsc::channel();
            spawn_thread("eviction", move || {
                drop(tell.send(served.volume.store_eviction(client)))
            })?;
            told.recv_timeout(self.timeout).context("its storage does not answer")?
        });
        let evicting = self.target.call(move |it| it.evict(id))?;
        let evicting = evicting.with_context(|| {
            format!("there is no {id}; `connections` lists those that there are")
        })?;
        if let Some(client) = evicting.client {
            match stored_early {
                Some(stored) => stored.context(
                    "the client is evicted here, but could return through another target",
                )?,
                None => evicting.volume.volume.store_eviction(client).context(
                    "the client is evicted, but could return after a restart of the target",
                )?,
            }
        }
        let start = Instant::now();
        loop {
            let numbers = evicting.connections.clone();
            if !self.target.call(move |it| it.has_any_of(&numbers))? {
                return Ok(Eviction {
                    connections: evicting.connections,
                    stays_out: evicting.client.is_some(),
                });
            }
            ensure!(
                start.elapsed() < self.timeout,
                "the client is evicted, but its last requests have not ended within {:?}; no other \
                 writer is admitted until they have",
                self.timeout
            );
            std::thread::sleep(FENCE_POLL);
        }
    }

    fn snapshot(&self, volume: &str, name: &str) -> anyhow::Result<SnapshotInfo> {
        let wanted = volume.to_owned();
        let served = self.target.call(move |it| it.volume(&wanted))?;
        let served = served.ok_or_else(|| {
            Usage::new(format!(
                "there is no volume '{}'; without --config, the only one is 'default'",
                volume.escape_debug()
            ))
        })?;
        let made = self
            .make_snapshot(served, name)
            .with_context(|| format!("cannot make a snapshot of volume '{volume}'"))?;
        log::info!("volume '{volume}': made the snapshot {}", made.snapshot);
        Ok(made)
    }
}

impl TargetAdmin {
    fn make_snapshot(&self, served: Arc<ServedVolume>, name: &str) -> anyhow::Result<SnapshotInfo> {
        let mut snapshot = served.volume.prepare_snapshot(name)?;
        let (volume, start) = (served.clone(), Instant::now());
        let held = self.target.call(move |it| it.hold_writes(&volume))?.map_err(Error::msg)?;
        let idle = held.recv_timeout(self.timeout).ok();
        let captured = idle
            .with_context(|| format!("its requests have not ended within {:?}", self.timeout))
            .and_then(|()| snapshot.capture());
        self.target.call(move |it| it.resume_writes(&served))?;
        let held_seconds = start.elapsed().as_secs_f64();
        captured?;
        Ok(SnapshotInfo { snapshot: snapshot.finish()?, held_seconds })
    }
}
