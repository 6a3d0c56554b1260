//! Why a call was refused or a connection ended: a cause for programs, and a text for people.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::trailer;
use super::values::Text;
use crate::limits::Excess;

/// One of the three programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Owns the buffers.
    Initiator,
    /// Forwards requests.
    Relay,
    /// Owns the volume.
    Target,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Initiator => "initiator",
            Self::Relay => "relay",
            Self::Target => "target",
        })
    }
}

/// Gives each cause its number on the wire in one place.
macro_rules! causes {
    ($($(#[$doc:meta])+ $name:ident = $number:literal,)+) => {
        /// Why something failed. Decide by this, and show the error's text to people.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(from = "u8", into = "u8")]
        #[non_exhaustive]
        pub enum Cause {
            $($(#[$doc])+ $name = $number,)+
        }

        impl From<u8> for Cause {
            fn from(number: u8) -> Self {
                match number {
                    $($number => Self::$name,)+
                    _ => Self::Unknown,
                }
            }
        }
    };
}

causes! {
    /// The peer gave a cause that this release lacks.
    #[default]
    Unknown = 0,
    /// A peer closed its socket or died.
    Disconnected = 1,
    /// A peer was silent, or did not finish a step, within its timeout.
    TimedOut = 2,
    /// A peer cannot be reached.
    Unreachable = 3,
    /// A server is shutting down.
    ShuttingDown = 4,
    /// A peer broke the protocol.
    Protocol = 5,
    /// A system call or a device failed.
    System = 6,
    /// A program is short of memory, descriptors or threads, or the tenant has used its share.
    Shortage = 7,
    /// An argument is misaligned, out of range, or beyond a limit of the protocol.
    Invalid = 8,
    /// The user, the tenant or the key is not admitted.
    Denied = 9,
    /// The tenant has no volume of that name.
    NoSuchVolume = 10,
    /// The volume or the fabric cannot do that.
    Unsupported = 11,
    /// Another writer has the volume now, or has a claim to it.
    Claimed = 12,
    /// Another client has taken the volume over.
    TakenOver = 13,
    /// Another writer has had the volume since this client lost its connection.
    OtherWriter = 14,
    /// The same client has connected again, with a higher epoch.
    Superseded = 15,
    /// An administrator has evicted this client.
    Evicted = 16,
    /// The name now leads to another volume, or to one that has shrunk.
    OtherVolume = 17,
    /// The target has lost changes that had not been flushed, by a reboot or a failed sync.
    Rebooted = 18,
    /// This program has closed the connection.
    Closed = 19,
    /// This program has cancelled the request.
    Cancelled = 20,
    /// The queue has its depth of requests in flight.
    QueueFull = 21,
    /// The volume failed to read, write or flush.
    Io = 22,
    /// The disk under the volume is full.
    NoSpace = 23,
    /// The volume, or this connection to it, is read-only.
    ReadOnly = 24,
    /// Lent memory has vanished: its file was truncated, or a huge page could not be allocated.
    MemoryFault = 25,
    /// Another target has the volume's lock, and this client may not take it from there.
    Locked = 26,
    /// The volume is not served over this fabric.
    OtherFabric = 27,
    /// One of the programs has to be upgraded.
    Outdated = 28,
    /// The same client is connected from another boot: its machine's last one, or a clone's.
    OtherBoot = 29,
    /// The volume's storage is missing, has been replaced, or cannot be used for now.
    Unavailable = 30,
    /// The name is taken, by a volume or a snapshot with other contents.
    Exists = 31,
}

impl Cause {
    /// Whether a relay offers an `Open` that was refused for this to its next target. A target must
    /// have recorded nothing of such an attempt.
    pub fn is_passed_on(self) -> bool {
        use Cause::{Locked, OtherFabric, System, Unavailable, Unreachable};
        matches!(self, Locked | Unreachable | Unavailable | System | OtherFabric)
    }
}

impl From<Cause> for u8 {
    fn from(cause: Cause) -> Self {
        cause as u8
    }
}

/// Why a call was refused, or why a connection ended before its initiator closed it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("the {role} {reason}")]
pub struct Fault {
    /// Who was lost, or refused, or broke the rules.
    pub role: Role,
    /// What it did, as the rest of a sentence that starts with its name.
    pub reason: Text,
    #[serde(with = "trailer")]
    cause: Cause,
}

impl Fault {
    /// A fault of `role`.
    pub fn new(role: Role, cause: Cause, reason: impl fmt::Display) -> Self {
        Self { role, reason: Text::of(reason), cause }
    }

    /// `role` has sent a message that the protocol does not allow at this point.
    pub fn out_of_turn(role: Role) -> Self {
        Self::new(role, Cause::Protocol, "sent a message out of turn")
    }

    /// `role` is shutting down.
    pub fn shutting_down(role: Role) -> Self {
        Self::new(role, Cause::ShuttingDown, "is shutting down")
    }

    /// Whether a call that fails with this has changed nothing, and can leave its connection open.
    pub fn is_refusal(&self) -> bool {
        matches!(
            self.cause(),
            Cause::Shortage
                | Cause::System
                | Cause::Invalid
                | Cause::Unsupported
                | Cause::MemoryFault
        )
    }

    /// Its cause.
    pub fn cause(&self) -> Cause {
        self.cause
    }
}

impl Excess {
    /// The fault of whoever has asked.
    pub fn blame(self, caller: Role) -> Fault {
        Fault::new(caller, Cause::Invalid, format_args!("asked too much: {self}"))
    }
}
