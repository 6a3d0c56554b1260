//! How a back end fails.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use zcstore_protocol::control::{CodecError, Fault, Role};
use zcstore_protocol::{SlotError, Watchdog};

/// The result of a call across a seam.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure, sorted by whose it is. Each text reads on from the name of that side.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The peer went away.
    #[error("closed the connection or died")]
    Closed,
    /// The peer broke the protocol, or cannot be reached.
    #[error("{0}")]
    Peer(String),
    /// This process ran into a limit or a fault of its own.
    #[error(transparent)]
    Local(io::Error),
}

impl Error {
    /// A failure of the peer.
    pub fn peer(what: impl Display) -> Self {
        Self::Peer(what.to_string())
    }

    /// The peer has been given up by `watchdog`.
    pub fn silent(watchdog: &Watchdog) -> Self {
        Self::Peer(format!("fell silent (the limit is {:?})", watchdog.timeout()))
    }

    /// A failure of this process.
    pub fn local(what: impl Display) -> Self {
        Self::Local(io::Error::other(what.to_string()))
    }

    /// The fault, as seen by `us` when talking to `peer`.
    pub fn blame(self, us: Role, peer: Role) -> Fault {
        Fault::new(if matches!(self, Self::Local(_)) { us } else { peer }, self)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Self::Closed,
            ErrorKind::InvalidData => Self::peer(error),
            ErrorKind::ConnectionRefused
            | ErrorKind::TimedOut
            | ErrorKind::HostUnreachable
            | ErrorKind::NetworkUnreachable => Self::Peer(format!("cannot be reached: {error}")),
            _ => Self::Local(error),
        }
    }
}

impl From<CodecError> for Error {
    fn from(error: CodecError) -> Self {
        Self::peer(error)
    }
}

impl From<SlotError> for Error {
    fn from(error: SlotError) -> Self {
        Self::peer(error)
    }
}
