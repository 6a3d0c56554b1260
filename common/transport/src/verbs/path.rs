//! How a connection's queue pairs reach each other.
//!
//! The target's invitation is its [`PortOffer`]. The relay picks the pair of addresses, and each
//! queue's address then carries that choice to the target.

use serde::{Deserialize, Serialize};
use zcstore_protocol::control::{Blob, encode};
use zcstore_verbs::{Mtu, Path};

use super::nic::PortOffer;
use crate::{Error, Result};

/// One end of a queue, as the other end is told of it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct QueueAddress {
    pub number: u32,
    /// Random, so that a late packet for an earlier queue pair of the same number is not taken.
    pub psn: u32,
}

/// The relay's end, with what it has chosen.
#[derive(Serialize, Deserialize)]
pub struct RelayAddress {
    pub queue: QueueAddress,
    /// Its candidates are the relay's choice for itself, then for the target.
    pub offer: PortOffer,
}

/// What is settled about a connection's path before its queue pairs exist.
#[derive(Clone)]
pub struct PathSettings {
    pub path: Path,
    /// Device, port, both addresses and the MTU, for every message about this path.
    pub description: String,
}

impl PathSettings {
    pub fn mtu(&self) -> Mtu {
        self.path.mtu
    }

    pub fn path(&self, ours: QueueAddress, theirs: QueueAddress) -> Path {
        Path { number: theirs.number, send_psn: ours.psn, receive_psn: theirs.psn, ..self.path }
    }
}

pub fn blob(value: &impl Serialize) -> Result<Blob> {
    encode(value).map(Blob).map_err(Error::local)
}
