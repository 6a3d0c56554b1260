//! What a program can do. A connection has the features that all three roles have.

use std::ops::{BitAnd, BitOr};

use serde::{Deserialize, Serialize};

use super::fault::{Cause, Fault, Role};

/// A set of abilities.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Features(pub u64);

impl Features {
    /// Not an ability but a consent: a server that has a key may leave `tcp` unencrypted.
    pub const PLAINTEXT: Self = Self(1 << 16);
    /// What every peer must have.
    pub const REQUIRED: Self = Self(0b10_1111);
    /// A claim can outlast its connection, and a client's id can outlast its machine's boot.
    pub const LASTING_CLAIMS: Self = Self(1 << 6);
    /// A reader can tell whether anybody may have written while it read.
    pub const STEADY_READS: Self = Self(1 << 7);
    /// A client can ask to write a scratch volume.
    pub const SCRATCH: Self = Self(1 << 8);
    /// With a key, `tcp` can be encrypted.
    pub const ENCRYPTION: Self = Self(1 << 9);
    /// A target tells a relay the names of its volumes.
    pub const LISTING: Self = Self(1 << 10);
    /// A client can give commands for pools.
    pub const POOLS: Self = Self(1 << 11);
    /// A claim can be offered and accepted.
    pub const HAND_OVER: Self = Self(1 << 12);
    /// The ones that this build has.
    pub const OURS: Self = Self((1 << 13) - 1);

    /// Refuses `peer`, whose features these are, unless it has all that are `needed`. No program has
    /// another way to deal with an older one.
    pub fn require(self, needed: Self, peer: Role) -> Result<(), Fault> {
        if self.contains(needed) {
            return Ok(());
        }
        let reason = format_args!("is of an older release; upgrade the {peer}");
        Err(Fault::new(peer, Cause::Outdated, reason))
    }

    /// Whether these include all of `others`.
    pub fn contains(self, others: Self) -> bool {
        self & others == others
    }

    /// Whether a link with a key and these features encrypts `tcp`.
    pub fn encrypts(self) -> bool {
        self & (Self::ENCRYPTION | Self::PLAINTEXT) == Self::ENCRYPTION
    }
}

/// What a server's user has said about `tcp` on links that have a key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Secrecy {
    /// It must be encrypted.
    #[default]
    Required,
    /// It need not be, if the peer says so too or cannot encrypt.
    Waived,
}

impl Secrecy {
    /// The features that such a server announces on a link.
    pub fn features(self) -> Features {
        match self {
            Self::Required => Features::OURS,
            Self::Waived => Features::OURS | Features::PLAINTEXT,
        }
    }

    /// Those that its peer then needs for `tcp`, on a link that has a key.
    pub fn needs(self) -> Features {
        match self {
            Self::Required => Features::ENCRYPTION,
            Self::Waived => Features::default(),
        }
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
