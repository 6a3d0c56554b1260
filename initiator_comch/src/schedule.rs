//! When one worker issues its requests, which of them are measured, and when it stops.

use std::time::{Duration, Instant};

use crate::workload::Workload;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// A request may go, and its latency counts from `since`.
    Go {
        since: Instant,
        measured: bool,
    },
    NotBefore(Instant),
    Finished,
}

pub struct Schedule {
    start: Instant,
    measure_from: Instant,
    end: Option<Instant>,
    /// Measured requests still to issue.
    remaining: Option<u64>,
    rate: Option<u64>,
    /// The workers take the load's due times in turn.
    next_due: u64,
    workers: u64,
}

impl Schedule {
    pub fn new(workload: &Workload, worker: usize, start: Instant) -> Self {
        let measure_from = start + workload.warmup;
        Self {
            start,
            measure_from,
            end: workload.duration.map(|duration| measure_from + duration),
            remaining: workload.count_of(worker),
            rate: workload.rate,
            next_due: worker as u64,
            workers: workload.workers as u64,
        }
    }

    pub fn measure_from(&self) -> Instant {
        self.measure_from
    }

    #[inline]
    pub fn turn(&self, now: Instant) -> Turn {
        if self.remaining == Some(0) || self.end.is_some_and(|end| now >= end) {
            return Turn::Finished;
        }
        // An open load is timed from when each request was due: counting from when it could be
        // sent would hide exactly the delays that a backlog causes.
        let since = self.rate.map_or(now, |rate| {
            let nanos = u128::from(self.next_due) * 1_000_000_000 / u128::from(rate);
            self.start + Duration::from_nanos(nanos as u64)
        });
        if since > now {
            return Turn::NotBefore(self.end.map_or(since, |end| end.min(since)));
        }
        Turn::Go { since, measured: now >= self.measure_from }
    }

    /// The turn was used.
    #[inline]
    pub fn issued(&mut self, measured: bool) {
        self.next_due += self.workers;
        self.remaining = self.remaining.map(|remaining| remaining - u64::from(measured));
    }

    /// Drops what fell due in the warm-up and is still waiting, so that it is not measured.
    pub fn end_warm_up(&mut self) {
        let Some(rate) = self.rate else { return };
        let warm_up = (self.measure_from - self.start).as_nanos();
        let first = (warm_up * u128::from(rate)).div_ceil(1_000_000_000) as u64;
        self.next_due += first.saturating_sub(self.next_due).next_multiple_of(self.workers);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn schedule(start: Instant) -> Schedule {
        let (measure_from, rate) = (start + 2 * MS, Some(1000));
        Schedule {
            start,
            measure_from,
            end: None,
            remaining: Some(2),
            rate,
            next_due: 1,
            workers: 2,
        }
    }

    #[test]
    fn a_late_request_is_timed_from_when_it_was_due() {
        let start = Instant::now();
        let mut schedule = schedule(start);
        assert_eq!(schedule.turn(start), Turn::NotBefore(start + MS));
        schedule.end_warm_up();
        for due in [3 * MS, 5 * MS] {
            let turn = schedule.turn(start + 50 * MS);
            assert_eq!(turn, Turn::Go { since: start + due, measured: true });
            schedule.issued(true);
        }
        assert_eq!(schedule.turn(start + 50 * MS), Turn::Finished);
    }

    #[test]
    fn the_warm_up_is_neither_measured_nor_counted() {
        let start = Instant::now();
        let mut schedule = schedule(start);
        assert_eq!(schedule.turn(start + MS), Turn::Go { since: start + MS, measured: false });
        schedule.issued(false);
        assert_eq!(schedule.remaining, Some(2));
    }
}
