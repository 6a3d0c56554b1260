//! The PDUs of NVMe/TCP: reading those of a host, and writing the headers of ours.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::command::{Command, Completion};

const IC_REQUEST: u8 = 0x00;
const IC_RESPONSE: u8 = 0x01;
const H2C_TERMINATION: u8 = 0x02;
const C2H_TERMINATION: u8 = 0x03;
const COMMAND: u8 = 0x04;
const RESPONSE: u8 = 0x05;
const H2C_DATA: u8 = 0x06;
const C2H_DATA: u8 = 0x07;
const R2T: u8 = 0x09;

const HEADER_DIGEST: u8 = 1;
const DATA_DIGEST: u8 = 2;
const LAST: u8 = 4;
const SUCCESS: u8 = 8;

const IC_BYTES: usize = 128;
pub const DIGEST_BYTES: usize = 4;
/// The most data in one H2CData PDU.
pub const MAX_DATA_BYTES: usize = 128 << 10;
/// The most that a PDU has besides its data.
pub const MAX_OVERHEAD: usize = 256 + DIGEST_BYTES;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    kind: u8,
    flags: u8,
    header_bytes: u8,
    data_offset: u8,
    bytes: U32,
}

/// What H2CData, C2HData and R2T say about a command's data.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Part {
    pub command: U16,
    pub transfer: U16,
    pub offset: U32,
    pub bytes: U32,
    reserved: U32,
}

impl Part {
    #[inline]
    pub fn whole(command: u16, transfer: u16, bytes: u32) -> Self {
        let (offset, reserved) = (U32::ZERO, U32::ZERO);
        Self {
            command: command.into(),
            transfer: transfer.into(),
            offset,
            bytes: bytes.into(),
            reserved,
        }
    }
}

/// What host and target have settled on when the stream began.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    has_header_digest: bool,
    pub has_data_digest: bool,
    /// Our data starts at a multiple of this.
    alignment: usize,
}

/// A fatal error, with its number in a C2HTermReq.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("sent a PDU with an invalid header; is it an NVMe/TCP host?")]
    Header = 1,
    #[error("sent a PDU out of sequence")]
    Sequence = 2,
    #[error("sent a PDU whose digest is wrong; check the network")]
    Digest = 3,
    #[error("sent data that was not asked for")]
    Range = 4,
    #[error("sent more data in one PDU than is allowed")]
    Limit = 5,
    #[error("asked for a version of NVMe/TCP that is not supported")]
    Version = 6,
}

pub enum Pdu {
    Greeting(Terms),
    Termination,
    Command(Command),
    Data(Part),
}

/// A PDU whose header has arrived.
pub struct Parsed {
    pub pdu: Pdu,
    /// Where its data starts, or where it ends if it has none.
    pub data_offset: usize,
    pub data_bytes: usize,
    pub bytes: usize,
}

#[inline]
pub fn digest(bytes: &[u8]) -> [u8; DIGEST_BYTES] {
    crc_fast::crc32_iscsi(bytes).to_le_bytes()
}

