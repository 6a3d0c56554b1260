//! The target's admin commands. They wait for disks here, so that the control thread never does.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use zcstore_admin::{
    Administration, AwayClaim, ConnectionInfo, ConnectionNumber, Consequences, Eviction, Rehearsal,
    SnapshotInfo,
};
use zcstore_cli::Usage;
use zcstore_control::Handle;
use zcstore_nvme::Nqn;
use zcstore_protocol::control::ClaimSummary;
use zcstore_transport::TargetFabric;
use zcstore_volume::Progress;

use crate::Target;
use crate::admission::CommandResult;
use crate::catalog::ServedVolume;
use crate::control::{Evicting, away_claim};
use crate::load::{Loader, Occasion, Planned, Supplier};
use crate::pool_commands::Pin;
use crate::snapshot;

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
        let (served, _pin) = self.any_volume(volume)?;
        let released = release_claim(&self.target, served, self.timeout)
            .with_context(|| format!("the claim of volume '{volume}' has not been released"))?;
        log::warn!("volume '{volume}': an operator has released its claim");
        Ok(released.and_then(|claim| away_claim(volume, claim)))
    }

    fn readmit(&self, volume: &str, host: &str) -> anyhow::Result<()> {
        let nqn: Nqn = host.parse().map_err(Usage::new)?;
        let ((served, _pin), client) = (self.any_volume(volume)?, nqn.client());
        let result = self.target.call(move |target| target.readmit(&served, client))?;
        wait_for_record(&result.context("the volume has been removed")?, self.timeout)
            .context("nothing has changed")?;
        log::warn!("volume '{volume}': an operator has let NVMe host {nqn} back");
        Ok(())
    }

    fn evict(&self, id: ConnectionNumber) -> anyhow::Result<Eviction> {
        let evicting = self.target.call(move |target| target.evict(id))?;
        let Evicting { connections, keeps_id, result } = evicting.with_context(|| {
            format!("there is no {id}; `connections` lists those that there are")
        })?;
        wait_for_record(&result, self.timeout).context("the client has not been evicted")?;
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
        let made = (served.volume.prepare_snapshot(name))
            .and_then(|draft| {
                snapshot::make(&self.target, served, draft, self.timeout, &Progress::default())
            })
            .with_context(|| format!("cannot make a snapshot of volume '{volume}'"))?;
        log::info!("volume '{volume}': made the snapshot {}", made.snapshot);
        Ok(made)
    }
}

fn no_such_volume(name: &str) -> Usage {
    let name = name.escape_debug().to_string();
    if name.contains('/') {
        return Usage::new(format!(
            "there is no configured volume '{name}'; for a pool's, use `zcstore volume` or `zcstore snapshot`"
        ));
    }
    Usage::new(format!(
        "there is no volume '{name}'; `zcstore status` lists them, and without --config, the only one is 'default'"
    ))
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

    /// A configured volume, or a pool's, which stays open for as long as its pin lasts.
    fn any_volume(&self, name: &str) -> anyhow::Result<(Arc<ServedVolume>, Option<Pin>)> {
        let wanted = name.to_owned();
        let Some(key) = self.target.call(move |target| target.pooled_key(&wanted))? else {
            return Ok((self.available_volume(name)?, None));
        };
        let pin =
            Pin::new(&self.target, key, "an operator").map_err(|problem| anyhow!(problem.why))?;
        Ok((pin.served.clone(), Some(pin)))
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
}

/// Frees the claim of a client that is gone, and returns that claim.
pub fn release_claim(
    target: &Handle<Target>,
    served: Arc<ServedVolume>,
    timeout: Duration,
) -> anyhow::Result<Option<ClaimSummary>> {
    let result = target.call(move |target| target.release_claim(&served))?;
    wait_for_record(&result.context("it has been removed")?, timeout)
}

fn wait_for_record(
    result: &mpsc::Receiver<CommandResult>,
    timeout: Duration,
) -> anyhow::Result<Option<ClaimSummary>> {
    let silent = || {
        format!(
            "the volume's storage has not answered within {timeout:?}; the command takes effect when it does"
        )
    };
    Ok(result.recv_timeout(timeout).ok().with_context(silent)??)
}
