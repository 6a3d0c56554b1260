//! What a chain asks of a virtio block device. Its header, data and status may be cut into
//! descriptors in any way.

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_DISCARD,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
    VIRTIO_BLK_T_WRITE_ZEROES, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP,
};
use zerocopy::{FromBytes, IntoBytes};

use super::chain::{Chain, GuestAddress, GuestRange, QueueFault, ReadGuest};

/// Virtio counts in these, whatever the logical block size.
pub const SECTOR_BYTES: u64 = 512;

/// The longest discard or write of zeroes that is advertised: 1 GiB. Windows sends longer ones.
pub const MAX_DISCARD_SECTORS: u32 = 1 << 21;

/// Offsets and lengths are in bytes. A read's or a write's data is what is left in its chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Read { offset: u64, length: u32 },
    Write { offset: u64 },
    Flush,
    Discard { offset: u64, length: usize },
    WriteZeroes { offset: u64, length: usize, may_unmap: bool },
    GetSerial,
}

/// Why a request fails.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("its header is short, or outside the guest's memory")]
    BadHeader,
    #[error("its data is not whole sectors, is too long, or goes the wrong way")]
    BadData,
    #[error("its data is outside the guest's memory")]
    OutsideMemory,
    #[error("the device lacks its type or one of its flags")]
    Unsupported,
    #[error(transparent)]
    Disk(#[from] zcstore_client::Error),
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    kind: u32,
    reserved: u32,
    sector: u64,
}

/// The data of a discard or a write of zeroes.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct SectorRange {
    sector: u64,
    sectors: u32,
    flags: u32,
}

/// The byte that tells the guest how a request went.
pub fn status_byte(outcome: &Result<u32, Failure>) -> u8 {
    let status = match outcome {
        Ok(_) => VIRTIO_BLK_S_OK,
        Err(Failure::Unsupported) => VIRTIO_BLK_S_UNSUPP,
        Err(_) => VIRTIO_BLK_S_IOERR,
    };
    status as u8
}

/// Takes the status byte off the end of a chain, and returns where it is.
#[inline]
pub fn take_status(chain: &mut Chain) -> Result<GuestAddress, QueueFault> {
    let last = chain.writable.last_mut().ok_or(QueueFault::NoStatus)?;
    last.length -= 1;
    let address = GuestAddress(last.address.0 + u64::from(last.length));
    chain.writable.pop_if(|it| it.length == 0);
    Ok(address)
}

/// Takes the command off the front of a chain that has lost its status byte.
#[inline]
pub fn take_command(chain: &mut Chain, memory: &impl ReadGuest) -> Result<Command, Failure> {
    let Header { kind, sector, .. } =
        take_front(&mut chain.readable, memory).ok_or(Failure::BadHeader)?;
    match kind {
        VIRTIO_BLK_T_IN if chain.readable.is_empty() => {
            Ok(Command::Read { offset: offset_of(sector)?, length: data_length(&chain.writable)? })
        }
        VIRTIO_BLK_T_OUT if chain.writable.is_empty() => {
            data_length(&chain.readable).and(Ok(Command::Write { offset: offset_of(sector)? }))
        }
        VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT => Err(Failure::BadData),
        VIRTIO_BLK_T_FLUSH => Ok(Command::Flush),
        VIRTIO_BLK_T_GET_ID => Ok(Command::GetSerial),
        VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES => {
            let range =
                take_front(&mut chain.readable, memory).filter(|_| chain.readable.is_empty());
            range_command(kind, range.ok_or(Failure::BadData)?)
        }
        _ => Err(Failure::Unsupported),
    }
}

fn range_command(
    kind: u32,
    SectorRange { sector, sectors, flags }: SectorRange,
) -> Result<Command, Failure> {
    let (offset, length) = (offset_of(sector)?, sectors as usize * SECTOR_BYTES as usize);
    match (kind, flags) {
        (VIRTIO_BLK_T_DISCARD, 0) => Ok(Command::Discard { offset, length }),
        (VIRTIO_BLK_T_WRITE_ZEROES, 0 | VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP) => {
            Ok(Command::WriteZeroes { offset, length, may_unmap: flags != 0 })
        }
        _ => Err(Failure::Unsupported),
    }
}

#[inline]
fn offset_of(sector: u64) -> Result<u64, Failure> {
    sector.checked_mul(SECTOR_BYTES).ok_or(Failure::BadData)
}

#[inline]
fn data_length(ranges: &[GuestRange]) -> Result<u32, Failure> {
    let length: u64 = ranges.iter().map(|it| u64::from(it.length)).sum();
    length.try_into().ok().filter(|_| length.is_multiple_of(SECTOR_BYTES)).ok_or(Failure::BadData)
}

#[inline]
fn take_front<T: FromBytes + IntoBytes>(
    ranges: &mut Vec<GuestRange>,
    memory: &impl ReadGuest,
) -> Option<T> {
    let mut value = T::new_zeroed();
    let mut unfilled = value.as_mut_bytes();
    while !unfilled.is_empty() {
        let first = ranges.first_mut()?;
        let part = unfilled.split_off_mut(..unfilled.len().min(first.length as usize))?;
        memory.read(first.address, part)?;
        first.address.0 += part.len() as u64;
        first.length -= part.len() as u32;
        if first.length == 0 {
            ranges.remove(0);
        }
    }
    Some(value)
}
