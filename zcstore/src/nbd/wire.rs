//! The messages of NBD's transmission phase. All integers are big-endian.

use std::io;

use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

pub const HEADER_BYTES: usize = size_of::<RawHeader>();
pub const REPLY_BYTES: usize = size_of::<RawReply>();

/// The longest read or write: what a client may assume of a server that it has not asked.
pub const MAX_PAYLOAD: u32 = 32 << 20;

const REQUEST_MAGIC: u32 = 0x2560_9513;
const SIMPLE_REPLY_MAGIC: u32 = 0x6744_6698;

const FLAG_FUA: u16 = 1 << 0;
const FLAG_NO_HOLE: u16 = 1 << 1;

#[derive(FromBytes)]
#[repr(C)]
struct RawHeader {
    magic: U32,
    flags: U16,
    command: U16,
    cookie: U64,
    offset: U64,
    length: U32,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct RawReply {
    magic: U32,
    error: U32,
    cookie: U64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Read,
    Write,
    Disconnect,
    Flush,
    Trim,
    WriteZeroes,
    Unknown,
}

/// The protocol's own numbers, whatever the machine's are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Errno {
    Permission = 1,
    Io = 5,
    Invalid = 22,
    NoSpace = 28,
    Shutdown = 108,
}

/// A request. A write's data follows it.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub command: Command,
    flags: u16,
    pub cookie: u64,
    pub offset: u64,
    pub length: u32,
}

impl Header {
    pub fn decode(bytes: [u8; HEADER_BYTES]) -> io::Result<Self> {
        let RawHeader { magic, flags, command, cookie, offset, length } = transmute!(bytes);
        if magic != REQUEST_MAGIC {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "it sent no NBD request"));
        }
        let command = match command.get() {
            0 => Command::Read,
            1 => Command::Write,
            2 => Command::Disconnect,
            3 => Command::Flush,
            4 => Command::Trim,
            6 => Command::WriteZeroes,
            _ => Command::Unknown,
        };
        let (flags, cookie, offset, length) =
            (flags.get(), cookie.get(), offset.get(), length.get());
        Ok(Self { command, flags, cookie, offset, length })
    }

    pub fn is_forced(&self) -> bool {
        self.flags & FLAG_FUA != 0
    }

    pub fn wants_no_hole(&self) -> bool {
        self.flags & FLAG_NO_HOLE != 0
    }

    /// The bytes that follow it on the socket.
    pub fn payload_bytes(&self) -> usize {
        if self.command == Command::Write { self.length as usize } else { 0 }
    }

    /// The error that the specification has for a request that cannot be carried out.
    pub fn check(&self, capacity: u64, read_only: bool) -> Result<(), Errno> {
        use Command::{Flush, Read, Trim, Unknown, Write, WriteZeroes};
        let allowed = if self.command == WriteZeroes { FLAG_FUA | FLAG_NO_HOLE } else { FLAG_FUA };
        let is_inside =
            self.offset.checked_add(self.length.into()).is_some_and(|it| it <= capacity);
        match self.command {
            _ if self.flags & !allowed != 0 => Err(Errno::Invalid),
            Unknown => Err(Errno::Invalid),
            Flush => Ok(()),
            Write | Trim | WriteZeroes if read_only => Err(Errno::Permission),
            Read | Write if self.length > MAX_PAYLOAD => Err(Errno::Invalid),
            _ if is_inside => Ok(()),
            Write | WriteZeroes => Err(Errno::NoSpace),
            _ => Err(Errno::Invalid),
        }
    }

    /// What precedes a read's data, and is all of any other reply.
    pub fn reply(&self, error: Option<Errno>) -> [u8; REPLY_BYTES] {
        let error = error.map_or(0, |error| error as u32).into();
        transmute!(RawReply { magic: SIMPLE_REPLY_MAGIC.into(), error, cookie: self.cookie.into() })
    }
}

/// Whether these bytes are whole requests up to an `NBD_CMD_DISC`.
pub fn reaches_disconnect(mut stream: &[u8]) -> bool {
    while let Some((&raw, rest)) = stream.split_first_chunk()
        && let Ok(header) = Header::decode(raw)
    {
        if header.command == Command::Disconnect {
            return true;
        }
        stream = rest.get(header.payload_bytes()..).unwrap_or_default();
    }
    false
}
