//! What the admission machine is told, and what it has done. A `K` names a connection.

use jiff::Timestamp;
use zcstore_admin::Claim;
use zcstore_protocol::control::{
    Admission, ClaimSummary, Client, ClientId, Fault, Host, Intent, VolumeId,
};
use zcstore_volume::{Inspection, PathId, Problem, StepOutcome, StorageStep};

/// The controller that an applicant stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Controller {
    /// Unique at this target.
    pub number: u64,
    pub path: PathId,
    /// The one that its subsystem is named after.
    pub volume: VolumeId,
    /// Names the volume's cache, if it has one that can be lost.
    pub cache: Option<u32>,
    pub may_write: bool,
}

/// A connection that wants the volume.
#[derive(Clone, Debug)]
pub struct Applicant {
    pub client: Client,
    pub right: Claim,
    pub tenant: String,
    pub host: Host,
    pub since: Timestamp,
    /// How others are told of it when it is in their way.
    pub description: String,
    /// If its client is an NVMe host.
    pub controller: Option<Controller>,
}

impl Applicant {
    pub fn is_writer(&self) -> bool {
        self.right != Claim::ReadOnly
    }

    pub fn is_resuming(&self) -> bool {
        matches!(self.client.intent, Intent::Resume(_))
    }

    pub fn stands_by(&self) -> bool {
        matches!(self.client.intent, Intent::StandBy { .. })
    }

    pub fn takes_over(&self) -> bool {
        self.is_writer() && self.client.intent == Intent::TakeOver
    }
}

/// What an operator asks for.
#[derive(Clone, Copy, Debug)]
pub enum Command {
    /// Fence this client, and refuse it from now on.
    Evict(ClientId),
    /// Free the claim of a client that is gone. It is given the present time.
    Release(Timestamp),
    /// Let an NVMe host back, if it is refused. It is given the name of the volume's cache.
    Readmit(ClientId, Option<u32>),
}

/// A release gives the claim that it has freed, if there was one.
pub type CommandResult = Result<Option<ClaimSummary>, Fault>;

#[derive(Debug)]
pub enum Event<K> {
    /// Ends with [`Action::Admit`], [`Action::Refuse`] or [`Action::End`].
    Apply(K, Applicant),
    /// The connection starts nothing more.
    Fenced(K),
    /// Nothing of it can land any more, as of this time.
    Gone(K, Timestamp),
    /// Its client's claim is to end with it. Ends with [`Action::Released`].
    Release(K),
    /// Its NVMe host has shut its controller down, and is not going to replay anything.
    ShutDown(K),
    /// Commands end in the order that they came, each with [`Action::CommandEnded`].
    Command(Command),

    /// Answers [`Action::Start`].
    StepEnded(StepOutcome),
    /// This target has lost its hold on the storage.
    Lost(Problem),
    /// What other targets have made of the volume, as of this time.
    Observed(Inspection, Timestamp),

    /// Keep every change from the volume, for a snapshot. Ends with [`Action::WritesHeld`].
    HoldWrites,
    /// Answers [`Action::Hold`].
    Held(K),
    /// Ends that hold.
    ResumeWrites,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action<K> {
    /// Answer the connection's `Open`.
    Admit {
        key: K,
        admission: Admission,
        has_lasting_claim: bool,
    },
    /// Turn it away. Nothing of its attempt has been recorded.
    Refuse(K, Fault),
    /// Fence it, whether or not it has been admitted.
    End(K, Fault),
    Released(K, Result<(), Fault>),
    CommandEnded(CommandResult),

    /// Have the storage take a step. There is one at a time.
    Start(StorageStep),

    /// Have a writer give the volume nothing more, and report when that has finished the rest.
    Hold(K),
    /// The volume has no change under way.
    WritesHeld,
    Resume(K),
}
