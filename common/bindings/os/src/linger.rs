//! How long a queue is polled after its last work, before it sleeps.
//!
//! A sleep and its wake-up cost as much as a few hundred system calls, so a fast queue must not take
//! one between batches. A queue whose requests take far longer than that, as many at a disk do,
//! loses next to nothing by sleeping, and leaves the core to whoever does the work.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// Learns from one queue how long its requests take.
#[derive(Debug)]
pub struct Linger {
    usual: Duration,
    latency: Duration,
    /// The time from one completion to the next, while requests are in flight.
    interval: Duration,
    /// When the present measurement began, the requests in flight then, and those completed since.
    sample: Option<(Instant, usize)>,
    completed: usize,
}

impl Linger {
    /// The time of a thousand system calls, which is longer on a slow core or in an emulator.
    pub fn usual() -> Duration {
        static USUAL: LazyLock<Duration> = LazyLock::new(|| {
            let system_call = |_| {
                let start = Instant::now();
                let _ = rustix::process::getppid();
                start.elapsed()
            };
            let fastest = (0..32).map(system_call).min().unwrap_or_default();
            (fastest * 1000).clamp(Duration::from_micros(200), Duration::from_millis(5))
        });
        *USUAL
    }

    /// One that starts from `usual`.
    pub fn new(usual: Duration) -> Self {
        Self {
            usual,
            latency: Duration::ZERO,
            interval: Duration::ZERO,
            sample: None,
            completed: 0,
        }
    }

    /// Requests have completed.
    #[inline]
    pub fn note(&mut self, completed: usize) {
        self.completed += completed;
    }

    /// How long to linger, for a queue that has just found nothing to do.
    #[inline]
    pub fn time(&mut self, now: Instant, in_flight: usize) -> Duration {
        if let Some((start, depth)) = self.sample.take_if(|(_, depth)| self.completed >= *depth) {
            // Little's law. One stall does not count for much.
            let interval = (now - start).div_f64(self.completed as f64);
            let latency = interval.mul_f64(depth as f64);
            self.latency = (self.latency * 3 + latency.min(self.usual * 4)) / 4;
            self.interval = (self.interval * 3 + interval.min(self.usual / 3)) / 4;
        }
        if self.sample.is_none() && in_flight > 0 {
            (self.sample, self.completed) = (Some((now, in_flight)), 0);
        }
        match in_flight {
            // Beside this latency, a wake-up does not count. But a deep queue at a fast disk owes its
            // latency to its depth, and the disk would stand idle for each wake-up.
            _ if self.latency > self.usual * 3 / 2 && self.interval > self.usual / 8 => {
                self.usual / 16
            }
            0 => self.usual,
            // This sleep would certainly be cut short.
            _ => self.usual * 4,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes a number of turns at a latency, and then gives the time to linger, all in µs.
    fn queue(usual_us: u64) -> impl FnMut(u32, u64) -> u128 {
        let (mut linger, mut now) = (Linger::new(Duration::from_micros(usual_us)), Instant::now());
        move |turns, latency_us| {
            for _ in 0..turns {
                linger.time(now, 8);
                now += Duration::from_micros(latency_us);
                linger.note(8);
            }
            linger.time(now, 8).as_micros()
        }
    }

    #[test]
    fn what_is_slow_depends_on_the_core() {
        assert_eq!([200, 1000].map(|usual| queue(usual)(20, 1000)), [12, 4000]);
    }

    #[test]
    fn a_deep_queue_that_completes_many_requests_stays_awake() {
        let linger_us = |depth, latency_us| {
            let (mut linger, start) = (Linger::new(Duration::from_micros(200)), Instant::now());
            let turn = |turn: u64| {
                linger.note(depth);
                linger.time(start + Duration::from_micros(turn * latency_us), depth).as_micros()
            };
            (0..20).map(turn).fold(0, |_, last| last)
        };
        assert_eq!([linger_us(64, 600), linger_us(4, 600), linger_us(64, 6000)], [800, 12, 12]);
    }

    #[test]
    fn only_a_queue_that_keeps_being_slow_sleeps_early() {
        let mut after = queue(200);
        assert_eq!(
            [after(9, 50), after(1, 25_000), after(9, 700), after(9, 50)],
            [800, 800, 12, 800]
        );
    }
}
