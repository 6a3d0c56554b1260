//! The bytes of a state file. Integers are little-endian, and all other bytes are zero.

use blake2::{Blake2s256, Digest};
use zcstore_protocol::control::{
    Admission, BootId, Cause, ClientId, Epoch, Generation, Ticket, VolumeId,
};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use crate::Access;
use crate::disk::identity::{Identity, KnownVolume, Standby};

pub const FILE_BYTES: usize = 4096;
pub const MAGIC: [u8; 16] = *b"zcstore state\n\0\0";
pub const VERSION: u64 = 2;
/// Version 2 gives a meaning only to bytes and flags that this one leaves zero.
pub const FIRST_VERSION: u64 = 1;

// Places in the file, in 64-bit words.
pub const VERSION_WORD: usize = 2;
/// 0 if there is no record yet, and else 1 or 2. A new record goes to the other place before this
/// changes, so a process that is killed never leaves half of one.
pub const CURRENT_RECORD: usize = 3;
/// The largest size that the volume is known to have had.
pub const CAPACITY: usize = 4;
pub const FLUSH_FAILED: usize = 5;
/// What [`CHANGES`] was when the last successful flush was sent.
pub const FLUSHED: usize = 6;
/// The process that last had lent files registered with a device, or 0.
pub const REGISTRANT: usize = 7;
/// Rises before changes without force-unit-access complete.
pub const CHANGES: usize = 8;
pub const NAME_LENGTH: usize = 9;
/// One more than the length of the program's memo, or 0 if there is none.
pub const MEMO_END: usize = 10;
pub const RECORDS: [usize; 2] = [32, 64];
/// The name of the volume on which the client may hold a claim.
pub const NAME: std::ops::Range<usize> = 128..256;
pub const MEMO: std::ops::Range<usize> = 256..512;

const _: () = assert!(8 * (NAME.end - NAME.start) >= zcstore_protocol::limits::MAX_TEXT_BYTES);

pub const RECORD_WORDS: usize = size_of::<Record>() / size_of::<u64>();
pub type RecordWords = [u64; RECORD_WORDS];

// Version 1 also had a flag 4, and fields in `unused`, `ticket` and `more_unused`, which are ignored.
const HAS_VOLUME: u8 = 1;
const HAS_ADMISSION: u8 = 2;
const HAS_FAULT: u8 = 8;
const MAY_HOLD_CLAIM: u8 = 16;
const HAS_REBOOTED: u8 = 32;
const WAS_READ_ONLY: u8 = 64;

const STANDS_BY: u8 = 1;
const HAS_TICKET: u8 = 2;
const IS_VACANT: u8 = 4;

const ACCESSES: [Access; 3] = [Access::ReadWrite, Access::ReadOnly, Access::Exclusive];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    client: [u8; 16],
    boot: [u8; 16],
    epoch: u64,
    access: u8,
    flags: u8,
    fault: u8,
    standby: u8,
    unused: [u8; 12],
    ticket: u64,
    cache: [u8; 16],
    more_unused: [u8; 24],
    volume: [u8; 16],
    admitted_epoch: u64,
    generation: u64,
    checksum: [u8; 32],
}

impl Record {
    fn digest(&self) -> [u8; 32] {
        Blake2s256::digest(&self.as_bytes()[..std::mem::offset_of!(Self, checksum)]).into()
    }
}

/// A file that holds no client yet.
pub fn empty_file() -> Vec<u8> {
    let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
    bytes.resize(FILE_BYTES, 0);
    bytes
}

pub fn encode(identity: &Identity) -> RecordWords {
    let mut record = Record::new_zeroed();
    (record.client, record.boot) = (identity.client.0, identity.boot.0);
    record.epoch = identity.epoch.0;
    record.access = ACCESSES.iter().take_while(|&&access| access != identity.access).count() as u8;
    if let Some(cause) = identity.fault {
        record.flags |= HAS_FAULT;
        record.fault = cause.into();
    }
    if let Some(KnownVolume { cache, admission, was_read_only }) = identity.volume {
        (record.flags, record.cache) = (record.flags | HAS_VOLUME, cache);
        record.flags |= if was_read_only { WAS_READ_ONLY } else { 0 };
        if let Some(Admission { volume, epoch, generation }) = admission {
            (record.flags, record.volume) = (record.flags | HAS_ADMISSION, volume.0);
            (record.admitted_epoch, record.generation) = (epoch.0, generation.0);
        }
    }
    record.flags |= if identity.may_hold_claim { MAY_HOLD_CLAIM } else { 0 };
    record.flags |= if identity.has_rebooted { HAS_REBOOTED } else { 0 };
    if let Some(Standby { ticket, is_vacant }) = identity.standby {
        record.standby =
            STANDS_BY | ticket.map_or(0, |_| HAS_TICKET) | if is_vacant { IS_VACANT } else { 0 };
        record.ticket = ticket.map_or(0, |ticket| ticket.0);
    }
    record.checksum = record.digest();
    transmute!(record)
}

/// `None` if the record is damaged.
pub fn decode(words: RecordWords) -> Option<Identity> {
    let record: Record = transmute!(words);
    let has = |flag| record.flags & flag != 0;
    let admission = has(HAS_ADMISSION).then_some(Admission {
        volume: VolumeId(record.volume),
        epoch: Epoch(record.admitted_epoch),
        generation: Generation(record.generation),
    });
    (record.checksum == record.digest()).then_some(Identity {
        client: ClientId(record.client),
        epoch: Epoch(record.epoch),
        access: *ACCESSES.get(usize::from(record.access))?,
        boot: BootId(record.boot),
        volume: has(HAS_VOLUME).then_some(KnownVolume {
            cache: record.cache,
            admission,
            was_read_only: has(WAS_READ_ONLY),
        }),
        fault: has(HAS_FAULT).then_some(Cause::from(record.fault)),
        may_hold_claim: has(MAY_HOLD_CLAIM),
        has_rebooted: has(HAS_REBOOTED),
        standby: (record.standby & STANDS_BY != 0).then_some(Standby {
            ticket: (record.standby & HAS_TICKET != 0).then_some(Ticket(record.ticket)),
            is_vacant: record.standby & IS_VACANT != 0,
        }),
    })
}
