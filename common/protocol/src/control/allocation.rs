//! Which ranges of a volume hold data.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// As many runs as always fit into a control message.
const MAX_RUNS: usize = 256;

/// The start of a range of a volume, as runs that are each all data or all hole.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation(Vec<Run>);

/// Neighbouring bytes of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    /// How many.
    pub length: u64,
    /// Whether they are known to read as zeros. Data may be zeros too.
    pub is_hole: bool,
}

impl Allocation {
    /// What is always true of a range, and so the answer of whoever cannot tell.
    pub fn all_data(range: &Range<u64>) -> Self {
        Self(vec![Run { length: range.end - range.start, is_hole: false }])
    }

    /// That of as much of `range` as fits. `next_data` gives the next range that holds data, from an
    /// offset on; the part of it that lies before that offset is ignored.
    pub fn of_data<E>(
        range: Range<u64>,
        mut next_data: impl FnMut(u64) -> Result<Option<Range<u64>>, E>,
    ) -> Result<Self, E> {
        let (mut allocation, Range { mut start, end }) = (Self::default(), range);
        while start < end {
            let data = next_data(start)?.unwrap_or(end..end);
            let (first, last) = (data.start.clamp(start, end), data.end.clamp(start, end));
            if !(allocation.push(first - start, true) && allocation.push(last - first, false)) {
                break;
            }
            start = last;
        }
        Ok(allocation)
    }

    /// Appends bytes, and returns whether there was room. Append nothing after there was none.
    pub fn push(&mut self, length: u64, is_hole: bool) -> bool {
        let is_full = self.0.len() == MAX_RUNS;
        match self.0.last_mut() {
            _ if length == 0 => {}
            Some(last) if last.is_hole == is_hole => last.length += length,
            _ if is_full => return false,
            _ => self.0.push(Run { length, is_hole }),
        }
        true
    }

    /// Its runs, in order.
    pub fn runs(&self) -> &[Run] {
        &self.0
    }

    /// Whether it describes at least one byte, at most `length`, and has no empty run.
    pub fn is_sound(&self, length: u64) -> bool {
        let left = self
            .0
            .iter()
            .try_fold(length, |left, run| left.checked_sub(run.length).filter(|_| run.length > 0));
        left.is_some_and(|left| left < length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ConnectionId;
    use crate::control::{encode, link};

    #[test]
    fn the_longest_fits_into_a_message() {
        let mut allocation = Allocation::default();
        let count = (0..1000).take_while(|it| allocation.push(u64::MAX, it % 2 == 0)).count();
        assert_eq!(count, MAX_RUNS);
        encode(&link::ToRelay::Answer(
            ConnectionId(u64::MAX),
            link::Answer::Allocation(allocation),
        ))
        .unwrap();
    }

    #[test]
    fn only_a_start_of_the_range_is_sound() {
        let is_sound = |lengths: &[u64]| {
            Allocation(lengths.iter().map(|&length| Run { length, is_hole: true }).collect())
                .is_sound(8)
        };
        assert!(is_sound(&[8]) && is_sound(&[1, 2]));
        assert!(![&[][..], &[0, 1], &[4, 5], &[u64::MAX, 2]].into_iter().any(is_sound));
    }
}
