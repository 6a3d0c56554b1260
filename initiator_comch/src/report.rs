//! A run's results, as JSON and as text.

use std::fmt;

use serde::Serialize;
use zcstore_cli::{VERSION, stats};

use crate::tally::{Latencies, Summary, Tally};
use crate::workload::Workload;

/// Its fields are the JSON result's, which scripts rely on.
#[derive(Serialize)]
pub struct Report<'a> {
    version: &'static str,
    pub transport: &'a str,
    seconds: f64,
    #[serde(flatten)]
    pub total: Figures,
    pub errors: u64,
    read: Figures,
    write: Figures,
    blocks_checked: u64,
    interrupted: bool,
    cpu_seconds: f64,
    pub settings: &'a Workload,
    #[serde(skip)]
    polls: (u64, u64),
}

#[derive(Serialize)]
pub struct Figures {
    operations: u64,
    pub iops: f64,
    pub bytes_per_second: f64,
    pub latency_ns: Summary,
}

impl<'a> Report<'a> {
    pub fn new(
        settings: &'a Workload,
        tally: &Tally,
        transport: &'a str,
        interrupted: bool,
    ) -> Self {
        // The last request of an open load has its interval too, like all before it.
        let operations = (tally.reads.count() + tally.writes.count()) as f64;
        let scheduled = settings.rate.map_or(0.0, |rate| operations / rate as f64);
        let seconds = tally.elapsed.as_secs_f64().max(scheduled);
        let figures = |latencies: &Latencies| {
            let (requests, parts) = (latencies.count(), settings.requests_per_operation);
            let rate = if seconds > 0.0 { requests as f64 / seconds } else { 0.0 };
            let (operations, iops) = (requests / parts, rate / parts as f64);
            let bytes_per_second = rate * settings.buffer_size as f64;
            Figures { operations, iops, bytes_per_second, latency_ns: latencies.summary() }
        };
        let mut both = tally.reads.clone();
        both.add(&tally.writes);
        Self {
            version: VERSION,
            transport,
            seconds,
            total: figures(&both),
            errors: tally.errors,
            read: figures(&tally.reads),
            write: figures(&tally.writes),
            blocks_checked: tally.blocks_checked,
            interrupted,
            cpu_seconds: tally.cpu_time.as_secs_f64(),
            settings,
            polls: (tally.hits, tally.misses),
        }
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Figures { operations, iops, bytes_per_second, latency_ns: latency } = &self.total;
        stats::header(f)?;
        writeln!(f, "| Duration (seconds): {:.6}", self.seconds)?;
        writeln!(f, "| Operation count: {operations}")?;
        writeln!(f, "| Data rate: {:.3} GiB/s", bytes_per_second / f64::from(1 << 30))?;
        writeln!(f, "| IO rate: {:.3} MIOP/s", iops / 1e6)?;
        stats::hit_rate(f, self.polls.0, self.polls.1)?;
        writeln!(f, "| Latency:")?;
        for (label, nanos) in [("Min", latency.min), ("Max", latency.max), ("Mean", latency.mean)] {
            writeln!(f, "| \t{label}: {}us", nanos / 1000)?;
        }
        writeln!(f, "{}", stats::RULE)?;

        writeln!(f, "| Percentiles:")?;
        let Summary { p50, p95, p99, p999, .. } = *latency;
        for (label, nanos) in [("p50", p50), ("p95", p95), ("p99", p99), ("p99.9", p999)] {
            writeln!(f, "| \t{label}: {:.1}us", nanos as f64 / 1000.0)?;
        }
        writeln!(f, "| Transport: {}", self.transport)?;
        writeln!(f, "| Reads: {} ({:.0} IOPS)", self.read.operations, self.read.iops)?;
        writeln!(f, "| Writes: {} ({:.0} IOPS)", self.write.operations, self.write.iops)?;
        if self.settings.validate_writes || self.blocks_checked > 0 {
            writeln!(f, "| Blocks checked: {}", self.blocks_checked)?;
        }
        writeln!(f, "| Errors: {}", self.errors)?;
        f.write_str(stats::RULE)
    }
}
