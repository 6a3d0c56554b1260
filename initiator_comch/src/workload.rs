//! The load that the flags ask for, fitted to the volume.

use std::ops::Range;
use std::time::Duration;

use serde::{Serialize, Serializer};
use zcstore_cli::{Release, Usage};
use zcstore_client::{Geometry, MAX_DEPTH, MAX_QUEUES};

use crate::flags::{Flags, Mix, Order, Point, Strategy};
use crate::sizing::{Sizing, require};

/// The most blocks that a validated load may cover.
const MAX_VALIDATED_BLOCKS: u64 = 1 << 30;

const DEFAULT_DURATION: Duration = Duration::from_secs(2);

/// Each worker's operations under a strategy, unless a flag limits the run.
const DEFAULT_STRATEGY_COUNT: u64 = 1_000_000;

/// The effective settings. Its fields are the `settings` of the JSON result.
#[derive(Debug, Serialize)]
pub struct Workload {
    pub operation: Mix,
    pub execution_strategy: Option<Strategy>,
    pub read_percent: u8,
    pub pattern: Order,
    pub buffer_size: u64,
    pub requests_per_operation: u64,
    pub queue_depth: usize,
    pub buffers_per_worker: usize,
    pub batch_size: usize,
    pub workers: usize,
    pub cpus: Vec<usize>,
    pub offset: u64,
    /// A whole number of requests.
    pub size: u64,
    /// Over all workers.
    pub operation_count: Option<u64>,
    #[serde(rename = "duration_seconds", serialize_with = "optional_seconds")]
    pub duration: Option<Duration>,
    #[serde(rename = "warmup_seconds", serialize_with = "seconds")]
    pub warmup: Duration,
    pub rate: Option<u64>,
    pub validate_writes: bool,
}

/// Refuses flags that contradict each other, whatever the volume.
pub fn check(flags: &Flags, release: Release) -> Result<(), Usage> {
    if flags.blocks_per_io == Some(0) {
        return Err(Usage::new("--blocks-per-io must be at least 1"));
    }
    let strategy = flags.execution_strategy;
    let compares = strategy.is_some_and(Strategy::compares);
    if flags.run_limit_operation_count == Some(0) {
        return Err(Usage::new("--run-limit-operation-count must be at least 1"));
    }
    if strategy == Some(Strategy::ReadAndCompare) && flags.storage_plain_content.is_none() {
        return Err(Usage::new(
            "read_only_data_validity_test needs --storage-plain-content, the bytes to compare with",
        ));
    }
    let idle_check = if flags.storage_plain_content.is_some() && !compares {
        Some("--storage-plain-content is used only by the validity strategies")
    } else if flags.validate_writes && flags.read_percent() == 100 {
        Some("--validate-writes has nothing to check in a load that does not write")
    } else {
        None
    };
    if let Some(why) = idle_check {
        return Err(Usage::new(format!("{why}; leave it out, or choose another load")));
    }
    // NVIDIA's programs have no such limit, so under their names the depth is capped instead.
    let most = if release.is_nvidia() { i32::MAX as u32 } else { MAX_DEPTH as u32 };
    let depth = flags.per_cpu_buffer_count;
    if !(1..=most).contains(&depth) {
        return Err(Usage::new(format!(
            "--per-cpu-buffer-count (--queue-depth, --transaction-count): {depth} is not in 1..={most}"
        )));
    }
    if flags.read_percent.is_some() && flags.operation != Mix::Mixed {
        return Err(Usage::new("--read-percent needs --operation mixed"));
    }
    let workers = flags.common.cpus().len();
    if workers > MAX_QUEUES {
        return Err(Usage::new(format!(
            "{workers} --cpu flags are more than the {MAX_QUEUES} allowed"
        )));
    }
    Ok(())
}

impl Workload {
    pub fn new(
        flags: &Flags,
        point: Point,
        volume: Geometry,
        release: Release,
    ) -> Result<Self, Usage> {
        let Sizing { buffer_size, requests_per_operation, size, queue_depth, buffers_per_worker } =
            Sizing::new(flags, point, volume, release)?;
        let workers = flags.workers();
        let batch_size = match (flags.batch_size, release) {
            (0, Release::Doca2) => (queue_depth / (2 * workers)).max(1),
            (0, _) => queue_depth,
            (size, _) => size.min(queue_depth),
        };
        let operation_count = match (flags.execution_strategy, flags.duration) {
            (Some(_), None) => {
                let each = flags.run_limit_operation_count.unwrap_or(DEFAULT_STRATEGY_COUNT);
                Some(each.saturating_mul(workers as u64))
            }
            _ => flags.run_limit_operation_count,
        };

        let (operation, read_percent) = (flags.mix(), flags.read_percent());
        if read_percent < 100 && volume.read_only {
            return Err(Usage::new("the volume is read-only; use --operation read"));
        }
        if read_percent < 100 && !volume.scratch && !flags.allow_overwrite {
            return Err(Usage::new(
                "this load writes, and would destroy the data that the volume stores; give \
                 --allow-overwrite if you mean that",
            ));
        }
        let workload = Self {
            operation,
            execution_strategy: flags.execution_strategy,
            read_percent,
            pattern: flags.pattern,
            buffer_size,
            requests_per_operation,
            queue_depth,
            buffers_per_worker,
            batch_size,
            workers,
            cpus: flags.common.cpus(),
            offset: flags.offset,
            size,
            operation_count,
            duration: operation_count.is_none().then(|| flags.duration.unwrap_or(DEFAULT_DURATION)),
            warmup: flags.warmup,
            rate: flags.rate,
            validate_writes: flags.validate_writes && read_percent < 100,
        };
        if workload.validate_writes {
            // Each worker needs blocks of its own, and remembers each of them.
            let (least, most) =
                (workload.workers as u64 * buffer_size, MAX_VALIDATED_BLOCKS * buffer_size);
            require("with --validate-writes, --size", workload.size, 1, least, most)?;
        }
        Ok(workload)
    }

    /// The blocks that a worker visits, numbered from `offset` in steps of `buffer_size`.
    pub fn blocks_of(&self, worker: usize) -> Range<u64> {
        let blocks = self.size / self.buffer_size;
        let apart = self.validate_writes || self.pattern == Order::Sequential;
        if apart && blocks >= self.workers as u64 { self.share(blocks, worker) } else { 0..blocks }
    }

    /// How many requests a worker measures, if the run is by count.
    pub fn count_of(&self, worker: usize) -> Option<u64> {
        let share = self.share(self.operation_count?, worker);
        Some((share.end - share.start).saturating_mul(self.requests_per_operation))
    }

    pub fn offset_of(&self, block: u64) -> u64 {
        self.offset + block * self.buffer_size
    }

    fn share(&self, total: u64, worker: usize) -> Range<u64> {
        let edge = |worker| (u128::from(total) * worker as u128 / self.workers as u128) as u64;
        edge(worker)..edge(worker + 1)
    }
}

fn seconds<S: Serializer>(duration: &Duration, out: S) -> Result<S::Ok, S::Error> {
    duration.as_secs_f64().serialize(out)
}

fn optional_seconds<S: Serializer>(duration: &Option<Duration>, out: S) -> Result<S::Ok, S::Error> {
    duration.map(|duration| duration.as_secs_f64()).serialize(out)
}
