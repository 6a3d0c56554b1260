//! What a connection asks of its volume, and what it is told about that volume's past.

use serde::{Deserialize, Serialize};

/// What a connection wants to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    /// Read, and write if the volume allows it. Refused while there is a claim.
    ReadWrite,
    /// Only read. Never refused.
    ReadOnly,
    /// Be the only writer, with any other connection that has the same claim.
    Exclusive(Claim),
}

/// Names a sole writer, across its connections. It is random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim(pub [u8; 16]);

/// Lets an initiator that connects again tell whether the volume is as it left it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineage {
    /// The same for as long as the flushed data is: for a file, across restarts.
    pub volume: [u8; 16],
    /// The same for as long as writes that were not flushed are kept: for a file, until a reboot.
    pub cache: [u8; 16],
    /// Whether the data outlives the target.
    pub is_durable: bool,
    /// The last writer that this run of the target admitted was not this connection's claim.
    pub follows_another: bool,
}
