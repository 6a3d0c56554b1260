//! What a validated write puts in a block, and what a wrong block says about how it went wrong.
//!
//! Each 64-byte line holds its own volume offset, the write's generation, and six words mixed from
//! the two. So any line can be told to be sound, and to belong elsewhere or to another write.

use std::fmt;

const LINE_BYTES: usize = 64;
const WORD_BYTES: usize = size_of::<u64>();

/// Fills a buffer before a read, so that a read which moves nothing cannot pass.
pub const POISON: u8 = 0xEE;

/// Which write this was: a number drawn for the run, and a count for the block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation {
    pub run: u32,
    pub write: u32,
}

impl Generation {
    fn word(self) -> u64 {
        u64::from(self.run) << 32 | u64::from(self.write)
    }

    fn from_word(word: u64) -> Self {
        Self { run: (word >> 32) as u32, write: word as u32 }
    }
}

impl fmt::Display for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}.{}", self.run, self.write)
    }
}

/// How a block differs from what was last written to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    #[error("lost: it reads as zeros")]
    Lost,
    #[error("stale: it holds generation {0}")]
    Stale(Generation),
    #[error("torn: only part of it is right, and byte {0} is the first that is not")]
    Torn(usize),
    #[error("misplaced: it holds the data of offset {0}")]
    Misplaced(u64),
    #[error("not read: the buffer was left as it was")]
    Unread,
    #[error("corrupt: it holds data without a stamp")]
    Corrupt,
}

#[inline]
fn line(offset: u64, generation: u64) -> [u8; LINE_BYTES] {
    let mixed = (offset ^ generation.rotate_left(29)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let mut line = [0; LINE_BYTES];
    for (index, word) in line.as_chunks_mut::<WORD_BYTES>().0.iter_mut().enumerate() {
        *word = match index {
            0 => offset,
            1 => generation,
            _ => !mixed.rotate_left(9 * index as u32),
        }
        .to_le_bytes();
    }
    line
}

fn offsets(offset: u64) -> impl Iterator<Item = u64> {
    (offset..).step_by(LINE_BYTES)
}

/// Stamps a block that is to be written at `offset`. Its size is a multiple of 64.
pub fn apply(block: &mut [u8], offset: u64, generation: Generation) {
    for (bytes, offset) in block.as_chunks_mut().0.iter_mut().zip(offsets(offset)) {
        *bytes = line(offset, generation.word());
    }
}

/// Checks a block that was read at `offset`.
pub fn check(block: &[u8], offset: u64, generation: Generation) -> Result<(), Damage> {
    let lines = || block.as_chunks::<LINE_BYTES>().0.iter().zip(offsets(offset));
    let is_right = |(bytes, offset): &(&_, u64)| **bytes == line(*offset, generation.word());
    let Some((found, at)) = lines().find(|line| !is_right(line)) else { return Ok(()) };

    let word = |index: usize| u64::from_le_bytes(found.as_chunks().0[index]);
    let is_stamp = *found == line(word(0), word(1));
    Err(if is_stamp && word(0) != at {
        Damage::Misplaced(word(0).wrapping_sub(at - offset))
    } else if lines().any(|line| is_right(&line)) {
        let within = found.iter().zip(line(at, generation.word())).position(|(a, b)| *a != b);
        Damage::Torn((at - offset) as usize + within.unwrap_or(0))
    } else if is_stamp {
        Damage::Stale(Generation::from_word(word(1)))
    } else if block.iter().all(|&byte| byte == 0) {
        Damage::Lost
    } else if block.iter().all(|&byte| byte == POISON) {
        Damage::Unread
    } else {
        Damage::Corrupt
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: Generation = Generation { run: 7, write: 1 };
    const NEW: Generation = Generation { run: 7, write: 2 };

    fn stamped(offset: u64, generation: Generation) -> Vec<u8> {
        let mut block = vec![0; 512];
        apply(&mut block, offset, generation);
        block
    }

    #[test]
    fn each_kind_of_damage_is_told_apart() {
        let verdict = |block: &[u8]| check(block, 4096, NEW);
        assert_eq!(verdict(&stamped(4096, NEW)), Ok(()));
        assert_eq!(verdict(&[0; 512]), Err(Damage::Lost));
        assert_eq!(verdict(&stamped(4096, OLD)), Err(Damage::Stale(OLD)));
        let other_run = Generation { run: 8, ..NEW };
        assert_eq!(verdict(&stamped(4096, other_run)), Err(Damage::Stale(other_run)));
        assert_eq!(verdict(&stamped(8192, NEW)), Err(Damage::Misplaced(8192)));
        let torn = [&stamped(4096, NEW)[..256], &stamped(4096, OLD)[256..]].concat();
        assert_eq!(verdict(&torn), Err(Damage::Torn(264)));
        assert_eq!(verdict(&[POISON; 512]), Err(Damage::Unread));
        assert_eq!(verdict(&[1; 512]), Err(Damage::Corrupt));
    }

    #[test]
    fn any_flipped_bit_is_found() {
        for bit in 0..512 * 8 {
            let mut block = stamped(0, NEW);
            block[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(check(&block, 0, NEW), Err(Damage::Torn(bit / 8)));
        }
    }
}
