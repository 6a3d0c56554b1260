//! What the device has done since the export started.

use std::fmt::{self, Display, Formatter};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// It prints as a page of Prometheus metrics.
#[derive(Default)]
pub struct Counters {
    pub requests: Counter,
    pub copied: Counter,
    pub failed: Counter,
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
            let name = format!("zcstore_export_{name}_total");
            writeln!(f, "# HELP {name} {help}\n# TYPE {name} counter\n{name} {}", counter.get())?;
        }
        Ok(())
    }
}
