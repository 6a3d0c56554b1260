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
    latest: String,
}

impl Throttle {
    /// Logs `warning`, unless there have been too many, or it only repeats the latest.
    pub fn warn(&mut self, now: Instant, warning: impl Display) {
        if self.period_ends.is_none_or(|end| now >= end) {
            if let unlogged @ 1.. = self.lines.saturating_sub(LINES_PER_PERIOD) {
                log::warn!("{unlogged} more refusals were not logged");
            }
            *self = Self { period_ends: Some(now + PERIOD), ..Self::default() };
        }
        let warning = warning.to_string();
        if std::mem::replace(&mut self.latest, warning.clone()) == warning {
            return;
        }
        self.lines += 1;
        if self.lines <= LINES_PER_PERIOD {
            log::warn!("{warning}");
        }
    }
}
