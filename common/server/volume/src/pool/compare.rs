//! Whether two volumes of one size hold the same bytes.

use std::ops::Range;

use crate::custody::Problem;
use crate::progress::Progress;

const STEP: u64 = 1 << 20;

/// `data` covers wherever they may differ, and `read` gives a range of each.
pub fn are_same(
    mut data: Vec<Range<u64>>,
    progress: &Progress,
    read: impl Fn(u64, usize) -> Result<[Vec<u8>; 2], Problem>,
) -> Result<bool, Problem> {
    data.sort_by_key(|range| range.start);
    let (mut done, total) = (0, data.iter().map(|range| range.end).max().unwrap_or(0));
    for range in data {
        done = done.max(range.start);
        while done < range.end {
            progress.set(done, total)?;
            let bytes = STEP.min(range.end - done);
            let [one, other] = read(done, bytes as usize)?;
            if one != other {
                return Ok(false);
            }
            done += bytes;
        }
    }
    Ok(true)
}
