//! What can go wrong, by what the caller can do about it.

use std::fmt;
use std::time::Duration;

use zcstore_protocol::control::{Cause, Fault, Role};
use zcstore_protocol::{Refusal, Status};

/// Why a call or a request failed. [`Error::cause`] tells the cases of a variant apart.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is out of range or misaligned. Nothing was sent.
    #[error("{0}")]
    Invalid(String),
    /// The queue has its depth of requests in flight. Collect a completion first.
    #[error("the queue is full")]
    QueueFull,
    /// This process is short of memory or descriptors.
    #[error("{0}")]
    Resources(String),
    /// No relay took the channel's name in time.
    #[error(
        "{}no relay is listening on channel '{channel}' after {waited:?}; start comch_to_rdma, \
         check the channel's name, or connect without a relay by --target HOST:PORT",
        fallback.as_ref().map(|why| format!("{why}: ")).unwrap_or_default()
    )]
    #[non_exhaustive]
    NoRelay {
        /// The name that was tried.
        channel: String,
        /// For how long.
        waited: Duration,
        /// Why the software channel was tried, if a device was named.
        fallback: Option<String>,
    },
    /// This request failed. The connection goes on.
    #[error("{0}")]
    Failed(Failure),
    /// The connection was refused or is over. Open a new one.
    #[error("the {peer} {reason}")]
    #[non_exhaustive]
    Ended {
        /// Whose doing it was.
        peer: Peer,
        /// What happened.
        reason: String,
        /// Why.
        cause: Cause,
    },
    /// The connection ended with this change in flight. All, part or none of it may have landed.
    #[error("outcome unknown: the {peer} {reason}")]
    #[non_exhaustive]
    OutcomeUnknown {
        /// Whose doing it was.
        peer: Peer,
        /// What happened.
        reason: String,
        /// Why.
        cause: Cause,
    },
    /// This call was refused, and changed nothing. The connection goes on.
    #[error("the {peer} {reason}")]
    #[non_exhaustive]
    Refused {
        /// Whose doing it was.
        peer: Peer,
        /// What happened.
        reason: String,
        /// Why.
        cause: Cause,
    },
    /// A [`Disk`](crate::Disk) has had no connection for its reconnect timeout, and goes on trying.
    /// All, part or none of a change may have landed.
    #[error("no connection after {waited:?}: {obstacle}")]
    #[non_exhaustive]
    Unavailable {
        /// The reconnect timeout.
        waited: Duration,
        /// What was last in the way.
        obstacle: Box<Error>,
    },
    /// The request was [cancelled](crate::DiskQueue::cancel). All, part or none of a change may
    /// have landed.
    #[error("the request was cancelled")]
    Cancelled,
    /// A [`LentFile`](crate::LentFile) has lost pages. Part of a change may have landed.
    #[error(
        "lent memory has vanished: its file was truncated, or a huge page could not be allocated"
    )]
    MemoryFault,
    /// A [`StateFile`](crate::StateFile) cannot be used, or its client cannot be resumed.
    #[error("{reason}")]
    #[non_exhaustive]
    State {
        /// What is wrong, and what to do about it.
        reason: String,
        /// Why.
        cause: Cause,
    },
}

impl Error {
    /// Why it happened. Decide by this, never by the text.
    pub fn cause(&self) -> Cause {
        match self {
            Self::Invalid(_) => Cause::Invalid,
            Self::QueueFull => Cause::QueueFull,
            Self::Resources(_) => Cause::Shortage,
            Self::NoRelay { .. } => Cause::Unreachable,
            Self::Failed(Failure::Io) => Cause::Io,
            Self::Failed(Failure::NoSpace) => Cause::NoSpace,
            Self::Failed(Failure::ReadOnly) => Cause::ReadOnly,
            Self::Failed(Failure::Unsupported) => Cause::Unsupported,
            Self::Failed(Failure::Other(code)) => match Status(*code) {
                Status::OUT_OF_RANGE | Status::MISALIGNED => Cause::Invalid,
                _ => Cause::Unknown,
            },
            Self::Unavailable { .. } => Cause::TimedOut,
            Self::Cancelled => Cause::Cancelled,
            Self::MemoryFault => Cause::MemoryFault,
            Self::Ended { cause, .. }
            | Self::OutcomeUnknown { cause, .. }
            | Self::Refused { cause, .. }
            | Self::State { cause, .. } => *cause,
        }
    }

    pub(crate) fn ended(fault: &Fault) -> Self {
        let (peer, reason, cause) = fields_of(fault);
        Self::Ended { peer, reason, cause }
    }

    pub(crate) fn refused_call(fault: &Fault) -> Self {
        let (peer, reason, cause) = fields_of(fault);
        Self::Refused { peer, reason, cause }
    }

    pub(crate) fn invalid(what: impl fmt::Display) -> Self {
        Self::Invalid(what.to_string())
    }

    /// A client without a claim wants to change part of a block of `block_bytes`.
    pub(crate) fn partial_block(block_bytes: usize) -> Self {
        Self::Invalid(format!(
            "a write to part of a block could undo another client's write; write whole blocks of \
             {block_bytes} bytes, or claim the volume with exclusive access"
        ))
    }

    pub(crate) fn resources(error: std::io::Error) -> Self {
        Self::Resources(error.to_string())
    }

    #[cold]
    pub(crate) fn refused(refusal: Refusal) -> Self {
        match refusal {
            Refusal::ReadOnly => Self::Failed(Failure::ReadOnly),
            refusal => Self::Invalid(refusal.to_string()),
        }
    }

    #[inline]
    pub(crate) fn unless_ok(status: Status) -> Result<(), Self> {
        Err(Self::Failed(match status {
            Status::OK => return Ok(()),
            Status::IO_ERROR => Failure::Io,
            Status::NO_SPACE => Failure::NoSpace,
            Status::READ_ONLY => Failure::ReadOnly,
            Status::UNSUPPORTED => Failure::Unsupported,
            Status(code) => Failure::Other(code),
        }))
    }
}

fn fields_of(fault: &Fault) -> (Peer, String, Cause) {
    (Peer::of(fault.role), fault.reason.to_string(), fault.cause())
}

/// Why the relay or the target failed a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The volume could not read or write.
    #[error("{}", Status::IO_ERROR)]
    Io,
    /// The disk under the volume is full.
    #[error("{}", Status::NO_SPACE)]
    NoSpace,
    /// The volume, or this connection to it, is read-only.
    #[error("{}", Status::READ_ONLY)]
    ReadOnly,
    /// The target lacks the operation.
    #[error("{}", Status::UNSUPPORTED)]
    Unsupported,
    /// Any other status, by its number in the protocol. A later release may give it a name.
    #[error("{}", Status(*.0))]
    Other(u16),
}

/// One of the three programs on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Peer {
    /// This process. For a [direct](crate::Direct) client, that includes its links to the targets.
    Initiator,
    /// The relay behind the channel. A direct client has none.
    Relay,
    /// The storage server.
    Target,
}

impl Peer {
    fn of(role: Role) -> Self {
        match role {
            Role::Initiator => Self::Initiator,
            Role::Relay => Self::Relay,
            Role::Target => Self::Target,
        }
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Initiator => Role::Initiator,
            Self::Relay => Role::Relay,
            Self::Target => Role::Target,
        }
        .fmt(f)
    }
}