/// Reads the header at the start of `input`, if all of it is there. There are no `terms` before the
/// first.
#[inline]
pub fn parse(input: &[u8], terms: Option<Terms>) -> Result<Option<Parsed>, Violation> {
    let Ok((header, body)) = Header::read_from_prefix(input) else { return Ok(None) };
    let (terms, header_bytes) = match (header.kind, terms) {
        (COMMAND, Some(terms)) => (terms, size_of::<Header>() + size_of::<Command>()),
        (H2C_DATA, Some(terms)) => (terms, size_of::<Header>() + size_of::<Part>()),
        (IC_REQUEST, None) => (Terms::default(), IC_BYTES),
        (H2C_TERMINATION, _) => {
            return Ok(Some(Parsed {
                pdu: Pdu::Termination,
                data_offset: 0,
                data_bytes: 0,
                bytes: 0,
            }));
        }
        (COMMAND | H2C_DATA | IC_REQUEST, _) => return Err(Violation::Sequence),
        _ => return Err(Violation::Header),
    };
    let header_end = header_bytes + usize::from(terms.has_header_digest) * DIGEST_BYTES;
    if usize::from(header.header_bytes) != header_bytes {
        return Err(Violation::Header);
    } else if input.len() < header_end {
        return Ok(None);
    } else if terms.has_header_digest
        && digest(&input[..header_bytes]) != input[header_bytes..header_end]
    {
        return Err(Violation::Digest);
    }
    let bytes = header.bytes.get() as usize;
    let (data_offset, trailer) = match bytes == header_end {
        true => (header_end, 0),
        false => (header.data_offset.into(), usize::from(terms.has_data_digest) * DIGEST_BYTES),
    };
    let data_bytes = bytes.checked_sub(data_offset + trailer).filter(|_| data_offset >= header_end);
    let data_bytes = data_bytes.ok_or(Violation::Header)?;
    let pdu = match header.kind {
        COMMAND => Command::read_from_prefix(body).map(|(command, _)| Pdu::Command(command)).ok(),
        H2C_DATA => Part::read_from_prefix(body).map(|(part, _)| Pdu::Data(part)).ok(),
        _ if body[..2] != [0, 0] => return Err(Violation::Version),
        _ => (bytes == IC_BYTES && body[2] < 32).then(|| {
            Pdu::Greeting(Terms {
                has_header_digest: body[3] & HEADER_DIGEST != 0,
                has_data_digest: body[3] & DATA_DIGEST != 0,
                alignment: (usize::from(body[2]) + 1) * 4,
            })
        }),
    };
    Ok(Some(Parsed { pdu: pdu.ok_or(Violation::Header)?, data_offset, data_bytes, bytes }))
}

impl Terms {
    pub fn write_greeting(self, out: &mut Vec<u8>) {
        let mut body = [0; IC_BYTES - size_of::<Header>()];
        body[3] = u8::from(self.has_header_digest) | u8::from(self.has_data_digest) << 1;
        body[4..8].copy_from_slice(&(MAX_DATA_BYTES as u32).to_le_bytes());
        Self::default().write(out, IC_RESPONSE, 0, &body, 0);
    }

    #[inline]
    pub fn write_response(self, out: &mut Vec<u8>, completion: &Completion) {
        self.write(out, RESPONSE, 0, completion.as_bytes(), 0);
    }

    #[inline]
    pub fn write_r2t(self, out: &mut Vec<u8>, part: &Part) {
        self.write(out, R2T, 0, part.as_bytes(), 0);
    }

    /// The data has to follow, and then its digest if there are any.
    #[inline]
    pub fn write_data_header(self, out: &mut Vec<u8>, part: &Part, implies_success: bool) {
        let flags = LAST | if implies_success { SUCCESS } else { 0 };
        self.write(out, C2H_DATA, flags, part.as_bytes(), part.bytes.get() as usize);
    }

    #[inline]
    fn write(self, out: &mut Vec<u8>, kind: u8, mut flags: u8, body: &[u8], data_bytes: usize) {
        let (start, header_bytes) = (out.len(), size_of::<Header>() + body.len());
        let header_end = header_bytes + usize::from(self.has_header_digest) * DIGEST_BYTES;
        let (mut data_offset, mut bytes) = (0, header_end);
        flags |= u8::from(self.has_header_digest);
        if data_bytes > 0 {
            data_offset = header_end.next_multiple_of(self.alignment);
            bytes = data_offset + data_bytes + usize::from(self.has_data_digest) * DIGEST_BYTES;
            flags |= if self.has_data_digest { DATA_DIGEST } else { 0 };
        }
        let header = Header {
            kind,
            flags,
            header_bytes: header_bytes as u8,
            data_offset: data_offset as u8,
            bytes: (bytes as u32).into(),
        };
        out.extend_from_slice(header.as_bytes());
        out.extend_from_slice(body);
        if self.has_header_digest {
            out.extend(digest(&out[start..]));
        }
        out.resize(start + header_end.max(data_offset), 0);
    }
}

impl Violation {
    pub fn write_termination(self, out: &mut Vec<u8>) {
        let mut body = [0; 16];
        body[0] = self as u8;
        Terms::default().write(out, C2H_TERMINATION, 0, &body, 0);
    }
}
