//! What a volume holds. Every sector names the write that it came from.

use super::census;
use super::model;
use crate::storage::Contents;
use crate::timeline::Time;
use crate::volume::BLOCK_BYTES;

/// Few, so that requests often overlap.
pub const BLOCKS: usize = 16;
pub const SECTORS_PER_BLOCK: usize = 4;
pub const SECTORS: usize = BLOCKS * SECTORS_PER_BLOCK;
/// The unit of the clients' requests.
pub const SECTOR_BYTES: usize = BLOCK_BYTES / SECTORS_PER_BLOCK;

/// Numbers a volume's requests in the order of their submission, from 1.
pub type RequestId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data {
    Zeros,
    Write(RequestId),
}

impl Data {
    pub fn encode(self, sector: usize) -> Vec<u8> {
        let word = match self {
            Self::Zeros => 0,
            Self::Write(id) => id * SECTORS as u64 + sector as u64,
        };
        word.to_le_bytes().repeat(SECTOR_BYTES / size_of::<u64>())
    }

    pub fn decode(sector: usize, bytes: &[u8]) -> Self {
        let data = match u64::from_le_bytes(*bytes.first_chunk().unwrap()) {
            0 => Self::Zeros,
            word => Self::Write(word / SECTORS as u64),
        };
        assert!(bytes == data.encode(sector), "sector {sector} is torn, or holds another's data");
        data
    }
}

/// The data of the volume with this index, which its model keeps.
pub struct ModelContents(pub usize);

impl Contents for ModelContents {
    fn blocks(&self) -> usize {
        BLOCKS
    }

    fn read(&self, block: usize) -> Vec<u8> {
        let sectors = (block * SECTORS_PER_BLOCK..).take(SECTORS_PER_BLOCK);
        model::with(self.0, |model| sectors.flat_map(|it| model.stored(it).encode(it)).collect())
    }

    fn write(&self, block: usize, bytes: &[u8], submitted: Time) {
        census::note_landing(self.0, submitted);
        for (sector, bytes) in (block * SECTORS_PER_BLOCK..).zip(bytes.chunks(SECTOR_BYTES)) {
            model::with(self.0, |model| model.land(sector, Data::decode(sector, bytes)));
        }
    }
}
