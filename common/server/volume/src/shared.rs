//! A volume that several targets can serve. Its storage has a lock, so that one of them writes.
//!
//! The target decides who gets the lock, and the volume only carries out its steps. So the same
//! decisions run on Ceph and in the simulator.

use zcstore_protocol::control::{Cause, ClientId};

use crate::StoredClaim;

/// No method waits for the storage.
pub trait SharedVolume {
    /// Says where its events go, from any thread. It is called before any step.
    fn subscribe(&self, on_event: Box<dyn Fn(SharedEvent) + Send + Sync>);

    /// Starts a step, which ends with [`SharedEvent::StepEnded`]. There is one step at a time.
    fn start(&self, step: SharedStep);

    /// Whether its identity and its size have been found out.
    fn is_known(&self) -> bool;

    /// Why it could not be used when that was last tried.
    fn problem(&self) -> Option<Problem>;
}

/// What a target has its shared volume do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SharedStep {
    /// Get ready for queues, and look at the lock, the claim and this client's eviction.
    Inspect(Option<ClientId>),
    /// Take the lock. If an owner is given, first make sure that it can never write again.
    Lock(Option<LockOwner>),
    /// Release the lock. No change is under way.
    Unlock,
    /// Let go of what queues need. There are none.
    Close,
}

/// What a shared volume tells its target.
#[derive(Debug)]
pub enum SharedEvent {
    /// Only [`SharedStep::Inspect`] has a result.
    StepEnded(Result<Option<Inspection>, Problem>),
    /// It no longer has the lock, and none of its queues works any more. If a claim cannot be
    /// stored, this comes before that is reported as done.
    Lost(Problem),
    /// Its size may have changed.
    Resized,
}

/// Why a shared volume cannot be used, at least for now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// [`Cause::Unreachable`] if the storage does not answer.
    pub cause: Cause,
    /// A sentence, with the fix.
    pub why: String,
}

/// What the storage says of a volume. The lock is looked at before the claim.
#[derive(Clone, Debug)]
pub struct Inspection {
    /// Who has its lock.
    pub lock: LockState,
    /// Its last claim, at whichever target.
    pub claim: StoredClaim,
    /// Whether the client that was asked about has been evicted, at whichever target.
    pub is_evicted: bool,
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
    /// Another, which the storage takes to be alive.
    Held(LockOwner),
    /// Another, which the storage knows to be gone.
    Abandoned(LockOwner),
}

/// A lock's holder, as the storage names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LockOwner(pub String);
