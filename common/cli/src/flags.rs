//! Flags that mean the same on every program.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgAction, Args, ValueEnum};
use log::LevelFilter;
use zcstore_os::host;
use zcstore_protocol::control::Transport;
use zcstore_transport::shm::ChannelName;

use crate::{Usage, units};

/// The flags of target, relay and initiator alike.
#[derive(Args, Debug)]
#[command(next_help_heading = "Common options")]
pub struct CommonFlags {
    /// The fabric and its device.
    #[command(flatten)]
    pub fabric: TransportFlags,

    /// Run a worker thread pinned to each of these CPUs, as in 0,2-3; may be repeated (default: one
    /// unpinned worker)
    #[arg(long = "cpu", value_name = "N")]
    cpus: Vec<CpuList>,

    /// How long to wait for another zcstore program to answer during connection set-up and teardown
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::positive_duration)]
    pub control_timeout: Duration,

    #[command(flatten)]
    log: LogFlag,

    /// How much NVIDIA's DOCA libraries log; takes the same values as --log-level
    #[arg(long, value_name = "LEVEL", default_value = "warn", value_parser = log_level)]
    pub sdk_log_level: LevelFilter,

    /// Read more flags from a JSON file; flags on the command line override the file
    ///
    /// The file has the layout that NVIDIA's DOCA applications use. Each key is a long flag without
    /// its dashes, as in `{"doca_program_flags": {"cpu": [0, 1]}}`.
    #[arg(short, long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Print the version
    #[arg(short, long, action = ArgAction::Version)]
    version: Option<bool>,
}

impl CommonFlags {
    /// The CPU of each worker.
    pub fn cpus(&self) -> Vec<usize> {
        CpuList::concat(&self.cpus)
    }

    /// Sends the log to standard error.
    pub fn start_logging(&self) {
        self.log.start();
        #[cfg(feature = "doca")]
        if let Err(error) = crate::doca::sdk::log_to_stderr(self.sdk_log_level) {
            log::warn!("the DOCA SDK has no log: {error}");
        }
    }
}

/// How much to log.
#[derive(Args, Debug)]
pub struct LogFlag {
    /// How much to log to standard error: off, error, warn, info, debug or trace, or DOCA's numbers
    /// from 10 (off) to 70 (trace)
    #[arg(short, long, value_name = "LEVEL", default_value = "info", value_parser = log_level)]
    log_level: LevelFilter,
}

impl LogFlag {
    /// Sends the log to standard error.
    pub fn start(&self) {
        self.logger().init();
    }

    /// The same for a command that soon ends. How it connects is a detail for `debug`.
    pub fn start_quietly(&self) {
        let mut logger = self.logger();
        if self.log_level == LevelFilter::Info {
            logger.filter_module("zcstore_relay", LevelFilter::Warn);
            logger.filter_module("zcstore_transport", LevelFilter::Warn);
        }
        logger.init();
    }

    fn logger(&self) -> env_logger::Builder {
        let mut logger = env_logger::Builder::new();
        logger.filter_level(self.log_level).format_target(false).format_timestamp_millis();
        logger
    }
}

/// Which fabric, on which device.
#[derive(Args, Debug)]
pub struct TransportFlags {
    /// How data travels to and from the target
    ///
    /// shm is shared memory on one machine, tcp works on any network, verbs is RDMA, and doca is
    /// RDMA through a BlueField DPU. With auto, the two ends use RDMA if they are given a --device.
    /// Otherwise they use shm if they run as the same user on one machine, and tcp if not.
    #[arg(long, default_value = "auto", value_parser = transport())]
    transport: Choice,

    /// The RDMA or DOCA device to use, by name, network interface or PCI address; `zcstore doctor`
    /// lists the devices
    #[arg(short, long)]
    pub device: Option<String>,
}

#[derive(Clone, Copy, Debug)]
struct Choice(Option<Transport>);

impl TransportFlags {
    /// The transport that was named; `None` for `auto`.
    pub fn named(&self) -> Option<Transport> {
        self.transport.0
    }

    /// Names `transport` on behalf of `flag`, which makes sense with no other.
    pub fn imply(&mut self, transport: Transport, flag: &str) -> Result<(), Usage> {
        match self.transport.0.replace(transport) {
            Some(named) if named != transport => Err(Usage::new(format!(
                "{flag} means --transport {transport}, not {named}; leave one of them out"
            ))),
            _ => Ok(()),
        }
    }
}

/// Names the channel between initiator and relay.
#[derive(Args, Debug)]
pub struct ChannelFlag {
    /// The name of the channel, the local socket through which clients reach the relay
    ///
    /// A relay and its clients must use the same name. A name that contains a '/' is the path of a
    /// Unix socket, which containers can share. A tenant's channel is normally named after the
    /// tenant.
    #[arg(id = "channel", long = "command-channel-name")]
    #[arg(value_name = "NAME", default_value = ChannelName::DEFAULT)]
    pub name: ChannelName,
}

/// How results are printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum OutputFormat {
    /// Text for people to read
    Text,
    /// One JSON object, for scripts
    Json,
}

/// Parses a transport's name.
pub fn transport_name() -> impl TypedValueParser<Value = Transport> {
    PossibleValuesParser::new(Transport::ALL.map(Transport::name))
        .try_map(|name| by_name(&name).ok_or("no such transport"))
}

fn transport() -> impl TypedValueParser<Value = Choice> {
    let names = ["auto"].into_iter().chain(Transport::ALL.map(Transport::name));
    PossibleValuesParser::new(names).map(|name| Choice(by_name(&name)))
}

fn by_name(name: &str) -> Option<Transport> {
    Transport::ALL.into_iter().find(|transport| transport.name() == name)
}

/// CPUs that this process may use, written as `taskset --cpu-list` takes them.
#[derive(Clone, Debug)]
pub struct CpuList(Vec<usize>);

impl CpuList {
    /// The CPUs of a flag that may be repeated.
    pub fn concat(lists: &[Self]) -> Vec<usize> {
        lists.iter().flat_map(|it| it.0.clone()).collect()
    }
}

impl FromStr for CpuList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let allowed = host::allowed_cpus().map_err(|error| error.to_string())?;
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let mut range = first.trim().parse::<usize>().ok()?..=last.trim().parse().ok()?;
            let whole = range.clone();
            (!range.is_empty() && range.all(|cpu| allowed.contains(&cpu))).then_some(whole)
        };
        // SPDK's lists are in brackets.
        let ranges: Option<Vec<_>> = text.trim_matches(['[', ']']).split(',').map(range).collect();
        let ranges = ranges.ok_or_else(|| {
            format!(
                "expected a number or a list such as 0,2-3, and no mask; this process may run on \
                 CPUs {}",
                in_words(&allowed)
            )
        })?;
        Ok(Self(ranges.into_iter().flatten().collect()))
    }
}

fn in_words(cpus: &[usize]) -> String {
    let runs = cpus.chunk_by(|cpu, next| cpu + 1 == *next).map(|run| match run {
        [first, .., last] => format!("{first} to {last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(", ")
}

fn log_level(text: &str) -> Result<LevelFilter, String> {
    Ok(match text.to_lowercase().as_str() {
        "10" | "off" | "disable" => LevelFilter::Off,
        "20" | "critical" | "30" | "error" => LevelFilter::Error,
        "40" | "warn" | "warning" => LevelFilter::Warn,
        "50" | "info" => LevelFilter::Info,
        "60" | "debug" => LevelFilter::Debug,
        "70" | "trace" => LevelFilter::Trace,
        _ => return Err("expected off, error, warn, info, debug, trace, or 10, 20 ... 70".into()),
    })
}
