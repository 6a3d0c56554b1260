//! What a program can do. A connection has the features that all three roles have.

use std::ops::{BitAnd, BitOr};

use serde::{Deserialize, Serialize};

use super::fault::{Cause, Fault, Role};

/// A set of abilities.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Features(pub u64);

impl Features {
    /// What every peer must have.
    pub const REQUIRED: Self = Self(0b10_1111);
    /// A claim can outlast its connection, and a client's id can outlast its machine's boot.
    pub const LASTING_CLAIMS: Self = Self(1 << 6);
    /// A reader can tell whether anybody may have written while it read.
    pub const STEADY_READS: Self = Self(1 << 7);
    /// A client can ask to write a scratch volume.
    pub const SCRATCH: Self = Self(1 << 8);
    /// With a key, `tcp` can be encrypted, and RDMA is used only if the user has asked for it.
    pub const ENCRYPTION: Self = Self(1 << 9);
    /// The ones that this build has.
    pub const OURS: Self = Self((1 << 10) - 1);

    /// Refuses `peer`, whose features these are, unless it has all that are `needed`. No program has
    /// another way to deal with an older one.
    pub fn require(self, needed: Self, peer: Role) -> Result<(), Fault> {
        if self & needed == needed {
            return Ok(());
        }
        let reason = format_args!("is of an older release; upgrade the {peer}");
        Err(Fault::new(peer, Cause::Outdated, reason))
    }
}

impl BitAnd for Features {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Features {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
