//! Who opens a connection, and how that relates to its earlier ones.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::features::Features;
use super::values::{Text, VolumeId};

/// Names a client across its connections. It is random, and no message reveals it to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClientId(pub [u8; 16]);

/// Rises with each connection that a client tries to open. A client never uses one twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch(pub u64);

/// Rises whenever the right to write a volume passes to somebody else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Generation(pub u64);

/// Names one run of a machine's kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BootId(pub [u8; 16]);

/// The machine that a client runs on, as the client describes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    /// Only for people to read.
    pub name: Text,
    /// Tells a client from its clone.
    pub boot: BootId,
    /// Whether it stores the client's id persistently. The client can then come back for its claim.
    pub keeps_id: bool,
}

/// Who opens a connection. The target fences the same client's older connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Client {
    /// The same for all its connections.
    pub id: ClientId,
    /// This connection's.
    pub epoch: Epoch,
    /// What it expects of the volume.
    pub intent: Intent,
}

/// What a client expects of the volume that it opens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intent {
    /// Nothing about its past. A writer is refused while another has the claim.
    #[default]
    New,
    /// It is as the client left it. If not, the client is refused and nothing changes.
    Resume(Admission),
    /// Its present writers are to be fenced.
    TakeOver,
    /// It wants no claim for now, and is admitted as a reader. If it has the claim, that changes first.
    StandBy {
        /// The claim of this admission is to go to whoever presents this ticket.
        offer: Option<(Ticket, Admission)>,
        /// Its guest is gone, so its claim or offer is to keep nobody out.
        is_vacant: bool,
        /// A guest with this ticket has arrived. An offer for it is to be this client's from now on.
        adopts: Option<Ticket>,
    },
    /// It asks for the claim on behalf of a guest.
    Accept {
        /// It may have a claim that is on offer for this.
        ticket: Option<Ticket>,
        /// The guest has no cache of the volume, and so may also have a claim that is free.
        is_booting: bool,
    },
}

impl Intent {
    /// What relay and target need to understand it.
    pub fn needs(self) -> Features {
        match self {
            Self::StandBy { .. } | Self::Accept { .. } => Features::HAND_OVER,
            _ => Features::default(),
        }
    }
}

/// Stands for the state of a guest that has stopped. Only a guest in that state can present it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket(pub u64);

/// What a target tells a client that it has admitted, for the client to resume with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Admission {
    /// Which volume it was.
    pub volume: VolumeId,
    /// The volume's record will never again have a lower epoch for this client.
    pub epoch: Epoch,
    /// A writer resumes only in this one.
    pub generation: Generation,
}

/// An initiator's process, as the relay's kernel vouches for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// 0 if it is in a process namespace that the relay cannot see.
    pub id: u32,
    /// Its effective user.
    pub user: u32,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} of user {}", self.id, self.user)
    }
}
