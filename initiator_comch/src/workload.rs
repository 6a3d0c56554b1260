//! The load that the flags ask for, fitted to the volume.

use std::ops::Range;
use std::time::Duration;

use serde::{Serialize, Serializer};
use zcstore_cli::Usage;
use zcstore_client::{Geometry, MAX_QUEUES};

use crate::flags::{Flags, Mix, Order};
use crate::ledger::Ledger;

/// The effective settings. Its fields are the `settings` of the JSON result.
#[derive(Debug, Serialize)]
pub struct Workload {
    pub operation: Mix,
    pub read_percent: u8,
    pub pattern: Order,
    pub buffer_size: u64,
    pub queue_depth: usize,
    pub batch_size: usize,
    pub workers: usize,
    pub cpus: Vec<usize>,
    pub offset: u64,
    /// A whole number of requests.
    pub size: u64,
    pub operation_count: Option<u64>,
    #[serde(rename = "duration_seconds", serialize_with = "optional_seconds")]
    pub duration: Option<Duration>,
    #[serde(rename = "warmup_seconds", serialize_with = "seconds")]
    pub warmup: Duration,
    pub rate: Option<u64>,
    pub validate_writes: bool,
}

/// Refuses flags that contradict each other, whatever the volume.
pub fn check(flags: &Flags) -> Result<(), Usage> {
    if flags.read_percent.is_some() && flags.operation != Mix::Mixed {
        return Err(Usage::new("--read-percent needs --operation mixed"));
    }
    let workers = flags.common.cpus.len();
    if workers > MAX_QUEUES {
        return Err(Usage::new(format!(
            "{workers} --cpu flags are more than the {MAX_QUEUES} allowed"
        )));
    }
    Ok(())
}

impl Workload {
    pub fn new(flags: &Flags, volume: Geometry) -> Result<Self, Usage> {
        let (capacity, alignment) = (volume.capacity, volume.io_alignment as u64);
        let buffer_size = flags.buffer_size.unwrap_or(volume.block_size as u64);
        let longest = capacity.min(volume.max_transfer as u64);
        require("--buffer-size", buffer_size, alignment, alignment, longest)?;
        require("--offset", flags.offset, alignment, 0, capacity - buffer_size)?;
        let size = flags.size.unwrap_or(capacity - flags.offset);
        require("--size", size, 1, buffer_size, capacity - flags.offset)?;

        let read_percent = match flags.operation {
            Mix::Read => 100,
            Mix::Write => 0,
            Mix::Mixed => flags.read_percent.unwrap_or(70),
        };
        if flags.validate_writes && read_percent == 100 {
            log::warn!("--validate-writes has nothing to check in a load that does not write");
        }
        let workload = Self {
            operation: flags.operation,
            read_percent,
            pattern: flags.pattern,
            buffer_size,
            queue_depth: flags.per_cpu_buffer_count,
            batch_size: Some(flags.batch_size.min(flags.per_cpu_buffer_count))
                .filter(|&size| size > 0)
                .unwrap_or(flags.per_cpu_buffer_count),
            workers: flags.common.cpus.len().max(1),
            cpus: flags.common.cpus.clone(),
            offset: flags.offset,
            size: size - size % buffer_size,
            operation_count: flags.run_limit_operation_count,
            duration: flags.run_limit_operation_count.is_none().then_some(flags.duration),
            warmup: flags.warmup,
            rate: flags.rate,
            validate_writes: flags.validate_writes && read_percent < 100,
        };
        if workload.validate_writes {
            // Each worker needs blocks of its own, and remembers each of them.
            let (least, most) =
                (workload.workers as u64 * buffer_size, Ledger::MAX_BLOCKS * buffer_size);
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
        Some(share.end - share.start)
    }

    pub fn offset_of(&self, block: u64) -> u64 {
        self.offset + block * self.buffer_size
    }

    fn share(&self, total: u64, worker: usize) -> Range<u64> {
        let edge = |worker| (u128::from(total) * worker as u128 / self.workers as u128) as u64;
        edge(worker)..edge(worker + 1)
    }
}

fn require(flag: &str, value: u64, step: u64, least: u64, most: u64) -> Result<(), Usage> {
    if (least..=most).contains(&value) && value.is_multiple_of(step) {
        return Ok(());
    }
    let step = if step > 1 { format!(", in multiples of {step}") } else { String::new() };
    Err(Usage::new(format!(
        "{flag} {value} does not fit this volume: allowed are {least} to {most}{step}"
    )))
}

fn seconds<S: Serializer>(duration: &Duration, out: S) -> Result<S::Ok, S::Error> {
    duration.as_secs_f64().serialize(out)
}

fn optional_seconds<S: Serializer>(duration: &Option<Duration>, out: S) -> Result<S::Ok, S::Error> {
    duration.map(|duration| duration.as_secs_f64()).serialize(out)
}
