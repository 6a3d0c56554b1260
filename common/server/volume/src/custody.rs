//! What a volume's storage does for admission: it keeps the records, and has a lock if several
//! targets can serve it.
//!
//! The target decides, and the volume only carries out steps. So the same decisions run on a file,
//! on Ceph and in the simulator.

use std::collections::BTreeSet;
use std::time::SystemTime;
use std::{fmt, io};

use zcstore_protocol::Status;
use zcstore_protocol::control::{Cause, ClaimSummary, ClientId, Text, VolumeId};

use crate::claim::{ClaimRecord, Claimant, StoredClaim, Tenure};
use crate::error_log::status_of;
use crate::paths::{HostPath, PathId};

/// What a target has its volume's storage do. Only a [`MultiTarget`] volume gets more than the
/// first five, except that any gets [`Self::Unlock`] when its target stops.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StorageStep {
    /// Replace the claim, so that it survives a loss of power.
    StoreClaim(ClaimRecord),
    /// Add an eviction in the same way.
    StoreEviction(ClientId),
    /// Add or replace a path. If it has no cache, the volume is flushed first.
    StorePath(HostPath),
    /// Flush the volume, and remove a path.
    RemovePath(ClientId, PathId),
    /// Remove a host's paths and its eviction.
    Readmit(ClientId),
    /// Get ready for queues, look at the lock, and then read the records.
    Inspect,
    /// Add this login to the list of those that may hold the lock.
    Enlist,
    /// Fail with [`Cause::Locked`] if the lock's holder answers.
    CheckSilent,
    /// Make sure that this owner can never write again, and free the lock if it still has it.
    BreakLock(LockOwner),
    /// Take the lock, and ask its owner for it if it has one. Fails with [`Cause::Locked`] if that
    /// refuses or is silent.
    Lock,
    /// Make sure that no other login on the list can ever write again, and remove them from it.
    ShutOut,
    /// Release the lock. No change is under way.
    Unlock,
    /// Remove this login from the list.
    Unlist,
    /// Let go of what queues need. There are none.
    Close,
}

impl StorageStep {
    pub(crate) fn change_paths(&self, paths: &mut Vec<HostPath>) {
        match *self {
            Self::StorePath(new) => {
                paths.retain(|path| path.key() != new.key());
                paths.push(new);
            }
            Self::RemovePath(host, id) => paths.retain(|path| path.key() != (host, id)),
            Self::Readmit(host) => paths.retain(|path| path.host != host),
            _ => {}
        }
    }
}

/// Only [`StorageStep::Inspect`] has a result.
pub type StepOutcome = Result<Option<Inspection>, Problem>;

/// Is called once, on any thread, when a step has ended.
pub type StepDone = Box<dyn FnOnce(StepOutcome) + Send>;

/// What is stored about who may use a volume.
#[derive(Clone, Debug)]
pub struct Records {
    /// Its claim.
    pub claim: StoredClaim,
    /// The clients that are kept out, or why that is not known.
    pub evictions: Result<BTreeSet<ClientId>, Problem>,
    /// The paths of NVMe hosts, or why they are not known.
    pub paths: Result<Vec<HostPath>, Problem>,
}

impl Default for Records {
    fn default() -> Self {
        Self { claim: StoredClaim::None, evictions: Ok(BTreeSet::new()), paths: Ok(Vec::new()) }
    }
}

impl Records {
    /// The client that keeps other writers out even while it is away.
    pub fn lasting_claimant(&self) -> Option<&Claimant> {
        let is_evicted = |id| self.evictions.as_ref().is_ok_and(|evicted| evicted.contains(id));
        let has_no_path =
            |id| self.paths.as_ref().is_ok_and(|paths| paths.iter().all(|path| path.host != id));
        let claimant = self.claim.record()?.claimant()?;
        let has_left = claimant.is_nvme && has_no_path(claimant.id);
        (claimant.tenure != Tenure::Transient && !is_evicted(&claimant.id) && !has_left)
            .then_some(claimant)
    }

