//! Set-up and teardown messages, in the postcard encoding.
//!
//! Variants are numbered by position and bytes after a message are ignored, so a later version may
//! append variants and fields but must never reorder them. An appended field is a trailer
//! (`trailer.rs`), and an appended variant is sent only to a peer that has its feature.

mod allocation;
pub mod channel;
mod client;
mod fault;
mod features;
mod framing;
pub mod link;
mod name;
pub mod pool;
mod preamble;
mod trailer;
mod values;
mod volume;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use allocation::{Allocation, Run};
pub use channel::TargetSummary;
pub use client::{
    Admission, BootId, Client, ClientId, Epoch, Generation, Host, Intent, Process, Ticket,
};
pub use fault::{Cause, Fault, Role};
pub use features::{Features, Secrecy};
pub use framing::{Deframer, frame};
pub use name::{Name, check_part, pool_prefix};
pub use preamble::{Preamble, Purpose};
pub use values::{Blob, Site, Text, Transport, Transports, VolumeId};
pub use volume::{
    Access, Activity, ClaimSummary, Lineage, Location, Notice, Summary, WritersSummary, shown_name,
};

use crate::limits::MAX_CONTROL_BYTES;

/// The protocol version that this build speaks.
pub const VERSION: u16 = 1;

/// Bytes that are not a control message. Each text continues a sentence that names the peer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CodecError {
    /// The stream does not open with zcstore's magic number.
    #[error("does not speak zcstore's protocol; check the address, and that both ends are zcstore")]
    Magic,
    /// The peer speaks another version.
    #[error("speaks protocol version {0}, not {VERSION}; run the same release on both ends")]
    Version(u16),
    /// The peer asks for an authentication mode that this build lacks.
    #[error("asks for authentication mode {0}, which this release lacks")]
    Authentication(u8),
    /// A message is over the limit.
    #[error("sent a control message of {0} bytes; the limit is {MAX_CONTROL_BYTES}")]
    TooLong(usize),
    /// A message does not decode.
    #[error("sent a malformed control message")]
    Malformed,
}

/// The bytes of a message, unless it is over the limit.
pub fn encode(message: &impl Serialize) -> Result<Vec<u8>, CodecError> {
    let bytes = postcard::to_stdvec(message).map_err(|_| CodecError::Malformed)?;
    within_limit(bytes.len())?;
    Ok(bytes)
}

/// The message in `bytes`.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, CodecError> {
    within_limit(bytes.len())?;
    postcard::from_bytes(bytes).map_err(|_| CodecError::Malformed)
}

fn within_limit(length: usize) -> Result<(), CodecError> {
    if length <= MAX_CONTROL_BYTES { Ok(()) } else { Err(CodecError::TooLong(length)) }
}
