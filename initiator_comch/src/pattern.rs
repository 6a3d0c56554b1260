//! Which block comes next, and whether it is read or written.

use std::ops::Range;

use crate::flags::Order;
use crate::workload::Workload;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// One request of the load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub block: u64,
    pub direction: Direction,
}

pub struct Pattern {
    order: Order,
    read_percent: u8,
    blocks: Range<u64>,
    cursor: u64,
    rng: fastrand::Rng,
}

impl Pattern {
    pub fn new(workload: &Workload, worker: usize) -> Self {
        let blocks = workload.blocks_of(worker);
        Self {
            order: workload.pattern,
            read_percent: workload.read_percent,
            cursor: blocks.start,
            blocks,
            // Fixed, so that two runs with the same flags make the same requests.
            rng: fastrand::Rng::with_seed(worker as u64),
        }
    }

    #[inline]
    pub fn next(&mut self) -> Access {
        let block = match self.order {
            Order::Random => self.rng.u64(self.blocks.clone()),
            Order::Sequential => {
                let block = self.cursor;
                self.cursor =
                    if block + 1 < self.blocks.end { block + 1 } else { self.blocks.start };
                block
            }
        };
        let is_read = self.rng.u8(..100) < self.read_percent;
        Access { block, direction: if is_read { Direction::Read } else { Direction::Write } }
    }
}
