//! What relay and target tell each other about landing memory, between requests and replies.
//!
//! ```text
//! Want → Grant → (Recall) → Return        Want → Deny
//! ```

use zcstore_verbs::Remote;
use zerocopy::transmute;

use crate::{Error, Result};

/// No number of requests or replies has this length, which is how a notice is known.
pub const NOTICE_BYTES: usize = 20;

/// More than can be under way in one direction.
pub const MAX_NOTICES: usize = 4;

#[derive(Clone, Copy)]
pub enum LandingNotice {
    /// From the relay. If it `insists`, it cannot write without, and waits for as long as it takes.
    Want { bytes: u32, insists: bool },
    /// From the target: the relay may write here from now on.
    Grant { bytes: u32, remote: Remote },
    /// From the target: there is none to spare.
    Deny,
    /// From the target: push no more, and return it.
    Recall,
    /// From the relay, once every write in it has been answered.
    Return,
}

impl LandingNotice {
    pub fn encode(self) -> [u8; NOTICE_BYTES] {
        let words: [u32; 5] = match self {
            Self::Want { bytes, insists } => [0, bytes, insists.into(), 0, 0],
            Self::Grant { bytes, remote: Remote { address, key } } => {
                [1, bytes, key, address as u32, (address >> 32) as u32]
            }
            Self::Deny => [2, 0, 0, 0, 0],
            Self::Recall => [3, 0, 0, 0, 0],
            Self::Return => [4, 0, 0, 0, 0],
        };
        transmute!(words)
    }

    pub fn decode(wire: [u8; NOTICE_BYTES]) -> Result<Self> {
        let words: [u32; 5] = transmute!(wire);
        Ok(match words {
            [0, bytes @ 1..=u32::MAX, insists, ..] => Self::Want { bytes, insists: insists != 0 },
            [1, bytes, key, low, high] => Self::Grant {
                bytes,
                remote: Remote { address: u64::from(high) << 32 | u64::from(low), key },
            },
            [2, ..] => Self::Deny,
            [3, ..] => Self::Recall,
            [4, ..] => Self::Return,
            _ => return Err(out_of_turn()),
        })
    }
}

pub fn out_of_turn() -> Error {
    Error::peer("sent a notice about landing memory out of turn")
}
