//! A file volume over `shm`, against fio on the file itself.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use zcstore_harness::{Deployment, Wire};

use crate::peers::fio;
use crate::rig::{Kind, Rig, figure, random_file};

const CAPACITY: usize = 1 << 30;
const DEPTH: usize = 64;
const PEER: &str = "fio with io_uring";

pub fn run(rig: &mut Rig, folder: &Path) -> Result<()> {
    let file = random_file(folder, CAPACITY)?;
    // Servers take flags without quoting, and to fio a colon separates files.
    let path = file.path().to_str().filter(|it| !it.contains([' ', '\t', ':']));
    let path = path.context("choose a --folder with no space or colon in its path")?;
    for kind in Kind::BOTH {
        rig.compare(
            &format!("file {}, depth {DEPTH}", kind.name()),
            "k IOPS",
            &mut |rig| Ok(figure(&remote(rig, path, kind, DEPTH)?, "/iops")? / 1e3),
            (PEER, &mut |rig| Ok(local(rig, path, kind, DEPTH)?.iops()? / 1e3)),
        )?;
        rig.compare(
            &format!("file {}, depth 1, mean latency", kind.name()),
            "us",
            &mut |rig| Ok(figure(&remote(rig, path, kind, 1)?, "/latency_ns/mean")? / 1e3),
            (PEER, &mut |rig| local(rig, path, kind, 1)?.mean_latency_us()),
        )?;
    }
    Ok(())
}

fn remote(rig: &Rig, path: &str, kind: Kind, depth: usize) -> Result<Value> {
    let target = format!("--backing-file {path} --cpu {}", rig.target_cpu);
    let servers = Deployment::with_flags(Wire::Shm, &target, &format!("--cpu {}", rig.host_cpu));
    let volume = servers.target.logs("in blocks of");
    ensure!(
        volume.contains("io_uring and O_DIRECT"),
        "this suite needs io_uring, and a --folder with O_DIRECT:\n{}",
        servers.target.log()
    );
    Ok(servers.benchmark(&format!("{} --allow-overwrite", rig.load(kind, depth, true))))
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
