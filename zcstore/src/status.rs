//! `zcstore status`: a tenant's volumes, and its rates on them.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use clap::Args;
use jiff::Timestamp;
use serde_json::{Value, json};
use zcstore_cli::{OutputFormat, units};
use zcstore_client::{ClaimStatus, Monitor, Pools, TargetStatus, VolumePath, VolumeStatus};
use zcstore_client_flags::blame_flags;
use zcstore_protocol::control::shown_name;

use crate::admin::CLAIM_TITLES;
use crate::connect::ConnectFlags;

/// Each column's title, its field in the JSON result, and what that is divided by.
const FIGURES: [(&str, &str, f64); 8] = [
    ("CONNECTIONS", "connections", 1.0),
    ("IN FLIGHT", "in_flight", 1.0),
    ("READS/s", "read_iops", 1.0),
    ("READ MiB/s", "read_bytes_per_second", 1_048_576.0),
    ("WRITES/s", "write_iops", 1.0),
    ("WRITE MiB/s", "write_bytes_per_second", 1_048_576.0),
    ("THROTTLED/s", "throttled_per_second", 1.0),
    ("ERRORS", "errors", 1.0),
];

const EXAMPLES: &str = "\
Examples:
  # Through a relay that uses the default channel
  zcstore status

  # With no relay, from a target that has this key
  zcstore status --target storage:7420 --psk-file zcstore.key

  # The volumes of the tenant oltp, with rates measured over five seconds
  zcstore status --command-channel-name oltp --interval 5s";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// How long to measure the I/O rates before printing them
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = units::positive_duration)]
    interval: Duration,

    /// How to print the result
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t = OutputFormat::Text)]
    output_format: OutputFormat,

    #[command(flatten)]
    connect: ConnectFlags,
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let options = flags.connect.start()?;
    let monitor = Monitor::open(&options).map_err(blame_flags)?;
    let (start, before) = (Instant::now(), monitor.volumes()?);
    std::thread::sleep(flags.interval);
    let (seconds, after) = (start.elapsed().as_secs_f64(), monitor.volumes()?);

    let chosen = after
        .iter()
        .filter(|it| options.volume.iter().all(|name| name.is_empty() || *name == it.name));
    let earlier = |now| before.iter().find(|it| it.is_same_as(now)).unwrap_or(now);
    let volumes: Vec<_> = chosen.map(|now| describe(earlier(now), now, seconds)).collect();
    // A tenant that has only pools may have no volume open.
    let tenant = match after.first() {
        Some(volume) => volume.tenant.clone(),
        None => Pools::open(&options)?.pools()?.0.pop().map(|pool| pool.tenant).unwrap_or_default(),
    };
    let (tenant, transport) = (shown_name(&tenant), monitor.transport());
    let text = match flags.output_format {
        OutputFormat::Text => {
            format!(
                "tenant {tenant}, transport {transport}{}\n{}{}{}{}",
                if let [only] = monitor.targets() { encryption(only) } else { "" },
                table(&volumes),
                claims(&volumes),
                paths(monitor.targets(), &after),
                transports(monitor.targets())
            )
        }
        OutputFormat::Json => {
            let result = json!({
                "version": zcstore_cli::VERSION,
                "tenant": tenant,
                "transport": transport,
                "seconds": seconds,
                "targets": Vec::from_iter(monitor.targets().iter().map(describe_target)),
                "volumes": volumes,
            });
            format!("{result:#}")
        }
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

fn describe_target(target: &TargetStatus) -> Value {
    let TargetStatus { address, is_up, transport, is_encrypted, problem, .. } = target;
    json!({
        "address": address,
        "up": is_up,
        "transport": transport,
        "encrypted": is_encrypted,
        "problem": problem,
    })
}

/// What follows the name of a target's transport. Nothing of `shm` leaves its machine.
fn encryption(target: &TargetStatus) -> &'static str {
    match target {
        TargetStatus { is_encrypted: true, .. } => ", encrypted",
        TargetStatus { transport: Some("shm"), .. } => "",
        _ => ", not encrypted",
    }
}

/// A last table, if there are several targets.
fn transports(targets: &[TargetStatus]) -> String {
    if targets.len() < 2 {
        return String::new();
    }
    let row = |target: &TargetStatus| {
        Some(vec![target.address.clone(), format!("{}{}", target.transport?, encryption(target))])
    };
    format!("\n\n{}", crate::table::format(["TARGET", "TRANSPORT"], targets.iter().filter_map(row)))
}

