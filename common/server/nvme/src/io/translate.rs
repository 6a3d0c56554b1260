//! From the commands of the NVM command set to the target's requests, and from their outcomes back.

use zcstore_protocol::{self as protocol, Capacity, Geometry, Operation, Request};

use crate::command::{ALL_NAMESPACES, Command, NAMESPACE};
use crate::status::Status;
use crate::wire::MAX_TRANSFER;

pub const FLUSH: u8 = 0x00;
pub const WRITE: u8 = 0x01;
pub const READ: u8 = 0x02;
pub const WRITE_ZEROES: u8 = 0x08;
pub const DATASET_MANAGEMENT: u8 = 0x09;

/// In dword 12, and for Dataset Management in dword 11.
const FORCE_UNIT_ACCESS: u32 = 1 << 30;
const MAY_DEALLOCATE: u32 = 1 << 25;
const DEALLOCATE: u32 = 1 << 2;

pub const RANGE_BYTES: usize = 16;

/// A volume as a host addresses it.
#[derive(Clone, Debug)]
pub struct Blocks {
    pub geometry: Geometry,
    pub capacity: Capacity,
}

/// Some of a volume's bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    pub offset: u64,
    pub bytes: u64,
}

/// What a command asks for.
pub enum Work {
    Request(Operation, Extent, u8),
    /// To discard the extents of a list, which has this many bytes.
    Discard(u32),
    Nothing,
}

impl Blocks {
    /// The logarithm of a block's size. A smaller block would need a read before each write.
    #[inline]
    pub fn shift(&self) -> u32 {
        self.geometry.io_alignment.max(512).trailing_zeros()
    }

    #[inline]
    pub fn count(&self) -> u64 {
        self.capacity.get() >> self.shift()
    }

    #[inline]
    fn extent(&self, first: u64, blocks: u64) -> Result<Extent, Status> {
        match first.checked_add(blocks) {
            Some(end) if end <= self.count() => {
                Ok(Extent { offset: first << self.shift(), bytes: blocks << self.shift() })
            }
            _ => Err(Status::LBA_OUT_OF_RANGE),
        }
    }

    /// One entry of a Dataset Management command's list.
    pub fn range(&self, entry: &[u8; RANGE_BYTES]) -> Result<Extent, Status> {
        let fields = u128::from_le_bytes(*entry);
        self.extent((fields >> 64) as u64, ((fields >> 32) as u32).into())
    }

    #[inline]
    pub fn translate(&self, command: &Command) -> Result<Work, Status> {
        let operation = match command.opcode {
            READ => Operation::Read,
            WRITE => Operation::Write,
            FLUSH => Operation::Flush,
            WRITE_ZEROES => Operation::WriteZeroes,
            DATASET_MANAGEMENT => Operation::Discard,
            _ => return Err(Status::INVALID_OPCODE),
        };
        command.check_unfused()?;
        match (command.namespace.get(), operation) {
            (NAMESPACE | ALL_NAMESPACES, Operation::Flush) => {
                return Ok(Work::Request(operation, Extent::default(), 0));
            }
            (NAMESPACE, Operation::Discard) if command.dword(11) & DEALLOCATE == 0 => {
                return Ok(Work::Nothing);
            }
            (NAMESPACE, Operation::Discard) => {
                return Ok(Work::Discard(
                    (command.dword(10) as u8 as u32 + 1) * RANGE_BYTES as u32,
                ));
            }
            (NAMESPACE, _) => {}
            _ => return Err(Status::INVALID_NAMESPACE),
        }
        let options = command.dword(12);
        let extent = self.extent(command.qword(10), u64::from(options as u16) + 1)?;
        if operation.has_payload() && extent.bytes > MAX_TRANSFER.into() {
            return Err(Status::INVALID_FIELD);
        }
        let mut flags = 0;
        if operation.modifies() && options & FORCE_UNIT_ACCESS != 0 {
            flags |= Request::FORCE_UNIT_ACCESS;
        }
        if operation == Operation::WriteZeroes && options & MAY_DEALLOCATE == 0 {
            flags |= Request::KEEP_ALLOCATED;
        }
        Ok(Work::Request(operation, extent, flags))
    }
}

#[inline]
pub fn status_of(outcome: protocol::Status, operation: Operation) -> Status {
    match (outcome, operation) {
        // A discard is only advice.
        (protocol::Status::OK, _) | (protocol::Status::UNSUPPORTED, Operation::Discard) => {
            Status::SUCCESS
        }
        (protocol::Status::READ_ONLY, _) => Status::WRITE_PROTECTED,
        (protocol::Status::NO_SPACE, _) => Status::CAPACITY_EXCEEDED,
        (protocol::Status::IO_ERROR, Operation::Read) => Status::READ_ERROR,
        (protocol::Status::IO_ERROR, _) => Status::WRITE_FAULT,
        _ => Status::INTERNAL_ERROR,
    }
}
