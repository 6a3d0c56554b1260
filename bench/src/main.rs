//! zcstore beside its peers and the bare limits. A figure counts only as a ratio to a peer that ran
//! on the same cores in the same minute, so each comparison alternates between the two.

#![forbid(unsafe_code)]

mod load;
mod peers;
mod plots;
mod release;
mod report;
mod rig;
mod servers;
mod suites;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{Parser, Subcommand, ValueEnum};
use rustix::process::{Pid, Signal, kill_process};
use zcstore_cli::{exit_status, units};

use crate::rig::Rig;

/// Measures zcstore beside its peers. Run it on a machine that is doing nothing else.
#[derive(Debug, Parser)]
#[command(
    name = "zcstore-bench",
    args_override_self = true,
    args_conflicts_with_subcommands = true
)]
struct Flags {
    #[command(subcommand)]
    command: Option<Command>,

    /// What to measure [default: everything]
    #[arg(value_enum)]
    suites: Vec<Suite>,

    /// How often each side of a comparison runs [default: 7, or 9 for release]
    #[arg(long, global = true, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,

    /// How long each run measures
    #[arg(long, global = true, default_value = "1s", value_parser = units::positive_duration)]
    duration: Duration,

    /// Only the rows whose "MEASURE, against PEER" contains this, where * is any text; repeatable
    #[arg(long, global = true)]
    only: Vec<String>,

    /// Where the suites keep their files: a folder on the disk to measure
    #[arg(long, global = true, default_value = "/var/tmp")]
    folder: PathBuf,

    /// A built SPDK 26.05 source tree, to measure as a peer [default: $ZCSTORE_SPDK]
    #[arg(long, value_name = "FOLDER")]
    spdk: Option<PathBuf>,

    /// For the push suite: a running verbs target, with --no-auth and a memory volume to overwrite
    #[arg(long, value_name = "HOST:PORT")]
    remote_target: Option<String>,

    /// Write an SVG plot of each comparison there
    #[arg(long, value_name = "FOLDER")]
    plots: Option<PathBuf>,

    /// Print JSON, with every sample, in place of the table
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Measures the headline figures against an earlier release, and fails if one has fallen
    Release {
        /// The folder of that release's programs, as `tests/scripts/releases --build` prints it
        #[arg(long, value_name = "FOLDER")]
        against: PathBuf,
    },
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Suite {
    Vm,
    Shm,
    Tcp,
    /// NVMe/TCP, or in a guest NVMe/RDMA
    Nvme,
    Sweep,
    /// Every way to a volume, on memory, a file and Ceph
    Ways,
    Verbs,
    Push,
    File,
    Nbd,
    Sparse,
    Ublk,
    Vhost,
    Pgbench,
    Tenants,
    Admin,
    Pools,
    /// A VM's disk that migrates: its pause, and the cost of logging
    Migration,
    Ceph,
}

fn main() -> ExitCode {
    exit_status(peers::parts::run_if_child().unwrap_or_else(|| run(Flags::parse())))
}

/// An optimised build aborts at a panic, and drops nothing. A server of SPDK's that outlived it would
/// go on spinning, and spoil every later measurement.
fn end_children_at_a_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        for thread in std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
            let children = std::fs::read_to_string(thread.path().join("children"));
            for id in children.unwrap_or_default().split_whitespace() {
                if let Some(child) = id.parse().ok().and_then(Pid::from_raw) {
                    let _ = kill_process(child, Signal::KILL);
                }
            }
        }
    }));
}

fn run(flags: Flags) -> anyhow::Result<()> {
    end_children_at_a_panic();
    ensure!(!cfg!(debug_assertions), "measure an optimised build: add --release");
    let rounds = flags.rounds.unwrap_or(if flags.command.is_some() { 9 } else { 7 });
    let mut rig = Rig::new(rounds, flags.duration, flags.only)?;
    if let Some(Command::Release { against }) = &flags.command {
        return release::run(&mut rig, against, &flags.folder, flags.json);
    }
    rig.spdk = flags.spdk.or_else(|| std::env::var_os("ZCSTORE_SPDK").map(PathBuf::from));
    if let Some(folder) = &flags.plots {
        std::fs::create_dir_all(folder)
            .with_context(|| format!("cannot create --plots {}", folder.display()))?;
    }
    let suites = if flags.suites.is_empty() { Suite::value_variants() } else { &flags.suites };
    for suite in suites {
        match suite {
            Suite::Vm => suites::vm::run(&mut rig)?,
            Suite::Sweep => suites::sweep::run(&mut rig)?,
            Suite::Ways => suites::ways::run(&mut rig, &flags.folder)?,
            Suite::Shm => suites::shm::run(&mut rig)?,
            Suite::Tcp => suites::tcp::run(&mut rig)?,
            Suite::Nvme => suites::nvme::run(&mut rig)?,
            Suite::Verbs => suites::verbs::run(&mut rig)?,
            Suite::Push => suites::push::run(&mut rig, flags.remote_target.as_deref())?,
            Suite::File => suites::file::run(&mut rig, &flags.folder)?,
            Suite::Tenants => suites::tenants::run(&mut rig, &flags.folder)?,
            Suite::Admin => suites::admin::run(&mut rig, &flags.folder)?,
            Suite::Migration => suites::migration::run(&mut rig, &flags.folder)?,
            Suite::Pools => suites::pools::run(&mut rig, &flags.folder)?,
            Suite::Ceph => suites::ceph::run(&mut rig, &flags.folder)?,
            Suite::Vhost => suites::vhost::run(&mut rig, &flags.folder)?,
            Suite::Pgbench => suites::pgbench::run(&mut rig, &flags.folder)?,
            Suite::Sparse => suites::sparse::run(&mut rig, &flags.folder)?,
            Suite::Ublk => suites::ublk::run(&mut rig)?,
            Suite::Nbd => suites::nbd::run(&mut rig, &flags.folder)?,
        }
    }
    match flags.json {
        true => println!("{}", serde_json::to_string_pretty(&rig.rows)?),
        false => print!("{}", report::Table(&rig.rows)),
    }
    flags.plots.map_or(Ok(()), |folder| plots::write(&rig.rows, &folder))
}
