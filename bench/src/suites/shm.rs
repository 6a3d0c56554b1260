//! `shm`: speed against bare memory, and what the servers cost when idle.

use std::thread::sleep;
use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::Value;
use zcstore_harness::{BlockingIo, Deployment, Process, Wire};
use zcstore_os::host;

use crate::peers::{memcpy, ring_chain};
use crate::rig::{BLOCK_BYTES, Kind, Load, Rig, figure};

const CAPACITY: usize = 256 << 20;
pub const DEPTH: usize = 64;

pub fn run(rig: &mut Rig) -> Result<()> {
    for (pinned, placement) in [(true, "pinned"), (false, "no --cpu")] {
        for kind in Kind::BOTH {
            rig.compare(
                &format!("shm {}, depth {DEPTH}, {placement}", kind.name()),
                "k IOPS",
                &mut |rig| Ok(iops(rig, kind, pinned)? / 1e3),
                ("memcpy loop", &mut |rig| Ok(memcpy::iops(rig, kind, DEPTH, CAPACITY)? / 1e3)),
            )?;
        }
    }
    rig.compare(
        "shm read, depth 1, mean latency",
        "us",
        &mut latency_us,
        ("bare ring chain", &mut |rig| ring_chain::latency_us(rig, CAPACITY)),
    )?;
    scaling(rig)?;
    footprint(rig)
}

pub fn iops(rig: &Rig, kind: Kind, pinned: bool) -> Result<f64> {
    figure(&benchmark(rig, kind, DEPTH, pinned), "/iops")
}

/// The mean of reads at depth 1.
pub fn latency_us(rig: &Rig) -> Result<f64> {
    Ok(figure(&benchmark(rig, Kind::Read, 1, true), "/latency_ns/mean")? / 1e3)
}

fn benchmark(rig: &Rig, kind: Kind, depth: usize, pinned: bool) -> Value {
    rig.benchmark(&rig.deploy(Wire::Shm, CAPACITY, pinned), &rig.load(kind, depth, pinned))
}

/// The ratio to `memcpy` should hold when the volume or the depth is ten times as large.
fn scaling(rig: &mut Rig) -> Result<()> {
    for (depth, capacity) in [(DEPTH, 10 * CAPACITY), (10 * DEPTH, CAPACITY)] {
        for kind in Kind::BOTH {
            let load = Load { kind, depth, bytes: BLOCK_BYTES, capacity };
            rig.compare(
                &format!("shm {load}, on {} MiB", capacity >> 20),
                "k IOPS",
                &mut |rig| Ok(rig.iops(Wire::Shm, load)? / 1e3),
                ("memcpy loop", &mut |rig| Ok(memcpy::iops(rig, kind, depth, capacity)? / 1e3)),
            )?;
        }
    }
    Ok(())
}

fn footprint(rig: &mut Rig) -> Result<()> {
    let deployment = rig.deploy(Wire::Shm, CAPACITY, false);
    let Deployment { relay, target, .. } = &deployment;
    let mut idle = BlockingIo::new(deployment.connect(), BLOCK_BYTES);
    idle.read(0, BLOCK_BYTES)?;
    for (name, server) in [("relay", relay), ("target", target)] {
        rig.record(
            &format!("shm {name}, idle with an initiator connected"),
            "% of a core",
            &mut |rig| {
                let (start, before) = (Instant::now(), server.cpu_seconds());
                sleep(rig.duration * 5);
                Ok(100.0 * (server.cpu_seconds() - before) / start.elapsed().as_secs_f64())
            },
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
