//! The benchmark's command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Parser, ValueEnum, value_parser};
use serde::Serialize;
use zcstore_cli::{CommonFlags, OutputFormat, units};
use zcstore_client::MAX_DEPTH;
use zcstore_client_flags::ClientFlags;

const EXAMPLES: &str = "\
Examples:
  # Random 4 KiB reads at queue depth 32, for ten seconds
  initiator_comch --pattern random --queue-depth 32 --duration 10s

  # Read with no relay, from a target that has this key
  initiator_comch --target storage:7420 --psk-file zcstore.key

  # Overwrite a volume in memory, and check every write
  initiator_comch --operation write --validate-writes

  # Plot latency against throughput at four queue depths
  initiator_comch --pattern random --sweep-depths 1,4,16,64 --plot sweep.svg

Sizes are written as 4096, 4k or 1.5G (powers of 1024), times as 500ms or 2s.";

/// zcstore's benchmark: runs a read or write load on a volume, and reports IOPS and latency
///
/// Start a target (`target_rdma`) first, and either start a relay (`comch_to_rdma`) or give
/// --target. With no flags, the benchmark reads sequentially for two seconds at a queue depth of 64.
/// The first I/O error or data mismatch ends the run, with exit status 1.
#[derive(Debug, Parser)]
#[command(name = "initiator_comch", version = zcstore_cli::VERSION_LINE, disable_version_flag = true)]
#[command(group = ArgGroup::new("sweep").multiple(true))]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// Whether to read, to write or to mix the two
    #[arg(long, value_enum, ignore_case = true, default_value_t = Mix::Read)]
    pub operation: Mix,

    /// Run one of the tests of NVIDIA's DOCA 3.3 benchmark, in place of --operation
    #[arg(long, value_enum, ignore_case = true, value_name = "STRATEGY")]
    #[arg(conflicts_with_all = ["operation", "read_percent", "validate_writes"])]
    pub execution_strategy: Option<Strategy>,

    /// A file as large as the volume, with the data that a validity test of --execution-strategy
    /// expects or writes
    #[arg(long, value_name = "FILE")]
    pub storage_plain_content: Option<PathBuf>,

    /// The percentage of requests that are reads, with --operation mixed (default: 70)
    #[arg(long, value_name = "PERCENT", value_parser = value_parser!(u8).range(0..=100))]
    pub read_percent: Option<u8>,

    /// Whether to access the blocks in order or at random
    #[arg(long, value_enum, ignore_case = true, default_value_t = Order::Sequential)]
    pub pattern: Order,

    /// The size of each request (default: the volume's block size)
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub buffer_size: Option<u64>,

    /// The size of each request in blocks, in place of --buffer-size
    #[arg(long, value_name = "N", conflicts_with = "buffer_size")]
    pub blocks_per_io: Option<u64>,

    /// The queue depth: how many requests each worker thread keeps in flight, up to 4096
    #[arg(long, visible_aliases = ["queue-depth", "transaction-count"], value_name = "N")]
    #[arg(default_value_t = 64)]
    pub per_cpu_buffer_count: u32,

    /// How much memory to register for I/O buffers; 0 means as much as the volume's capacity
    ///
    /// The buffers are used in turn, and too few of them lower the queue depth. Unless this flag
    /// has a value, there is one buffer for each request in flight.
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub local_io_region_size: Option<u64>,

    /// Submit requests as soon as this many are ready; 0 submits all ready requests together
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub batch_size: usize,

    /// The byte offset in the volume at which the tested range starts
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = units::size)]
    pub offset: u64,

    /// The length of the tested range (default: from --offset to the end of the volume)
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub size: Option<u64>,

    /// Stop after this many operations in total, or this many on each worker with
    /// --execution-strategy
    #[arg(long, value_name = "N", conflicts_with = "duration")]
    pub run_limit_operation_count: Option<u64>,

    /// Stop after this long (default: 2s; with --execution-strategy, after 1000000 operations on
    /// each worker)
    #[arg(long, value_name = "TIME", value_parser = units::positive_duration)]
    pub duration: Option<Duration>,

    /// Run the load for this long before starting to measure
    #[arg(long, value_name = "TIME", default_value = "0", value_parser = units::duration)]
    pub warmup: Duration,

    /// Issue this many requests per second in total, instead of as many as possible
    ///
    /// Latency then counts from the time at which each request was due, so it includes any time
    /// spent waiting to be submitted.
    #[arg(long, value_name = "IOPS", value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    pub rate: Option<u64>,

    /// Write a recognisable pattern, then read each write back and check it; the reads count as
    /// operations
    #[arg(long)]
    pub validate_writes: bool,

    /// Allow writes to a volume in a file, on a block device or on Ceph; this destroys the data in
    /// the tested range
    #[arg(long)]
    pub allow_overwrite: bool,

    /// Repeat the load at each of these queue depths, such as 1,4,16, and print a table
    #[arg(long, value_name = "N", value_delimiter = ',', group = "sweep")]
    #[arg(conflicts_with = "per_cpu_buffer_count")]
    #[arg(value_parser = value_parser!(u32).range(1..=MAX_DEPTH as i64))]
    pub sweep_depths: Vec<u32>,

    /// Repeat the load with each of these request sizes, such as 4k,128k, and print a table
    #[arg(long, value_name = "SIZE", value_delimiter = ',', group = "sweep")]
    #[arg(conflicts_with_all = ["buffer_size", "blocks_per_io"], value_parser = units::size)]
    pub sweep_sizes: Vec<u64>,

    /// Write an SVG plot of latency against throughput to this file; needs --sweep-depths or
    /// --sweep-sizes
    #[arg(long, value_name = "FILE", requires = "sweep")]
    pub plot: Option<PathBuf>,

    /// How to print the results
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t = OutputFormat::Text)]
    pub output_format: OutputFormat,

    #[command(flatten)]
    pub client: ClientFlags,

    #[command(flatten)]
    pub common: CommonFlags,
}

