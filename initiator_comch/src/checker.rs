//! What a worker puts in its buffers, and whether what it reads back is right.

use crate::expected::Expected;
use crate::ledger::Ledger;
use crate::pattern::{Access, Direction};
use crate::stamp;
use crate::workload::Workload;

pub enum Checker<'a> {
    None,
    /// For `--validate-writes`.
    Ledger(Ledger),
    /// For a validity strategy.
    Expected(&'a Expected),
}

impl<'a> Checker<'a> {
    pub fn new(workload: &Workload, expected: Option<&'a Expected>, worker: usize) -> Self {
        if workload.validate_writes {
            return Self::Ledger(Ledger::new(workload.blocks_of(worker), fastrand::u32(..)));
        }
        expected.map_or(Self::None, Self::Expected)
    }

    /// The ledger, if there is one to steer the requests.
    #[inline]
    pub fn ledger(&mut self) -> Option<&mut Ledger> {
        if let Self::Ledger(ledger) = self { Some(ledger) } else { None }
    }

    /// Fills a write's buffer, and spoils that of a read which will be checked.
    #[inline]
    pub fn prepare(&self, access: Access, offset: u64, buffer: &mut [u8]) {
        match (self, access.direction) {
            (Self::None, _) => {}
            (Self::Expected(expected), Direction::Write) => expected.fill(buffer, offset),
            (Self::Expected(expected), Direction::Read) => expected.poison(buffer, offset),
            (Self::Ledger(ledger), direction) => match (ledger.generation(access.block), direction)
            {
                (None, _) => {}
                (Some(generation), Direction::Write) => stamp::apply(buffer, offset, generation),
                (Some(_), Direction::Read) => buffer.fill(stamp::POISON),
            },
        }
    }

    /// Takes a request that has succeeded. Returns whether its block was checked, or what is wrong.
    #[inline]
    pub fn finish(&mut self, access: Access, offset: u64, buffer: &[u8]) -> Result<bool, String> {
        match self {
            Self::None => Ok(false),
            Self::Expected(expected) => match expected.difference(buffer, offset) {
                None => Ok(true),
                Some(difference) => Err(format!("mismatch at offset {offset}: {difference}")),
            },
            Self::Ledger(ledger) => {
                ledger.finish(access);
                let (Direction::Read, Some(generation)) =
                    (access.direction, ledger.generation(access.block))
                else {
                    return Ok(false);
                };
                stamp::check(buffer, offset, generation).map(|()| true).map_err(|damage| {
                    format!(
                        "mismatch at offset {offset}, written as generation {generation}: the \
                         block is {damage}"
                    )
                })
            }
        }
    }
}
