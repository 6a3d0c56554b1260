//! What a vhost or ublk device has done since the export started.

use std::fmt::{self, Display, Formatter};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use zcstore_metrics::write_metric;

use super::health::HealthPage;

/// It prints as a page of Prometheus metrics.
#[derive(Default)]
pub struct Counters {
    pub requests: Counter,
    pub copied: Counter,
    pub failed: Counter,
    pub health: HealthPage,
}

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, count: u64) {
        if count > 0 {
            self.0.fetch_add(count, Relaxed);
        }
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// One worker's way to the counters.
pub struct Recorder {
    counters: Arc<Counters>,
    counted_copies: u64,
    /// Whether a failure has been logged as a warning. Any number can follow it.
    pub has_warned: bool,
}

impl Recorder {
    pub fn new(counters: Arc<Counters>) -> Self {
        Self { counters, counted_copies: 0, has_warned: false }
    }

    #[inline]
    pub fn note_answers(&self, count: u64) {
        self.counters.requests.add(count);
    }

    /// Takes the total of the worker's queue so far.
    #[inline]
    pub fn note_copies(&mut self, total: u64) {
        self.counters.copied.add(total - std::mem::replace(&mut self.counted_copies, total));
    }

    #[cold]
    pub fn note_failure(&mut self, why: impl Display) {
        let level = if std::mem::replace(&mut self.has_warned, true) {
            log::Level::Debug
        } else {
            log::Level::Warn
        };
        log::log!(level, "a request failed: {why}");
        self.counters.failed.add(1);
    }
}

impl Display for Counters {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (name, help, counter) in [
            ("requests", "Requests that have been answered.", &self.requests),
            (
                "copied_requests",
                "Requests that were copied, since they were not aligned.",
                &self.copied,
            ),
            ("errors", "Requests that failed.", &self.failed),
        ] {
            write_metric(
                f,
                &format!("zcstore_export_{name}_total"),
                "counter",
                help,
                counter.get() as f64,
            )?;
        }
        self.health.fmt(f)
    }
}
