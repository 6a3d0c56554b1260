//! The requests that both sides of a comparison make.

use std::fmt;

use zcstore_cli::units::format_size;

/// The size of every request, unless a measure says otherwise.
pub const BLOCK_BYTES: usize = 4096;

/// The loads that most measures use or vary.
pub const READ: Load =
    Load { kind: Kind::Read, depth: 64, bytes: BLOCK_BYTES, capacity: 256 << 20 };
pub const WRITE: Load = Load { kind: Kind::Write, ..READ };

/// What a request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Read,
    Write,
}

impl Kind {
    pub const BOTH: [Self; 2] = [Self::Read, Self::Write];

    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
        }
    }
}

/// The kinds in a load, for those clients that can mix them.
#[derive(Clone, Copy, Debug)]
pub enum Mix {
    Only(Kind),
    Mixed,
}

impl Mix {
    /// Of a mixed load.
    pub const READ_PERCENT: u32 = 70;

    pub fn name(self) -> &'static str {
        match self {
            Self::Only(kind) => kind.name(),
            Self::Mixed => "mixed",
        }
    }
}

impl From<Kind> for Mix {
    fn from(kind: Kind) -> Self {
        Self::Only(kind)
    }
}

/// Random requests on a volume.
#[derive(Clone, Copy, Debug)]
pub struct Load<K = Kind> {
    pub kind: K,
    pub depth: usize,
    /// In each request.
    pub bytes: usize,
    pub capacity: usize,
}

impl<K> Load<K> {
    pub fn at_depth(self, depth: usize) -> Self {
        Self { depth, ..self }
    }

    /// The block size of a volume that can take it.
    pub fn block_bytes(&self) -> usize {
        self.bytes.min(BLOCK_BYTES)
    }
}

impl<K: Copy + Into<Mix>> fmt::Display for Load<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, depth {}", self.kind.into().name(), self.depth)?;
        match self.bytes {
            BLOCK_BYTES => Ok(()),
            bytes => write!(f, ", {}", format_size(bytes as u64)),
        }
    }
}
