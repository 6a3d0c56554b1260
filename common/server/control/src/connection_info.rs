//! What an administrator is shown of a connection.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Names a connection among all that one run of a server has had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ConnectionNumber(pub u64);

impl fmt::Display for ConnectionNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "connection {}", self.0)
    }
}

/// A connection's right to write its volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Claim {
    /// It has none.
    ReadOnly,
    /// Others may write too.
    Shared,
    /// Its client is the only writer.
    Exclusive,
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ReadOnly => "read-only",
            Self::Shared => "shared",
            Self::Exclusive => "exclusive",
        })
    }
}

/// One connection. Scripts read these fields by their names.
#[derive(Debug, Serialize, Deserialize)]
pub struct ConnectionInfo {
    /// What `evict` takes.
    pub id: ConnectionNumber,
    /// `opening`, `open` or `closing`, or `standby` for an NVMe controller that is not active.
    pub state: String,
    /// As metrics name it.
    pub tenant: String,
    /// As metrics name it.
    pub volume: String,
    /// The name of the initiator's machine, if the initiator has given one.
    pub host: Option<String>,
    /// Where its link comes from: its relay, or a direct client. A relay leaves it out.
    pub relay: Option<String>,
    /// The initiator's process, if its channel can tell. A target takes its peer's word for it.
    pub process: Option<u32>,
    /// That process's user.
    pub user: Option<u32>,
    /// The transport between relay and target.
    pub fabric: String,
    /// Its right to write.
    pub claim: Claim,
    /// How long ago it was asked for.
    pub age_seconds: f64,
    /// How many queues it has.
    pub queues: u64,
    /// The size of all its regions.
    pub lent_bytes: u64,
    /// Requests that are under way. A relay counts them only if it serves metrics.
    pub in_flight: Option<u64>,
}
