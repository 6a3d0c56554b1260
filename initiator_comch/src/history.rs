//! What a validating worker knows about its blocks, and how that steers its requests.
//!
//! Every write is read back before its block is written again, and a block has one request at a
//! time, since requests in flight are unordered.

use std::ops::Range;

use crate::pattern::{Access, Direction};
use crate::stamp::Generation;

/// A block's state, packed so that a fresh history is all zeros and takes no memory until used.
const BUSY: u32 = 1 << 31;
const UNCHECKED: u32 = 1 << 30;
const WRITES: u32 = UNCHECKED - 1;

pub struct WriteHistory {
    run: u32,
    first_block: u64,
    states: Vec<u32>,
    busy: usize,
    /// Writes that became read-backs. As many later reads become writes, which keeps the mix.
    writes_owed: u64,
    /// How far the closing read-back has got.
    read_back_to: usize,
}

impl WriteHistory {
    pub fn new(blocks: Range<u64>, run: u32) -> Self {
        let states = vec![0; (blocks.end - blocks.start) as usize];
        Self { run, first_block: blocks.start, states, busy: 0, writes_owed: 0, read_back_to: 0 }
    }

    pub fn has_idle_block(&self) -> bool {
        self.busy < self.states.len()
    }

    /// The nearest thing to `wanted` that can be checked. There must be an idle block.
    pub fn begin(&mut self, wanted: Access) -> Access {
        let mut index = self.index(wanted.block);
        while self.states[index] & BUSY != 0 {
            index = (index + 1) % self.states.len();
        }
        self.writes_owed += u64::from(wanted.direction == Direction::Write);
        let state = &mut self.states[index];
        if *state & UNCHECKED != 0 || self.writes_owed == 0 {
            return self.occupy(index, Direction::Read);
        }
        self.writes_owed -= 1;
        *state = ((*state & WRITES) % WRITES + 1) | UNCHECKED;
        self.occupy(index, Direction::Write)
    }

    /// The next write that is still to be read back, once the load is over.
    pub fn begin_read_back(&mut self) -> Option<Access> {
        let rest = &self.states[self.read_back_to..];
        let Some(distance) = rest.iter().position(|state| state & UNCHECKED != 0) else {
            self.read_back_to = self.states.len();
            return None;
        };
        self.read_back_to += distance + 1;
        Some(self.occupy(self.read_back_to - 1, Direction::Read))
    }

    /// What the block should hold; `None` if this run has not written it.
    pub fn generation(&self, block: u64) -> Option<Generation> {
        let write = self.states[self.index(block)] & WRITES;
        (write > 0).then_some(Generation { run: self.run, write })
    }

    pub fn finish(&mut self, access: Access) {
        let index = self.index(access.block);
        self.states[index] &= if access.direction == Direction::Read { WRITES } else { !BUSY };
        self.busy -= 1;
    }

    fn occupy(&mut self, index: usize, direction: Direction) -> Access {
        self.states[index] |= BUSY;
        self.busy += 1;
        Access { block: self.first_block + index as u64, direction }
    }

    fn index(&self, block: u64) -> usize {
        (block - self.first_block) as usize
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_write_is_read_back_and_no_block_has_two_requests() {
        let mut rng = fastrand::Rng::with_seed(7420);
        let mut history = WriteHistory::new(10..18, 0);
        let (mut in_flight, mut unchecked) = (Vec::<Access>::new(), HashSet::new());
        let mut note = |access: Access| match access.direction {
            Direction::Write => assert!(unchecked.insert(access.block), "overwritten unchecked"),
            Direction::Read => _ = unchecked.remove(&access.block),
        };
        for _ in 0..10_000 {
            if history.has_idle_block() && (in_flight.is_empty() || rng.bool()) {
                let direction = if rng.bool() { Direction::Read } else { Direction::Write };
                let access = history.begin(Access { block: rng.u64(10..18), direction });
                assert!(in_flight.iter().all(|other| other.block != access.block));
                note(access);
                in_flight.push(access);
            } else {
                history.finish(in_flight.swap_remove(rng.usize(..in_flight.len())));
            }
        }
        in_flight.into_iter().for_each(|access| history.finish(access));
        std::iter::from_fn(|| history.begin_read_back()).for_each(note);
        assert!(unchecked.is_empty());
    }
}
