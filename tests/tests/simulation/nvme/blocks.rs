//! The volume's data. Each block has one writer, whose writes count up and never overlap, so a count
//! that falls is a stale write.

use std::sync::Mutex;

use crate::storage::Contents;
use crate::timeline::Time;
use crate::volume::BLOCK_BYTES;

/// Each host has this many blocks, and a request under way for each.
pub const BLOCKS_PER_HOST: usize = 4;

#[derive(Default)]
pub struct Blocks(Mutex<[u64; 2 * BLOCKS_PER_HOST]>);

pub fn encode(count: u64) -> Vec<u8> {
    count.to_le_bytes().repeat(BLOCK_BYTES / size_of::<u64>())
}

pub fn decode(bytes: &[u8]) -> u64 {
    let count = u64::from_le_bytes(*bytes.first_chunk().unwrap());
    assert!(bytes == encode(count), "a block is torn");
    count
}

impl Contents for Blocks {
    fn blocks(&self) -> usize {
        2 * BLOCKS_PER_HOST
    }

    fn read(&self, block: usize) -> Vec<u8> {
        encode(self.0.lock().unwrap()[block])
    }

    fn write(&self, block: usize, bytes: &[u8], _: Time) {
        let (new, old) =
            (decode(bytes), std::mem::replace(&mut self.0.lock().unwrap()[block], decode(bytes)));
        assert!(new >= old, "write {new} of block {block} has landed over write {old}");
    }
}
