//! An export's disk, from its claim to the release of that.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use zcstore_cli::say_ready;
use zcstore_client::{Access, Cause, Disk, DiskOptions, DiskStatus, Error, Request};
use zcstore_client_flags::blame_flags;

use super::health::HealthPage;
use super::state::State;

/// How long an export that is stopping waits for its last flush.
const FLUSH_TIME: Duration = Duration::from_millis(700);

const CHECK_FLAGS: &str = "Check --target, --tenant and --volume, or the relay's. ";

const NOT_FLUSHED: &str = "some changes have not been flushed";

pub const MAY_STAY_CLAIMED: &str = "the volume may stay claimed until this export is started and \
     stopped again, or until `zcstore volume release VOLUME` is run";

/// Its claim outlasts the process. So even an export that fails must end by calling
/// [`close`](Self::close), or [`leave`](Self::leave) if its user is still there.
#[must_use]
pub struct ExportedDisk {
    disk: Arc<Disk>,
    /// As it was when it was dropped, which can wait for a peer too.
    was_flushed: Arc<AtomicBool>,
    access: Access,
    state_path: PathBuf,
}

impl ExportedDisk {
    pub fn open(options: &DiskOptions, state: State, health: &HealthPage) -> anyhow::Result<Self> {
        let disk = Arc::new(Disk::open_with_state(options, state.file).map_err(blame_flags)?);
        // The target refuses only writers, and a backup of it would be of nothing.
        if disk.geometry().scratch {
            Disk::clone(&disk).close()?;
            bail!(
                "the target has only a scratch volume; start it with --backing-file FILE or --memory SIZE"
            );
        }
        health.show(&disk);
        let (was_flushed, access) = (Arc::default(), options.connection.access);
        Ok(Self { disk, was_flushed, access, state_path: state.path })
    }

    /// It starts afresh only if the last export has no users that can come back.
    pub fn open_for(
        has_users: bool,
        mut options: DiskOptions,
        state: State,
        health: &HealthPage,
    ) -> anyhow::Result<Self> {
        options.start_afresh = !has_users;
        Self::open(&options, state, health).map_err(|error| {
            let Some(&Error::State { cause, .. }) = error.downcast_ref() else { return error };
            let may_be_mistake = matches!(cause, Cause::OtherVolume | Cause::Invalid);
            let check = if may_be_mistake { CHECK_FLAGS } else { "" };
            if has_users && is_cured_afresh(cause) {
                anyhow!(
                    "{error}. {check}The last export's guest or client may reconnect, and must not be \
                     given other data. To go on without it, stop it, and then start this export once \
                     with --start-afresh"
                )
            } else if cause == Cause::OtherVolume {
                anyhow!("{error}. {check}If they are right, start this export once with --start-afresh")
            } else {
                error
            }
        })
    }

    /// What fails if the export has to exit without its peers' answers, and so loses something.
    pub fn loss_check(&self) -> impl FnOnce() -> anyhow::Result<()> + Send + use<> {
        let (disk, was_flushed) = (Arc::downgrade(&self.disk), self.was_flushed.clone());
        let has_claim = self.is_only_writer();
        move || {
            let is_flushed =
                disk.upgrade().map_or(was_flushed.load(Acquire), |disk| disk.is_flushed());
            match (is_flushed, has_claim) {
                (true, false) => Ok(()),
                (true, true) => bail!("{MAY_STAY_CLAIMED}"),
                (false, false) => bail!("{NOT_FLUSHED}"),
                (false, true) => bail!("{NOT_FLUSHED}, and {MAY_STAY_CLAIMED}"),
            }
        }
    }

    /// Whether it has the volume's claim.
    pub fn is_only_writer(&self) -> bool {
        self.access == Access::Exclusive && !self.geometry().read_only
    }

    /// What every write must be a multiple of. To write part of a block is to read, modify and
    /// write all of it, which could undo what another writer does to the rest.
    pub fn smallest_write(&self) -> u32 {
        if self.access == Access::ReadWrite { self.geometry().io_alignment as u32 } else { 1 }
    }

    pub fn state_path(&self) -> &Path {
        &self.state_path
    }

    /// Says that the export serves at `path`.
    pub fn say_ready(&self, path: &Path) {
        let geometry = self.geometry();
        let kind = if geometry.read_only { "read-only" } else { "writable" };
        say_ready(format_args!("ready on {}, {} bytes, {kind}", path.display(), geometry.capacity));
    }

    /// Leaves the claim and the state file to a successor, which is then the same client and knows
    /// what is unflushed.
    pub fn leave(self) -> anyhow::Result<()> {
        self.check_not_given_up()
    }

    /// Flushes, releases the claim and removes the state file. Nothing may use the disk any more.
    pub fn close(self) -> anyhow::Result<()> {
        self.end(Disk::close)
    }

    /// The same, but the state file stays, so that a successor serves this volume as it is now, or none.
    pub fn suspend(self) -> anyhow::Result<()> {
        self.end(Disk::suspend)
    }

    fn end(self, release: fn(Disk) -> Result<(), Error>) -> anyhow::Result<()> {
        self.check_not_given_up()?;
        let had_claim = self.is_only_writer();
        if !self.is_flushed() {
            let claim = if had_claim { ", so the export keeps its claim" } else { "" };
            self.flush().with_context(|| format!("{NOT_FLUSHED}{claim}"))?;
        } else if had_claim
            && !matches!(self.status(), DiskStatus::Connected | DiskStatus::StandingBy)
        {
            // This waits a moment for the connection that a release takes.
            let _ = self.flush();
        }
        match release(Disk::clone(&self)) {
            Err(error) if had_claim => bail!("{error}; {MAY_STAY_CLAIMED}"),
            // All is flushed, and nobody is kept out.
            Err(error) => log::info!("{error}"),
            Ok(()) => {}
        }
        Ok(())
    }

    fn check_not_given_up(&self) -> anyhow::Result<()> {
        match self.status() {
            DiskStatus::Ended(error) => bail!("the volume was given up: {error}"),
            _ => Ok(()),
        }
    }

    fn flush(&self) -> anyhow::Result<()> {
        let (mut queue, mut completions) = (self.open_queue(1)?, Vec::new());
        queue.submit(Request::flush())?;
        queue.wait(&mut completions, FLUSH_TIME);
        Ok(completions.pop().context("the volume does not answer")?.result?)
    }
}

/// Whether the state's client cannot be resumed for this cause, and a new one could start.
fn is_cured_afresh(cause: Cause) -> bool {
    !matches!(cause, Cause::Evicted | Cause::TimedOut | Cause::System | Cause::Denied)
}

impl Drop for ExportedDisk {
    fn drop(&mut self) {
        self.was_flushed.store(self.is_flushed(), Release);
    }
}

impl Deref for ExportedDisk {
    type Target = Disk;

    fn deref(&self) -> &Disk {
        &self.disk
    }
}
