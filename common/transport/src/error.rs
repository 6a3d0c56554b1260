//! How a back end fails.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use rustix::io::Errno;
use zcstore_protocol::control::{Cause, CodecError, Fault, Role};
use zcstore_protocol::{SlotError, Watchdog};

/// The result of a call across a seam.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure, sorted by whose it is. Each text reads on from the name of that side.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The peer went away.
    #[error("closed the connection or died")]
    Closed,
    /// The peer broke the protocol.
    #[error("{0}")]
    Peer(String),
    /// The peer cannot be reached.
    #[error("{0}")]
    Unreachable(String),
    /// The peer was silent, or did not finish a step in time.
    #[error("{0}")]
    TimedOut(String),
    /// The peer's user or key is not admitted.
    #[error("{0}")]
    Denied(String),
    /// The initiator's memory is no longer there.
    #[error(
        "lent memory that has vanished: its file was truncated, or a huge page could not be allocated"
    )]
    MemoryFault,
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
        Self::TimedOut(format!("fell silent (the limit is {:?})", watchdog.timeout()))
    }

    /// A failure of this process.
    pub fn local(what: impl Display) -> Self {
        Self::Local(io::Error::other(what.to_string()))
    }

    /// The fault, as seen by `us` when talking to `peer`.
    pub fn blame(self, us: Role, peer: Role) -> Fault {
        let cause = match &self {
            Self::Closed => Cause::Disconnected,
            Self::Peer(_) => Cause::Protocol,
            Self::Unreachable(_) => Cause::Unreachable,
            Self::TimedOut(_) => Cause::TimedOut,
            Self::Denied(_) => Cause::Denied,
            Self::MemoryFault => return Fault::new(Role::Initiator, Cause::MemoryFault, self),
            Self::Local(error) if error.kind() == ErrorKind::OutOfMemory => Cause::Shortage,
            Self::Local(_) => Cause::System,
        };
        Fault::new(if matches!(self, Self::Local(_)) { us } else { peer }, cause, self)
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
            | ErrorKind::NetworkUnreachable => {
                Self::Unreachable(format!("cannot be reached: {error}"))
            }
            _ if Errno::from_io_error(&error) == Some(Errno::FAULT) => Self::MemoryFault,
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
