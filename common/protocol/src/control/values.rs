//! The values that control messages are made of.

use std::fmt::{self, Write};

use serde::{Deserialize, Serialize};

use crate::limits::MAX_TEXT_BYTES;

/// A memory handle or an address that only its back end understands. It may grant access to
/// memory, so it never prints.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob(pub Vec<u8>);

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.0.len())
    }
}

/// A name or an explanation from a peer. It is cut to [`MAX_TEXT_BYTES`], and prints with control
/// characters escaped, so that it cannot forge a log line or drive a terminal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String")]
pub struct Text(String);

impl Text {
    /// The text of anything printable.
    pub fn of(value: impl fmt::Display) -> Self {
        value.to_string().into()
    }

    /// The text as it was sent.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<String> for Text {
    fn from(mut text: String) -> Self {
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        Self(text)
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c.is_control() {
            true => write!(f, "{}", c.escape_default()),
            false => f.write_char(c),
        })
    }
}

/// Names a volume for as long as it keeps its flushed data, whatever its size and block size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeId(pub [u8; 16]);

/// A kind of fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    /// Shared memory, on one machine.
    Shm,
    /// RDMA through libibverbs.
    Verbs,
    /// TCP streams.
    Tcp,
    /// DOCA RDMA, through a BlueField.
    Doca,
}

impl Transport {
    /// Every kind, in wire order.
    pub const ALL: [Self; 4] = [Self::Shm, Self::Verbs, Self::Tcp, Self::Doca];

    /// Its name on the command line and in results.
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
            Self::Doca => "doca",
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A set of transports. It is a bit set so that a later peer can offer kinds unknown to us.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transports(u32);

impl Transports {
    /// Whether `transport` is in the set.
    pub fn contains(self, transport: Transport) -> bool {
        self.0 & (1 << transport as u32) != 0
    }
}

impl FromIterator<Transport> for Transports {
    fn from_iter<I: IntoIterator<Item = Transport>>(transports: I) -> Self {
        Self(transports.into_iter().fold(0, |bits, transport| bits | 1 << transport as u32))
    }
}

impl fmt::Display for Transports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let known = Transport::ALL.into_iter().filter(|&transport| self.contains(transport));
        let names: Vec<_> = known.map(Transport::name).collect();
        if names.is_empty() { f.write_str("nothing") } else { f.write_str(&names.join(", ")) }
    }
}

/// Where a process runs: enough to tell whether a peer can share memory with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Site {
    /// Equal for two processes that can reach the same abstract Unix sockets.
    pub machine: [u8; 16],
    /// The effective user id.
    pub user: u32,
}
