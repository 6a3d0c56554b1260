//! A file volume over `shm`, against fio on the file itself.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use zcstore_harness::{Deployment, Wire};

use crate::load::{BLOCK_BYTES, Kind, Load};
use crate::peers::fio;
use crate::rig::{Rig, cpu_flag, figure, random_file};
use crate::servers::Servers;

pub const CAPACITY: usize = 1 << 30;
pub const DEPTH: usize = 64;
const PEER: &str = "fio with io_uring";

pub fn run(rig: &mut Rig, folder: &Path) -> Result<()> {
    let file = random_file(folder, CAPACITY)?;
    let path = plain(file.path())?;
    for kind in Kind::BOTH {
        rig.compare(
            &format!("file {}, depth {DEPTH}, pinned", kind.name()),
            "k IOPS",
            &mut |rig| Ok(iops(rig, path, kind)? / 1e3),
            (PEER, &mut |rig| Ok(local(rig, path, kind, DEPTH)?.iops()? / 1e3)),
        )?;
        rig.compare(
            &format!("file {}, depth {DEPTH}, no --cpu", kind.name()),
            "k IOPS",
            &mut |rig| Ok(figure(&remote(rig, path, kind, DEPTH, false)?, "/iops")? / 1e3),
            (PEER, &mut |rig| Ok(local(rig, path, kind, DEPTH)?.iops()? / 1e3)),
        )?;
        rig.compare(
            &format!("file {}, depth 1, mean latency", kind.name()),
            "us",
            &mut |rig| latency_us(rig, path, kind),
            (PEER, &mut |rig| local(rig, path, kind, 1)?.mean_latency_us()),
        )?;
    }
    Ok(())
}

/// Servers take flags without quoting, and to fio a colon separates files.
pub fn plain(path: &Path) -> Result<&str> {
    let path = path.to_str().filter(|it| !it.contains([' ', '\t', ':']));
    path.context("choose a --folder with no space or colon in its path")
}

pub fn iops(rig: &Rig, path: &str, kind: Kind) -> Result<f64> {
    figure(&remote(rig, path, kind, DEPTH, true)?, "/iops")
}

/// The mean at depth 1.
pub fn latency_us(rig: &Rig, path: &str, kind: Kind) -> Result<f64> {
    Ok(figure(&remote(rig, path, kind, 1, true)?, "/latency_ns/mean")? / 1e3)
}

fn remote(rig: &Rig, path: &str, kind: Kind, depth: usize, pinned: bool) -> Result<Value> {
    let load = Load { kind, depth, bytes: BLOCK_BYTES, capacity: CAPACITY };
    Ok(deploy(rig, path, pinned)?.benchmark(rig, load, ""))
}

/// Fresh servers for the file.
pub fn deploy(rig: &Rig, path: &str, pinned: bool) -> Result<Servers> {
    let target = format!("--backing-file {path} {}", cpu_flag(pinned, rig.target_cpu));
    let relay = cpu_flag(pinned, rig.host_cpu);
    let servers = Deployment::of(&rig.programs, Wire::Shm, &target, &relay);
    let volume = servers.target.logs("in blocks of");
    ensure!(
        volume.contains("io_uring and O_DIRECT"),
        "this suite needs io_uring, and a --folder with O_DIRECT:\n{}",
        servers.target.log()
    );
    Ok(Servers::relayed(servers, pinned))
}

/// On the target's core, and like the target with registered buffers and many requests a call.
fn local(rig: &Rig, path: &str, kind: Kind, depth: usize) -> Result<fio::Outcome> {
    let flags = format!(
        "--filename={path} --direct=1 --fixedbufs --registerfiles --cpus_allowed={} \
         --iodepth_batch_submit={depth} --iodepth_batch_complete_max={depth}",
        rig.target_cpu
    );
    let flags: Vec<_> = flags.split(' ').map(String::from).collect();
    fio::run(rig, "io_uring", &flags, kind, depth)
}