    /// Makes the change that a step makes to what is stored.
    pub fn apply(&mut self, step: &StorageStep) {
        match (step, &mut self.evictions) {
            (StorageStep::StoreClaim(claim), _) => self.claim = StoredClaim::Some(claim.clone()),
            (StorageStep::StoreEviction(client), Ok(evicted)) => _ = evicted.insert(*client),
            (StorageStep::Readmit(host), Ok(evicted)) => _ = evicted.remove(host),
            _ => {}
        }
        if let Ok(paths) = &mut self.paths {
            step.change_paths(paths);
        }
    }

    /// The claim that keeps other writers out, if any does. If nobody saw its client leave, that is
    /// taken to have been there until `maybe_used_at`, so that it never looks long gone.
    pub fn claim_summary(&self, is_connected: bool, maybe_used_at: u64) -> Option<ClaimSummary> {
        let claimant =
            if is_connected { self.claim.record()?.claimant() } else { self.lasting_claimant() }?;
        Some(ClaimSummary {
            tenant: Text::of(&claimant.tenant),
            host: Text::of(&claimant.host),
            away_since: (!is_connected).then(|| claimant.away_since(maybe_used_at)),
        })
    }

    /// The same for a volume that this target does not have open.
    pub(crate) fn claim_at_rest(&self, is_connected: bool) -> Option<ClaimSummary> {
        self.claim_summary(
            is_connected,
            SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        )
    }

    /// Fails if a client may come back for the volume.
    pub(crate) fn check_unclaimed(&self) -> Result<(), Problem> {
        let who = match self.lasting_claimant() {
            Some(Claimant { tenant, host, .. }) => format!("tenant '{tenant}' on host '{host}'"),
            None if self.claim == StoredClaim::Unreadable => "a client that cannot be told".into(),
            None => return Ok(()),
        };
        let why = format!(
            "it is claimed by {who}; stop that client, or if it is gone for good, run `zcstore volume release`"
        );
        Err(Problem::new(Cause::Claimed, why))
    }
}

/// A volume that several targets can serve. No method waits for the storage.
pub trait MultiTarget {
    /// Says where its events go, from any thread. It is called before any step.
    fn subscribe(&self, on_event: Box<dyn Fn(StorageEvent) + Send + Sync>);

    /// Whether its identity and its size have been found out.
    fn is_known(&self) -> bool;

    /// Why it could not be used when that was last tried.
    fn problem(&self) -> Option<Problem>;
}

/// What a multi-target volume tells its target without being asked.
#[derive(Debug)]
pub enum StorageEvent {
    /// It no longer has the lock, and none of its queues works any more. A later step uses a new login.
    Lost(Problem),
    /// Its size may have changed, or the limits of a pool's volume.
    Resized,
    /// What other targets have made of it lately.
    Observed(Inspection),
}

/// Why a volume's storage cannot be used, at least for now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// [`Cause::Unreachable`] if the storage does not answer.
    pub cause: Cause,
    /// A sentence, with the fix.
    pub why: String,
}

impl Problem {
    /// See the fields.
    pub fn new(cause: Cause, why: impl fmt::Display) -> Self {
        Self { cause, why: why.to_string() }
    }
}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        anyhow::Error::from(error).into()
    }
}

impl From<anyhow::Error> for Problem {
    fn from(error: anyhow::Error) -> Self {
        match error.root_cause().downcast_ref().map(status_of) {
            Some(Status::NO_SPACE) => {
                Self::new(Cause::NoSpace, format!("{error:#}; make room in the pool's storage"))
            }
            _ => Self::new(Cause::Unavailable, format!("{error:#}")),
        }
    }
}

/// What the storage says of a multi-target volume.
#[derive(Clone, Debug)]
pub struct Inspection {
    /// Which volume has its name now.
    pub volume: VolumeId,
    /// Who has its lock.
    pub lock: LockState,
    /// As whichever target has stored them.
    pub records: Records,
}

/// Who has a volume's lock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LockState {
    /// It has none, and so can have no writer.
    Missing,
    /// Nobody.
    Free,
    /// This target.
    Ours,
    /// A login that is on the list and seems alive. It may be just taking or releasing the lock.
    Target(LockOwner),
    /// One that seems alive and is not on the list, such as an `rbd` command.
    Stranger(LockOwner),
    /// One that the storage knows to be gone.
    Abandoned(LockOwner),
}

/// A lock's holder, as the storage names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LockOwner(pub String);
