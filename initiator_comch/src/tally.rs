//! What a worker counts.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

/// Latencies above this, an hour, share the histogram's last bucket.
const LONGEST_NS: u64 = 3_600_000_000_000;

/// The latencies of one kind of request. Percentiles are good to three digits; the rest is exact.
#[derive(Clone)]
pub struct Latencies {
    histogram: Histogram<u64>,
    min_ns: u64,
    max_ns: u64,
    total_ns: u128,
}

/// The `latency_ns` of the JSON result. All zeros if nothing completed.
#[derive(Debug, Default, Serialize)]
pub struct Summary {
    pub min: u64,
    pub mean: u64,
    pub p50: u64,
    pub p95: u64,
    pub p99: u64,
    pub p999: u64,
    pub max: u64,
}

impl Default for Latencies {
    fn default() -> Self {
        let histogram = Histogram::new_with_max(LONGEST_NS, 3).expect("the bounds are valid");
        Self { histogram, min_ns: u64::MAX, max_ns: 0, total_ns: 0 }
    }
}

impl Latencies {
    #[inline]
    pub fn record(&mut self, latency: Duration) {
        let nanos = latency.as_nanos() as u64;
        self.histogram.saturating_record(nanos);
        self.min_ns = self.min_ns.min(nanos);
        self.max_ns = self.max_ns.max(nanos);
        self.total_ns += u128::from(nanos);
    }

    pub fn count(&self) -> u64 {
        self.histogram.len()
    }

    pub fn add(&mut self, other: &Self) {
        self.histogram.add(&other.histogram).expect("the bounds are the same");
        self.min_ns = self.min_ns.min(other.min_ns);
        self.max_ns = self.max_ns.max(other.max_ns);
        self.total_ns += other.total_ns;
    }

    pub fn summary(&self) -> Summary {
        let Some(mean) = self.total_ns.checked_div(self.count().into()) else {
            return Summary::default();
        };
        let (min, max) = (self.min_ns, self.max_ns);
        let at = |quantile| self.histogram.value_at_quantile(quantile).clamp(min, max);
        let [p50, p95, p99, p999] = [0.5, 0.95, 0.99, 0.999].map(at);
        Summary { min, mean: mean as u64, p50, p95, p99, p999, max }
    }
}

/// One worker's results, or all of them added up.
#[derive(Default)]
pub struct Tally {
    pub reads: Latencies,
    pub writes: Latencies,
    /// Requests that failed or read back wrong, measured or not.
    pub errors: u64,
    pub first_error: Option<String>,
    pub blocks_checked: u64,
    pub hits: u64,
    pub misses: u64,
    pub elapsed: Duration,
    pub cpu_time: Duration,
}

impl Tally {
    pub fn fail(&mut self, count: u64, what: impl FnOnce() -> String) {
        self.errors += count;
        self.first_error.get_or_insert_with(what);
    }

    pub fn add(&mut self, other: Self) {
        self.reads.add(&other.reads);
        self.writes.add(&other.writes);
        self.errors += other.errors;
        self.first_error = self.first_error.take().or(other.first_error);
        self.blocks_checked += other.blocks_checked;
        self.hits += other.hits;
        self.misses += other.misses;
        self.elapsed = self.elapsed.max(other.elapsed);
        self.cpu_time += other.cpu_time;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_workers_add_up_to_the_right_percentiles() {
        let (mut odd, mut even) = (Latencies::default(), Latencies::default());
        for nanos in 1..=1000 {
            let half = if nanos % 2 == 1 { &mut odd } else { &mut even };
            half.record(Duration::from_nanos(nanos));
        }
        odd.add(&even);
        let Summary { min, mean, p50, p95, p99, p999, max } = odd.summary();
        assert_eq!([min, mean, p50, p95, p99, p999, max], [1, 500, 500, 950, 990, 999, 1000]);
    }
}