impl Flags {
    pub fn is_sweep(&self) -> bool {
        !self.sweep_depths.is_empty() || !self.sweep_sizes.is_empty()
    }

    /// Where to run the load, size by size. Without a sweep there is one point.
    pub fn points(&self) -> Vec<Point> {
        let mut sizes: Vec<_> = self.sweep_sizes.iter().copied().map(Some).collect();
        if sizes.is_empty() {
            sizes.push(self.buffer_size);
        }
        let depths = match &self.sweep_depths[..] {
            [] => &[self.per_cpu_buffer_count],
            depths => depths,
        };
        let line = |size| depths.iter().map(move |&depth| Point { size, depth });
        sizes.into_iter().flat_map(line).collect()
    }

    pub fn workers(&self) -> usize {
        self.common.cpus().len().max(1)
    }

    pub fn mix(&self) -> Mix {
        self.execution_strategy.map_or(self.operation, Strategy::mix)
    }

    pub fn read_percent(&self) -> u8 {
        match self.mix() {
            Mix::Read => 100,
            Mix::Write => 0,
            Mix::Mixed => self.read_percent.unwrap_or(70),
        }
    }
}

/// The settings that a sweep varies.
#[derive(Clone, Copy, Debug)]
pub struct Point {
    /// Bytes in each request, if a flag gives them.
    pub size: Option<u64>,
    pub depth: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
pub enum Strategy {
    /// Read only
    #[value(name = "read_throughput_test")]
    #[serde(rename = "read_throughput_test")]
    Read,
    /// Write only
    #[value(name = "write_throughput_test")]
    #[serde(rename = "write_throughput_test")]
    Write,
    /// Read, and compare the data with --storage-plain-content
    #[value(name = "read_only_data_validity_test")]
    #[serde(rename = "read_only_data_validity_test")]
    ReadAndCompare,
    /// Write, read back and compare
    #[value(name = "read_write_data_validity_test")]
    #[serde(rename = "read_write_data_validity_test")]
    WriteAndCompare,
}

impl Strategy {
    /// What each operation starts with.
    pub fn mix(self) -> Mix {
        match self {
            Self::Read | Self::ReadAndCompare => Mix::Read,
            Self::Write | Self::WriteAndCompare => Mix::Write,
        }
    }

    pub fn compares(self) -> bool {
        matches!(self, Self::ReadAndCompare | Self::WriteAndCompare)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mix {
    Read,
    Write,
    Mixed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    Sequential,
    Random,
}
