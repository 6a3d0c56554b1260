//! The headers of the requests of NBD's transmission phase. All integers are big-endian.

use std::io;
use std::ops::Range;

use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, transmute};

pub const HEADER_BYTES: usize = size_of::<RawHeader>();

/// The longest read or write: what a client may assume of a server that it has not asked.
pub const MAX_PAYLOAD: u32 = 32 << 20;

const REQUEST_MAGIC: u32 = 0x2560_9513;

const FLAG_FUA: u16 = 1 << 0;
const FLAG_NO_HOLE: u16 = 1 << 1;
const FLAG_DONT_FRAGMENT: u16 = 1 << 2;
const FLAG_ONE_EXTENT: u16 = 1 << 3;
const FLAG_FAST_ZERO: u16 = 1 << 4;

/// What a client has negotiated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extensions {
    pub structured_replies: bool,
    /// The metadata context `base:allocation`.
    pub allocation: bool,
}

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Read,
    Write,
    Disconnect,
    Flush,
    Trim,
    WriteZeroes,
    BlockStatus,
    Unknown,
}

/// The protocol's own numbers, whatever the machine's are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Errno {
    Permission = 1,
    Io = 5,
    Invalid = 22,
    NoSpace = 28,
    Unsupported = 95,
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
    /// Those of its client.
    pub extensions: Extensions,
}

impl Header {
    pub fn decode(bytes: [u8; HEADER_BYTES], extensions: Extensions) -> io::Result<Self> {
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
            7 if extensions.allocation => Command::BlockStatus,
            _ => Command::Unknown,
        };
        let (flags, cookie, offset, length) =
            (flags.get(), cookie.get(), offset.get(), length.get());
        Ok(Self { command, flags, cookie, offset, length, extensions })
    }

    pub fn is_forced(&self) -> bool {
        self.flags & FLAG_FUA != 0
    }

    pub fn wants_no_hole(&self) -> bool {
        self.flags & FLAG_NO_HOLE != 0
    }

    pub fn wants_fast_zero(&self) -> bool {
        self.flags & FLAG_FAST_ZERO != 0
    }

    pub fn wants_one_extent(&self) -> bool {
        self.flags & FLAG_ONE_EXTENT != 0
    }

    pub fn modifies(&self) -> bool {
        matches!(self.command, Command::Write | Command::Trim | Command::WriteZeroes)
    }

    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset.saturating_add(self.length.into())
    }

    /// The bytes that follow it on the socket.
    pub fn payload_bytes(&self) -> usize {
        if self.command == Command::Write { self.length as usize } else { 0 }
    }

    /// The error that the specification has for a request that cannot be carried out.
    pub fn check(&self, capacity: u64, read_only: bool, minimum_size: u32) -> Result<(), Errno> {
        use Command::{BlockStatus, Flush, Read, Unknown, Write, WriteZeroes};
        let allowed = FLAG_FUA
            | match self.command {
                Read if self.extensions.structured_replies => FLAG_DONT_FRAGMENT,
                WriteZeroes => FLAG_NO_HOLE | FLAG_FAST_ZERO,
                BlockStatus => FLAG_ONE_EXTENT,
                _ => 0,
            };
        let is_inside =
            self.offset.checked_add(self.length.into()).is_some_and(|end| end <= capacity);
        // The size is a power of two.
        let is_whole = (self.offset | u64::from(self.length)) & u64::from(minimum_size - 1) == 0;
        match self.command {
            _ if self.flags & !allowed != 0 => Err(Errno::Invalid),
            Unknown => Err(Errno::Invalid),
            Flush => Ok(()),
            BlockStatus if self.length == 0 => Err(Errno::Invalid),
            _ if read_only && self.modifies() => Err(Errno::Permission),
            Read | Write if self.length > MAX_PAYLOAD => Err(Errno::Invalid),
            Write | WriteZeroes if !is_whole => Err(Errno::Invalid),
            _ if is_inside => Ok(()),
            Write | WriteZeroes => Err(Errno::NoSpace),
            _ => Err(Errno::Invalid),
        }
    }
}

/// Whether these bytes are whole requests up to an `NBD_CMD_DISC`.
pub fn reaches_disconnect(mut stream: &[u8]) -> bool {
    while let Some((&raw, rest)) = stream.split_first_chunk()
        && let Ok(header) = Header::decode(raw, Extensions::default())
    {
        if header.command == Command::Disconnect {
            return true;
        }
        stream = rest.get(header.payload_bytes()..).unwrap_or_default();
    }
    false
}
