//! Who opens a connection, and how that relates to its earlier ones.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::VolumeId;

/// Names a client across its connections. It is random, and no message reveals it to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClientId(pub [u8; 16]);

/// Rises with each connection that a client tries to open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch(pub u64);

/// A client that asks to have its older connections fenced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Client {
    /// The same for all its connections.
    pub id: ClientId,
    /// This connection's.
    pub epoch: Epoch,
    /// What it expects of the volume.
    pub intent: Intent,
}

/// What a client expects of the volume that it opens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intent {
    /// Nothing about its past. A writer is refused while a conflicting one is connected.
    New,
    /// It is as the client left it. If not, the client is refused and nothing changes.
    Resume(Admission),
    /// Its present writers are to be fenced.
    TakeOver,
}

/// What a target tells a client that it has admitted, for the client to resume with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Admission {
    /// Which volume it was.
    pub volume: VolumeId,
    /// The epoch that was admitted.
    pub epoch: Epoch,
    /// How often the volume had been taken over by then.
    pub take_overs: u64,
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
