//! The clear, fixed-size greeting that opens every stream, whatever the version.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{CodecError, VERSION};
use crate::KeyName;

const MAGIC: [u8; 8] = *b"ZCSTORE\0";
const NO_AUTHENTICATION: u8 = 0;
const SHARED_KEY: u8 = 1;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Layout {
    magic: [u8; 8],
    version: u16,
    purpose: u8,
    authentication: u8,
    reserved: [u8; 4],
    key_name: [u8; 8],
    padding: [u8; 56],
}

/// What a stream is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// An initiator's control messages.
    Channel = 1,
    /// A relay's control link.
    Link = 2,
    /// One queue of the `tcp` fabric.
    Data = 3,
}

/// The first bytes from the side that connects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Preamble {
    /// What follows it.
    pub purpose: Purpose,
    /// The key of the handshake that follows, which authenticates this preamble too.
    pub key: Option<KeyName>,
}

impl Preamble {
    /// Its size on the wire.
    pub const BYTES: usize = 80;

    /// One that no handshake follows.
    pub fn clear(purpose: Purpose) -> Self {
        Self { purpose, key: None }
    }

    /// Its wire form.
    pub fn encode(self) -> [u8; Self::BYTES] {
        zerocopy::transmute!(Layout {
            magic: MAGIC,
            version: VERSION,
            purpose: self.purpose as u8,
            authentication: if self.key.is_some() { SHARED_KEY } else { NO_AUTHENTICATION },
            reserved: [0; 4],
            key_name: self.key.map_or([0; 8], |name| name.0),
            padding: [0; 56],
        })
    }

    /// Decodes the start of a stream; `None` if more is needed. A stranger is recognised by its
    /// first wrong byte.
    pub fn decode(start: &[u8]) -> Result<Option<Self>, CodecError> {
        if start.iter().zip(MAGIC).any(|(&got, expected)| got != expected) {
            return Err(CodecError::Magic);
        }
        let Ok((layout, _)) = Layout::read_from_prefix(start) else { return Ok(None) };
        if layout.version != VERSION {
            return Err(CodecError::Version(layout.version));
        }
        let key = match layout.authentication {
            NO_AUTHENTICATION => None,
            SHARED_KEY => Some(KeyName(layout.key_name)),
            unknown => return Err(CodecError::Authentication(unknown)),
        };
        let purposes = [Purpose::Channel, Purpose::Link, Purpose::Data];
        let purpose = purposes.into_iter().find(|&purpose| purpose as u8 == layout.purpose);
        Ok(Some(Self { purpose: purpose.ok_or(CodecError::Malformed)?, key }))
    }
}
