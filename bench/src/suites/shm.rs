//! `shm`: speed against bare memory, and what the servers cost when idle.

use std::thread::sleep;

use anyhow::{Context, Result};
use zcstore_harness::{BlockingIo, Process, Wire};
use zcstore_os::host;

use crate::load::{BLOCK_BYTES, Load, READ, WRITE};
use crate::peers::{memcpy, ring_chain};
use crate::rig::{Rig, figure, idle_percent};
use crate::servers::{Servers, Setup};

const CAPACITY: usize = READ.capacity;
const DEPTH: usize = READ.depth;
const DIRECT: Setup = Setup::direct(Wire::Shm);
const RELAYED: Setup = Setup::relayed(Wire::Shm);

pub fn run(rig: &mut Rig) -> Result<()> {
    for setup in [
        DIRECT,
        Setup { is_pinned: false, ..DIRECT },
        RELAYED,
        Setup { is_pinned: false, ..RELAYED },
    ] {
        for load in [READ, WRITE] {
            against_memcpy(rig, &format!("shm {}", setup.name()), setup, load)?;
        }
    }
    // The ratio should hold when the volume or the depth is ten times as large.
    for load in [READ, WRITE] {
        let capacity = 10 * CAPACITY;
        against_memcpy(
            rig,
            &format!("shm on {} MiB,", capacity >> 20),
            DIRECT,
            Load { capacity, ..load },
        )?;
        against_memcpy(rig, "shm deep", DIRECT, load.at_depth(10 * DEPTH))?;
    }
    rig.compare(
        "shm relayed read, depth 1, mean latency",
        "us",
        &mut latency_us,
        ("bare ring chain", &mut |rig| ring_chain::latency_us(rig, CAPACITY)),
    )?;
    footprint(rig)
}

fn against_memcpy(rig: &mut Rig, subject: &str, setup: Setup, load: Load) -> Result<()> {
    let peer = |rig: &Rig| memcpy::iops(rig, load.kind, load.depth, load.capacity);
    rig.compare_rates(subject, load, |rig| setup.iops(rig, load), ("memcpy loop", peer))
}

/// The mean of reads at depth 1, through a relay.
pub fn latency_us(rig: &Rig) -> Result<f64> {
    let load = READ.at_depth(1);
    let result = Servers::start(rig, RELAYED, load)?.benchmark(rig, load, "");
    Ok(figure(&result, "/latency_ns/mean")? / 1e3)
}

fn footprint(rig: &mut Rig) -> Result<()> {
    let deployment = rig.deploy(Wire::Shm, CAPACITY, false);
    let [relay, target]: [&Process; 2] = [&deployment.relay, &deployment.target];
    let mut idle = BlockingIo::new(deployment.connect(), BLOCK_BYTES);
    idle.read(0, BLOCK_BYTES)?;
    for (name, server) in [("relay", relay), ("target", target)] {
        rig.record(
            &format!("shm {name}, idle with an initiator connected"),
            "% of a core",
            &mut |rig| Ok(idle_percent(rig, server)),
        )?;
    }

    let region = DEPTH * BLOCK_BYTES;
    for (name, server, data) in [
        ("initiator", None, region),
        ("relay", Some(relay), 0),
        ("target", Some(target), CAPACITY + region),
    ] {
        rig.record(
            &format!("shm {name}, peak memory beyond volume and region"),
            "MiB",
            &mut |rig| {
                let initiator = deployment.initiator(
                    "--operation mixed --allow-overwrite --pattern random --duration 1h",
                );
                sleep(rig.duration);
                Ok((peak_bytes(server.unwrap_or(&initiator))? - data as f64) / f64::from(1 << 20))
            },
        )?;
    }
    Ok(())
}

fn peak_bytes(process: &Process) -> Result<f64> {
    let peak = host::kibibytes(&format!("/proc/{}/status", process.id()), "VmHWM:");
    Ok(peak.context("the process has gone")? as f64)
}
