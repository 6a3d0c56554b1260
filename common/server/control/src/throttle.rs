//! Keeps strangers from flooding the log.

use std::fmt::Display;
use std::time::{Duration, Instant};

const LINES_PER_PERIOD: u64 = 20;
const PERIOD: Duration = Duration::from_secs(10);

/// Passes on so many warnings in a period, and counts the rest.
#[derive(Debug, Default)]
pub struct Throttle {
    period_ends: Option<Instant>,
    lines: u64,
}

impl Throttle {
    /// Logs `warning`, unless there have been too many.
    pub fn warn(&mut self, now: Instant, warning: impl Display) {
        if self.period_ends.is_none_or(|end| now >= end) {
            if let unlogged @ 1.. = self.lines.saturating_sub(LINES_PER_PERIOD) {
                log::warn!("{unlogged} more refusals were not logged");
            }
            *self = Self { period_ends: Some(now + PERIOD), lines: 0 };
        }
        self.lines += 1;
        if self.lines <= LINES_PER_PERIOD {
            log::warn!("{warning}");
        }
    }
}
