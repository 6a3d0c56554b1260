//! The lock of a volume that several targets can serve. A target holds it while it has writers.
//!
//! Having the lock fences nobody, since the storage does not check writes against it, and anybody
//! may have broken it. So each login goes on a list before it takes the lock, and a new holder shuts
//! out all the others on that list.
//!
//! Breaking a live holder's lock cuts that off for good. It is done only for a client whose claim
//! that holder can no longer be serving, or for one that was told to take over.

use std::collections::VecDeque;

use zcstore_protocol::control::{Cause, Fault};
use zcstore_volume::{Claimant, LockOwner, LockState, Problem, StorageStep};

use super::events::Applicant;
use super::refusals;

/// How far this target has come with a volume's lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lock {
    /// The storage has nothing open for it.
    Closed,
    Open,
    Listed,
    Taken,
    /// Every earlier holder has been shut out.
    Cleared,
    /// The records have been read since then, and so can be trusted.
    Held,
}

impl Lock {
    pub fn after(self, step: &StorageStep, has_succeeded: bool) -> Self {
        match (step, has_succeeded) {
            (StorageStep::Inspect, _) => self.max(Self::Open),
            // A step that fails may have taken effect.
            (StorageStep::Enlist, _) | (StorageStep::Unlock, true) => Self::Listed,
            (StorageStep::Lock, true) => Self::Taken,
            (StorageStep::ShutOut, true) => Self::Cleared,
            // The volume gives up a login that cannot let go, and the next holder shuts that out.
            (StorageStep::Unlock, false) | (StorageStep::Unlist, _) => Self::Open,
            (StorageStep::Close, _) => Self::Closed,
            _ => self,
        }
    }

    /// The next step towards having nothing of the lock.
    pub fn step_to_let_go(self) -> Option<StorageStep> {
        match self {
            Self::Closed | Self::Open => None,
            Self::Listed => Some(StorageStep::Unlist),
            Self::Taken | Self::Cleared | Self::Held => Some(StorageStep::Unlock),
        }
    }
}

/// The steps that get this target the lock.
#[derive(Default)]
pub struct Acquisition {
    pub steps: VecDeque<StorageStep>,
    /// Whose lock to break if asking for it is in vain.
    if_refused: Option<LockOwner>,
}

impl Acquisition {
    /// For a client that the records allow to write or to amend them, or else for an operator.
    pub fn plan(
        state: LockState,
        writer: Option<&Applicant>,
        claimant: Option<&Claimant>,
    ) -> Result<Self, Fault> {
        // While a claim is on offer, the lock's holder may be handing it to another client.
        let own = writer.zip(claimant).filter(|(writer, claimant)| {
            writer.client.id == claimant.id && claimant.offer().is_none()
        });
        let may_break = writer.is_some_and(Applicant::takes_over)
            || own
                .is_some_and(|(writer, own)| writer.is_resuming() || writer.host.boot == own.boot);
        let (to_break, if_refused) = match state {
            LockState::Missing => return Err(refusals::no_lock()),
            LockState::Free | LockState::Ours => (None, None),
            LockState::Abandoned(owner) => (Some(owner), None),
            LockState::Stranger(owner) => (None, may_break.then_some(owner)),
            LockState::Target(owner) if may_break => (Some(owner), None),
            LockState::Target(_) if own.is_some() => return Err(refusals::other_boot(None)),
            LockState::Target(owner) => return Err(refusals::locked(&owner)),
        };
        let mut steps = VecDeque::from([StorageStep::Enlist]);
        steps.extend(to_break.map(StorageStep::BreakLock));
        steps.extend([StorageStep::Lock, StorageStep::ShutOut, StorageStep::Inspect]);
        Ok(Self { steps, if_refused })
    }

    /// Taking the lock has failed. Returns whether there is another way.
    pub fn insist(&mut self, problem: &Problem) -> bool {
        let Some(owner) = self.if_refused.take_if(|_| problem.cause == Cause::Locked) else {
            return false;
        };
        self.steps.push_front(StorageStep::Lock);
        self.steps.push_front(StorageStep::BreakLock(owner));
        true
    }
}
