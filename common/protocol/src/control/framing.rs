//! Control messages on a byte stream: a 32-bit length, then the message.

use super::CodecError;
use crate::limits::MAX_FRAME_BYTES;

const PREFIX_BYTES: usize = size_of::<u32>();

/// Appends `message` to `stream`.
pub fn frame(message: &[u8], stream: &mut Vec<u8>) -> Result<(), CodecError> {
    within_limit(message.len())?;
    stream.extend((message.len() as u32).to_le_bytes());
    stream.extend(message);
    Ok(())
}

fn within_limit(length: usize) -> Result<(), CodecError> {
    if length <= MAX_FRAME_BYTES { Ok(()) } else { Err(CodecError::TooLong(length)) }
}

/// Cuts a byte stream back into messages.
#[derive(Debug, Default)]
pub struct Deframer {
    pending: Vec<u8>,
}

impl Deframer {
    /// Takes the next bytes of the stream.
    pub fn push(&mut self, bytes: &[u8]) {
        self.pending.extend(bytes);
    }

    /// The next whole message. An overlong one is refused as soon as its length is known.
    pub fn pop(&mut self) -> Result<Option<Vec<u8>>, CodecError> {
        let Some((prefix, rest)) = self.pending.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*prefix) as usize;
        within_limit(length)?;
        let Some(message) = rest.get(..length).map(<[u8]>::to_vec) else { return Ok(None) };
        self.pending.drain(..PREFIX_BYTES + length);
        Ok(Some(message))
    }
}