fn describe(before: &VolumeStatus, now: &VolumeStatus, seconds: f64) -> Value {
    let rate =
        |count: fn(&VolumeStatus) -> u64| count(now).saturating_sub(count(before)) as f64 / seconds;
    json!({
        "name": shown_name(&now.name),
        "capacity": now.geometry.capacity,
        "block_size": now.geometry.block_size,
        "durable": now.geometry.durable,
        "scratch": now.geometry.scratch,
        "read_only": now.geometry.read_only,
        "connections": now.connections,
        "in_flight": now.in_flight,
        "read_iops": rate(|it| it.reads),
        "read_bytes_per_second": rate(|it| it.read_bytes),
        "write_iops": rate(|it| it.writes),
        "write_bytes_per_second": rate(|it| it.written_bytes),
        "throttled_per_second": rate(|it| it.throttled),
        "reads": now.reads,
        "read_bytes": now.read_bytes,
        "writes": now.writes,
        "written_bytes": now.written_bytes,
        "errors": now.errors,
        "shared": now.is_shared,
        "claim": now.claim.as_ref().map(describe_claim),
        "paths": Vec::from_iter(now.paths.iter().map(|it| {
            json!({ "target": it.target, "state": state_of(it), "problem": it.problem })
        })),
    })
}

pub fn describe_claim(ClaimStatus { tenant, host, away_since, .. }: &ClaimStatus) -> Value {
    let date = |time| Timestamp::try_from(time).unwrap_or_default().to_string();
    json!({ "tenant": tenant, "host": Some(host).filter(|name| !name.is_empty()), "away_since": away_since.map(date) })
}

fn table(volumes: &[Value]) -> String {
    let row = |volume: &Value| {
        let words = [
            volume["name"].as_str().unwrap_or_default().into(),
            units::format_size(volume["capacity"].as_u64().unwrap_or_default()),
            if volume["shared"] == true {
                "rbd"
            } else if volume["durable"] == true {
                "file"
            } else if volume["scratch"] == true {
                "scratch"
            } else {
                "memory"
            }
            .into(),
            if volume["read_only"] == true { "read-only" } else { "read-write" }.into(),
        ];
        let figures = FIGURES.map(|(_, field, unit)| {
            format!("{:.0}", volume[field].as_f64().unwrap_or_default() / unit)
        });
        [&words[..], &figures].concat()
    };
    let titles = ["VOLUME", "SIZE", "KIND", "ACCESS"].into_iter().chain(FIGURES.map(|it| it.0));
    crate::table::format(titles, volumes.iter().map(row))
}

/// A further table, unless no volume is claimed.
fn claims(volumes: &[Value]) -> String {
    let row = |volume: &Value| {
        let claim = volume["claim"].as_object()?;
        let words = [&volume["name"], &claim["tenant"], &claim["host"], &claim["away_since"]];
        Some(words.map(|word| word.as_str().unwrap_or("-").into()).into())
    };
    let rows: Vec<_> = volumes.iter().filter_map(row).collect();
    if rows.is_empty() {
        return String::new();
    }
    format!("\n\n{}", crate::table::format(CLAIM_TITLES, rows.into_iter()))
}

fn state_of(path: &VolumePath) -> &'static str {
    match path {
        VolumePath { problem: Some(_), .. } => "unavailable",
        VolumePath { is_active: true, .. } => "active",
        _ => "standby",
    }
}

/// Another, unless there is one target and nothing to say of it.
fn paths(targets: &[TargetStatus], volumes: &[VolumeStatus]) -> String {
    let all = || volumes.iter().flat_map(|volume| volume.paths.iter().map(move |it| (volume, it)));
    if targets.len() < 2 && all().all(|(_, it)| it.problem.is_none()) {
        return String::new();
    }
    let up = all().map(|(volume, path)| {
        let why = path.problem.as_ref().map(|it| format!(": {it}")).unwrap_or_default();
        vec![
            shown_name(&volume.name).into(),
            path.target.clone(),
            format!("{}{why}", state_of(path)),
        ]
    });
    let down = targets.iter().filter_map(|target| {
        let state = match (target.is_up, &target.problem) {
            (true, None) => return None,
            (true, Some(problem)) => format!("unavailable: {problem}"),
            (false, Some(problem)) => format!("down: {problem}"),
            (false, None) => "down".into(),
        };
        Some(vec!["-".into(), target.address.clone(), state])
    });
    format!("\n\n{}", crate::table::format(["VOLUME", "TARGET", "PATH"], up.chain(down)))
}
