//! The target's admin commands. They wait for disks here, so that the control thread never does.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, bail, ensure};
use zcstore_admin::{
    Administration, AwayClaim, ConnectionInfo, ConnectionNumber, Consequences, Eviction, Rehearsal,
    SnapshotInfo,
};
use zcstore_cli::Usage;
use zcstore_control::Handle;
use zcstore_protocol::control::ClaimSummary;
use zcstore_transport::TargetFabric;

use crate::Target;
use crate::admission::CommandResult;
use crate::catalog::ServedVolume;
use crate::control::{Evicting, away_claim};
use crate::load::{Loader, Occasion, Planned, Supplier};

const FENCE_POLL: Duration = Duration::from_millis(2);

#[derive(Clone)]
pub struct TargetAdmin {
    target: Handle<Target>,
    supplier: Arc<Supplier>,
    /// How long a volume may take to finish the requests that it has.
    timeout: Duration,
}

impl Administration for TargetAdmin {
    fn reload(&self, force: bool) -> anyhow::Result<Vec<String>> {
        let mut loader = self.supplier.loader();
        let plan = loader.plan_for(Occasion::Reload)?;
        let needs_recovery = plan.needs_recovery();
        // The target checks its part again, but by then files have been created.
        if let Some(why) = self.foresee(&loader, &plan)?.refusal(force) {
            bail!(why);
        }
        let lines = self.supplier.carry_out(&mut loader, plan, force, self.timeout)?;
        if needs_recovery {
            self.supplier.recover(&mut loader, Duration::ZERO)?;
        }
        Ok([lines, loader.troubles()].concat())
    }

    fn rehearse_reload(&self, force: bool) -> anyhow::Result<Rehearsal> {
        let mut loader = self.supplier.loader();
        let plan = loader.plan_for(Occasion::Rehearsal)?;
        Ok(Rehearsal::new(loader.rehearse(&plan), self.foresee(&loader, &plan)?, force))
    }

    fn connections(&self) -> anyhow::Result<Vec<ConnectionInfo>> {
        let mut connections = self.target.call(|it| it.connections())?;
        connections.sort_by_key(|it| it.id);
        Ok(connections)
    }

    fn away_claims(&self) -> anyhow::Result<Vec<AwayClaim>> {
        Ok(self.target.call(|target| target.away_claims())?)
    }

    fn release(&self, volume: &str) -> anyhow::Result<Option<AwayClaim>> {
        self.available_volume(volume)?;
        let wanted = volume.to_owned();
        let result = self.target.call(move |target| target.release_claim(&wanted))?;
        let released = self
            .wait_for_record(&result.ok_or_else(|| no_such_volume(volume))?)
            .with_context(|| format!("the claim of volume '{volume}' has not been released"))?;
        log::warn!("volume '{volume}': an operator has released its claim");
        Ok(released.and_then(|claim| away_claim(volume, claim)))
    }

    fn evict(&self, id: ConnectionNumber) -> anyhow::Result<Eviction> {
        let evicting = self.target.call(move |target| target.evict(id))?;
        let Evicting { connections, keeps_id, result } = evicting.with_context(|| {
            format!("there is no {id}; `connections` lists those that there are")
        })?;
        self.wait_for_record(&result).context("the client has not been evicted")?;
        let start = Instant::now();
        loop {
            let numbers = connections.clone();
            if !self.target.call(move |target| target.has_any_of(&numbers))? {
                return Ok(Eviction { connections, stays_out: keeps_id });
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
        let served = self.available_volume(volume)?;
        let made = self
            .make_snapshot(served, name)
            .with_context(|| format!("cannot make a snapshot of volume '{volume}'"))?;
        log::info!("volume '{volume}': made the snapshot {}", made.snapshot);
        Ok(made)
    }
}

fn no_such_volume(name: &str) -> Usage {
    let name = name.escape_debug();
    Usage::new(format!("there is no volume '{name}'; without --config, the only one is 'default'"))
}

impl TargetAdmin {
    /// From now on, volumes that are unavailable are tried again.
    pub fn start(
        target: Handle<Target>,
        loader: Loader,
        fabrics: Vec<Arc<dyn TargetFabric>>,
        timeout: Duration,
    ) -> io::Result<Self> {
        Ok(Self { supplier: Supplier::start(target.clone(), loader, fabrics)?, target, timeout })
    }

    fn foresee(&self, loader: &Loader, plan: &Planned) -> anyhow::Result<Consequences> {
        let draft = plan.draft();
        let mut consequences = self.target.call(move |target| target.foresee(&draft))?;
        loader.harms(plan).into_iter().for_each(|harm| consequences.harm(harm));
        Ok(consequences)
    }

    fn available_volume(&self, name: &str) -> anyhow::Result<Arc<ServedVolume>> {
        let wanted = name.to_owned();
        let served = self.target.call(move |target| target.volume(&wanted))?;
        let served = served.ok_or_else(|| no_such_volume(name))?;
        match served.volume.problem().filter(|_| served.volume.multi_target().is_none()) {
            Some(problem) => bail!("volume '{name}' is unavailable: {}", problem.why),
            None => Ok(served),
        }
    }

    fn wait_for_record(
        &self,
        result: &mpsc::Receiver<CommandResult>,
    ) -> anyhow::Result<Option<ClaimSummary>> {
        let silent = || {
            format!(
                "the volume's storage has not answered within {:?}; the command takes effect when it does",
                self.timeout
            )
        };
        Ok(result.recv_timeout(self.timeout).ok().with_context(silent)??)
    }

    fn make_snapshot(&self, served: Arc<ServedVolume>, name: &str) -> anyhow::Result<SnapshotInfo> {
        let mut snapshot = served.volume.prepare_snapshot(name)?;
        let (volume, start) = (served.clone(), Instant::now());
        if !snapshot.needs_hold() {
            snapshot.capture()?;
            let held_seconds = start.elapsed().as_secs_f64();
            return Ok(SnapshotInfo { snapshot: snapshot.finish()?, held_seconds });
        }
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
