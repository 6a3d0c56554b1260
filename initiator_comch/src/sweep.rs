//! The results of one load at several depths and sizes: as JSON, as a table and as a plot.

use std::fmt;

use serde::Serialize;
use zcstore_cli::units::format_size;
use zcstore_plot::{Line, Lines, Point};

use crate::report::Report;

const MEBIBYTE: f64 = (1 << 20) as f64;

/// Its fields are the JSON result's, which scripts rely on.
#[derive(Serialize)]
pub struct Sweep<'a> {
    /// Each size's points are together.
    pub points: &'a [Report<'a>],
    pub interrupted: bool,
}

impl Sweep<'_> {
    /// Latency against throughput, with a line for each size.
    pub fn plot(&self) -> Lines {
        let point = |report: &Report| Point {
            x: report.total.bytes_per_second / MEBIBYTE,
            y: report.total.latency_ns.mean as f64 / 1e3,
            label: report.settings.queue_depth.to_string(),
        };
        let line = |reports: &[Report]| Line {
            name: format_size(reports[0].settings.buffer_size),
            points: reports.iter().map(point).collect(),
        };
        let sizes = self.points.chunk_by(|a, b| a.settings.buffer_size == b.settings.buffer_size);
        let title = |Report { transport, settings, .. }: &Report| {
            let (pattern, operation) = (settings.pattern, settings.operation);
            format!("{pattern:?} {operation:?} on {transport}, by queue depth").to_lowercase()
        };
        Lines {
            title: self.points.first().map(title).unwrap_or_default(),
            x_label: "throughput (MiB/s)".into(),
            y_label: "mean latency (us)".into(),
            lines: sizes.map(line).collect(),
        }
    }
}

impl fmt::Display for Sweep<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for heading in ["Size", "Depth", "IOPS", "MiB/s", "Mean us", "p50 us", "p99 us", "Errors"] {
            write!(f, " {heading:>10}")?;
        }
        for Report { settings, total, errors, .. } in self.points {
            write!(f, "\n {:>10} {:>10}", format_size(settings.buffer_size), settings.queue_depth)?;
            write!(f, " {:>10.0} {:>10.1}", total.iops, total.bytes_per_second / MEBIBYTE)?;
            for nanos in [total.latency_ns.mean, total.latency_ns.p50, total.latency_ns.p99] {
                write!(f, " {:>10.1}", nanos as f64 / 1e3)?;
            }
            write!(f, " {errors:>10}")?;
        }
        Ok(())
    }
}
