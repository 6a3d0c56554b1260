//! `zcstore demo`: the whole system on this machine, on a port and a channel of its own.

mod ceph;
mod pool;

use std::io::{self, Write};

use anyhow::bail;
use clap::Args;
use zcstore_cli::{OutputFormat, TransportFlags, Usage, stop_on_signal};
use zcstore_os::host;

use crate::child::{Child, Role};

/// Each run's name in the JSON result, its title, and its flags.
const RUNS: [(&str, &str, &[&str]); 2] = [
    ("write", "Validated 4 KiB random writes", &["--operation=write", "--validate-writes"]),
    ("read", "4 KiB random reads", &["--operation=read"]),
];

const EXAMPLES: &str = "\
Examples:
  # Over shared memory
  zcstore demo

  # From an empty folder to a cloned disk
  zcstore demo --pool

  # Over RDMA, on the first active device
  zcstore demo --transport verbs";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    #[command(flatten)]
    fabric: TransportFlags,

    /// Show a failover instead: start a temporary Ceph cluster and two targets, then kill a target
    /// and an OSD under load; needs Ceph installed
    #[arg(long)]
    ceph: bool,

    /// Show volumes by command instead: import an image into an empty folder, make a snapshot, and clone it
    #[arg(long, conflicts_with_all = ["ceph", "output_format"])]
    pool: bool,

    /// How to print the results
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t = OutputFormat::Text)]
    output_format: OutputFormat,
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let interrupt = stop_on_signal()?;
    let channel = format!("demo-{:016x}", u64::from_le_bytes(host::random()?));
    let transport = flags.fabric.named().map_or("auto", |transport| transport.name());
    let everyone = ["--log-level=error", "--transport", transport];
    let device = flags.fabric.device.iter().flat_map(|device| ["--device", device]);
    let servers: Vec<_> = everyone.into_iter().chain(device).collect();

    let as_json = flags.output_format == OutputFormat::Json;
    let target_flags = [&servers[..], &["--listen-port=0", "--listen-address=127.0.0.1"]].concat();
    if flags.pool {
        return pool::run(&target_flags, &servers, &|| !interrupt.is_requested());
    }
    if flags.ceph {
        if transport == "shm" {
            bail!(Usage::new("--ceph cannot use --transport shm; give tcp, or leave it out"));
        }
        return ceph::run(&ceph::Demo {
            target_flags: &target_flags,
            relay_flags: &servers,
            channel: &channel,
            as_json,
            is_wanted: &|| !interrupt.is_requested(),
        });
    }
    let mut target = Child::start(Role::Target, &target_flags)?;
    let address = target.ready("listening on")?;
    let wiring = ["--storage-server", &address, "--command-channel-name", &channel];
    let mut relay = Child::start(Role::Relay, &[&servers[..], &wiring].concat())?;
    relay.ready("ready")?;

    let format = if as_json { "--output-format=json" } else { "--output-format=text" };
    let load = ["--command-channel-name", &channel, "--pattern=random", "--duration=1s", format];
    let mut results = serde_json::Map::new();
    let mut outcome = Ok(());
    for (name, title, operation) in RUNS {
        if outcome.is_err() || interrupt.is_requested() {
            break;
        }
        let initiator = Child::start(Role::Initiator, &[&everyone, &load[..], operation].concat())?;
        let printed;
        (printed, outcome) = initiator.finish()?;
        if !as_json {
            writeln!(io::stdout(), "{title}, 64 in flight:\n{printed}")?;
        } else if let Ok(result) = serde_json::from_str(&printed) {
            results.insert(name.into(), result);
        }
    }
    if as_json {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&results)?)?;
    }
    outcome
}
