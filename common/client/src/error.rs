//! What can go wrong, by what the caller can do about it.

use std::fmt;
use std::time::Duration;

use zcstore_protocol::control::{Fault, Role};
use zcstore_protocol::{Refusal, Status};

/// Why a call or a request failed.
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
        "{}no relay is listening on channel '{channel}' after {waited:?}; start comch_to_rdma, or \
         check the channel's name",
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
    },
    /// The connection ended with this change in flight. All, part or none of it may have landed.
    #[error("outcome unknown: the {peer} {reason}")]
    #[non_exhaustive]
    OutcomeUnknown {
        /// Whose doing it was.
        peer: Peer,
        /// What happened.
        reason: String,
    },
}

impl Error {
    pub(crate) fn ended(fault: &Fault) -> Self {
        Self::Ended { peer: Peer::of(fault.role), reason: fault.reason.to_string() }
    }

    pub(crate) fn outcome_unknown(fault: &Fault) -> Self {
        Self::OutcomeUnknown { peer: Peer::of(fault.role), reason: fault.reason.to_string() }
    }

    pub(crate) fn resources(error: std::io::Error) -> Self {
        Self::Resources(error.to_string())
    }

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
    /// This process.
    Initiator,
    /// The relay behind the channel.
    Relay,
    /// The target behind the relay.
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
