//! The progress bar, which shows only on a terminal.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::workload::Workload;

const REFRESH_INTERVAL: Duration = Duration::from_millis(200);

/// One worker's count of measured requests, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn set(&self, count: u64) {
        self.0.store(count, Ordering::Relaxed);
    }
}

/// Draws the bar until every sender of `running` has been dropped.
pub fn show(workload: &Workload, counters: &[Counter], running: &Receiver<()>) {
    let by_time = workload.duration.map(|duration| duration.as_millis() as u64);
    let bar = ProgressBar::new(workload.operation_count.or(by_time).unwrap_or_default());
    if bar.is_hidden() {
        return;
    }
    if let Ok(style) = ProgressStyle::with_template("{wide_bar} {percent:>3}%  {msg:32}") {
        bar.set_style(style);
    }
    let start = Instant::now();
    let mut last = (start, 0);
    while running.recv_timeout(REFRESH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        let now = Instant::now();
        let count: u64 = counters.iter().map(|counter| counter.0.load(Ordering::Relaxed)).sum();
        let iops = (count - last.1) as f64 / (now - last.0).as_secs_f64();
        last = (now, count);
        let Some(measured) = (now - start).checked_sub(workload.warmup) else {
            bar.set_message("warming up");
            continue;
        };
        let mebibytes = iops * workload.buffer_size as f64 / f64::from(1 << 20);
        bar.set_message(format!("{iops:.0} IOPS, {mebibytes:.1} MiB/s"));
        bar.set_position(if by_time.is_some() {
            measured.as_millis() as u64
        } else {
            count / workload.requests_per_operation
        });
    }
    bar.finish_and_clear();
}
