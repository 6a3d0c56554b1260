//! What a worker puts in its buffers, and whether what it reads back is right.

use crate::expected::Expected;
use crate::history::WriteHistory;
use crate::pattern::{Access, Direction};
use crate::stamp;
use crate::workload::Workload;

pub enum Checker<'a> {
    None,
    /// For `--validate-writes`.
    WriteHistory(WriteHistory),
    /// For a validity strategy.
    Expected(&'a Expected),
}

impl<'a> Checker<'a> {
    pub fn new(workload: &Workload, expected: Option<&'a Expected>, worker: usize) -> Self {
        if workload.validate_writes {
            return Self::WriteHistory(WriteHistory::new(
                workload.blocks_of(worker),
                fastrand::u32(..),
            ));
        }
        expected.map_or(Self::None, Self::Expected)
    }

    /// The history, if there is one to steer the requests.
    #[inline]
    pub fn history(&mut self) -> Option<&mut WriteHistory> {
        if let Self::WriteHistory(history) = self { Some(history) } else { None }
    }

    /// Fills a write's buffer, and spoils that of a read which will be checked.
    #[inline]
    pub fn prepare(&self, access: Access, offset: u64, buffer: &mut [u8]) {
        match (self, access.direction) {
            (Self::None, _) => {}
            (Self::Expected(expected), Direction::Write) => expected.fill(buffer, offset),
            (Self::Expected(expected), Direction::Read) => expected.poison(buffer, offset),
            (Self::WriteHistory(history), direction) => {
                match (history.generation(access.block), direction) {
                    (None, _) => {}
                    (Some(generation), Direction::Write) => {
                        stamp::apply(buffer, offset, generation)
                    }
                    (Some(_), Direction::Read) => buffer.fill(stamp::POISON),
                }
            }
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
            Self::WriteHistory(history) => {
                history.finish(access);
                let (Direction::Read, Some(generation)) =
                    (access.direction, history.generation(access.block))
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
