//! A submission queue entry and a completion queue entry. Any bit pattern is a value of these types.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::status::Status;

/// The opcode of the commands that only fabrics have, on any queue.
const FABRICS: u8 = 0x7F;

/// The types of those.
pub const PROPERTY_SET: u8 = 0x00;
pub const CONNECT: u8 = 0x01;
pub const PROPERTY_GET: u8 = 0x04;
pub const AUTHENTICATION_SEND: u8 = 0x05;
pub const AUTHENTICATION_RECEIVE: u8 = 0x06;

/// A subsystem's only namespace, and the id that stands for all.
pub const NAMESPACE: u32 = 1;
pub const ALL_NAMESPACES: u32 = u32::MAX;

/// The type of a descriptor whose data is in the capsule.
const IN_CAPSULE: u8 = 0x01;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Command {
    pub opcode: u8,
    flags: u8,
    pub id: U16,
    /// In a fabrics command, its first byte is the type.
    pub namespace: U32,
    reserved: [u8; 16],
    pub data: Descriptor,
    /// Dwords 10 to 15.
    dwords: [U32; 6],
}

/// Says where a command's data is: an SGL descriptor.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Descriptor {
    pub address: U64,
    /// A length, or on RDMA a shorter length and a key.
    pub details: [u8; 7],
    pub kind: u8,
}

#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct Completion {
    pub result: U64,
    pub head: U16,
    pub queue: U16,
    pub id: U16,
    pub status: U16,
}

const _: () = assert!(size_of::<Command>() == 64 && size_of::<Completion>() == 16);

impl Command {
    /// One of dwords 10 to 15.
    #[inline]
    pub fn dword(&self, number: usize) -> u32 {
        self.dwords[number - 10].get()
    }

    /// That dword and the next.
    #[inline]
    pub fn qword(&self, number: usize) -> u64 {
        u64::from(self.dword(number)) | u64::from(self.dword(number + 1)) << 32
    }

    /// Its type, if it is a fabrics command.
    #[inline]
    pub fn fabrics_type(&self) -> Option<u8> {
        (self.opcode == FABRICS).then_some(self.namespace.get() as u8)
    }

    #[inline]
    pub fn check_unfused(&self) -> Result<(), Status> {
        if self.flags & 0b11 == 0 { Ok(()) } else { Err(Status::INVALID_FIELD) }
    }
}

impl Descriptor {
    #[inline]
    pub fn is_in_capsule(&self) -> bool {
        self.kind == IN_CAPSULE
    }

    /// The length in any descriptor that has no key.
    #[inline]
    pub fn length(&self) -> u32 {
        let [a, b, c, d, ..] = self.details;
        u32::from_le_bytes([a, b, c, d])
    }

    /// Checks that it describes `bytes` of the `present` that have come in the capsule.
    #[inline]
    pub fn check_in_capsule(&self, bytes: u32, present: usize) -> Result<(), Status> {
        if self.address.get() > present as u64 {
            Err(Status::INVALID_SGL_OFFSET)
        } else if self.length() != bytes || self.address.get() + u64::from(bytes) > present as u64 {
            Err(Status::INVALID_SGL_LENGTH)
        } else {
            Ok(())
        }
    }
}

/// A structure that is being filled in, by the byte offsets of the specification.
pub struct Page(pub Vec<u8>);

impl Page {
    pub fn new(bytes: usize) -> Self {
        Self(vec![0; bytes])
    }

    pub fn set(&mut self, offset: usize, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0[offset..][..bytes.as_ref().len()].copy_from_slice(bytes.as_ref());
        self
    }

    /// A field of ASCII, which is padded with spaces.
    pub fn set_text(&mut self, offset: usize, width: usize, text: &str) -> &mut Self {
        self.set(offset, &format!("{text:width$}").as_bytes()[..width])
    }
}
