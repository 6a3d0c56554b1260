//! Isolation, shares and scale, on a memory and on a file volume.

mod crowd;
mod site;

use std::path::Path;

use anyhow::{Context, Result};
use zcstore_harness::{Deployment, Wire};
use zcstore_os::host;

use self::crowd::{Reader, drive};
pub use self::site::Site;
use crate::load::{BLOCK_BYTES, Kind};
use crate::peers::on_cpu;
use crate::rig::{Rig, figure};

const RESERVED_IOPS: u32 = 10_000;
const OBJECTIVE_US: u32 = 1000;

/// Each tenant's weight, depth and request size.
const WEIGHTED: [(u32, usize, usize); 3] =
    [(1, 128, 64 << 10), (2, 32, 128 << 10), (4, 64, 32 << 10)];

const CROWDS: [usize; 3] = [10, 100, 1000];
const CROWD_DEPTH: usize = 8;
const IDLE_TENANTS: usize = 2000;
const DEPTH: usize = 64;

pub fn run(rig: &mut Rig, folder: &Path) -> Result<()> {
    host::raise_descriptor_limit();
    for folder in [None, Some(folder)] {
        let site = Site::new(folder)?;
        for wire in [Wire::Shm, Wire::Tcp] {
            isolation(rig, &site, wire, "")?;
        }
        if folder.is_some() {
            // A virtual machine may pay for its disk's emulation out of its own cores.
            let host_cpu = std::mem::replace(&mut rig.host_cpu, rig.target_cpu);
            [Wire::Shm, Wire::Tcp]
                .into_iter()
                .try_for_each(|wire| isolation(rig, &site, wire, ", one core"))?;
            rig.host_cpu = host_cpu;
        }
        shares(rig, &site)?;
        CROWDS.into_iter().try_for_each(|count| crowd(rig, &site, count))?;
        CROWDS.into_iter().chain([IDLE_TENANTS]).try_for_each(|count| idlers(rig, &site, count))?;
    }
    Ok(())
}

fn isolation(rig: &mut Rig, site: &Site, wire: Wire, placement: &str) -> Result<()> {
    let slo = format!("slo = {{ iops = {RESERVED_IOPS}, p95_latency_us = {OBJECTIVE_US} }}");
    // The flood's MiB/s, and the reserved tenant's IOPS and p95.
    let run = |rig: &Rig, flags: &str, is_alone: bool| -> Result<[f64; 3]> {
        let (_servers, channels) = site.deploy(rig, wire, &["", &slo], flags)?;
        let start = |tenant: usize, kind, flags: &str| {
            let load = rig.load(kind, DEPTH, true);
            Deployment::start_initiator(
                &channels[tenant],
                &format!("{load} --output-format json {flags}"),
            )
        };
        let mut flood = start(0, Kind::Write, "--buffer-size 128k");
        let reserved = (!is_alone).then(|| {
            start(1, Kind::Read, &format!("--rate {RESERVED_IOPS}")).wait().exited(0).json()
        });
        let of_reserved = |pointer| reserved.as_ref().map_or(Ok(0.0), |it| figure(it, pointer));
        let flood = figure(&flood.wait().exited(0).json(), "/bytes_per_second")?;
        Ok([
            flood / f64::from(1 << 20),
            of_reserved("/iops")?,
            of_reserved("/latency_ns/p95")? / 1e3,
        ])
    };
    let name = format!("{} on {}{placement}", site.name, wire.name());
    rig.tabulate(
        [
            (format!("{name}: reserved tenant's p95"), "us", Some("scheduler off")),
            (format!("{name}: reserved tenant's rate"), "IOPS", Some("scheduler off")),
            (format!("{name}: flood beside the reserved tenant"), "MiB/s", Some("alone")),
        ],
        |rig| {
            let (on, off, alone) =
                (run(rig, "", false)?, run(rig, "--no-scheduler", false)?, run(rig, "", true)?);
            Ok([(on[2], off[2]), (on[1], off[1]), (on[0], alone[0])])
        },
    )
}

/// A share is of the cost that the target has charged.
fn shares(rig: &mut Rig, site: &Site) -> Result<()> {
    let terms = WEIGHTED.map(|(weight, ..)| format!("weight = {weight}"));
    let total_weight: u32 = WEIGHTED.iter().map(|it| it.0).sum();
    let measures = WEIGHTED.map(|(weight, depth, bytes)| {
        (
            format!("{}: share of weight {weight}, depth {depth}, {} KiB", site.name, bytes >> 10),
            "%",
            Some("by weight"),
        )
    });
    rig.tabulate(measures, |rig| {
        let (_servers, channels) =
            site.deploy(rig, Wire::Shm, &terms.each_ref().map(String::as_str), "")?;
        let rates = on_cpu(rig.host_cpu, || {
            let readers = channels
                .iter()
                .zip(WEIGHTED)
                .map(|(channel, (_, depth, bytes))| Reader::connect(channel, depth, bytes));
            drive(rig, &mut readers.collect::<Result<Vec<_>>>()?)
        })?;
        let costs: [f64; 3] = std::array::from_fn(|it| rates[it] * site.read_cost(WEIGHTED[it].2));
        let total: f64 = costs.iter().sum();
        Ok(std::array::from_fn(|it| {
            (100.0 * costs[it] / total, f64::from(100 * WEIGHTED[it].0) / f64::from(total_weight))
        }))
    })
}

/// The IOPS of each of `count` tenants that read at once.
pub fn crowd_iops(rig: &Rig, site: &Site, count: usize) -> Result<Vec<f64>> {
    host::raise_descriptor_limit();
    let (_servers, channels) = site.deploy(rig, Wire::Shm, &vec![""; count], "")?;
    on_cpu(rig.host_cpu, || {
        let readers = channels.iter().map(|it| Reader::connect(it, CROWD_DEPTH, BLOCK_BYTES));
        drive(rig, &mut readers.collect::<Result<Vec<_>>>()?)
    })
}

fn crowd(rig: &mut Rig, site: &Site, count: usize) -> Result<()> {
    let one_of_them = |rig: &Rig| {
        let (_servers, channels) = site.deploy(rig, Wire::Shm, &vec![""; count], "")?;
        on_cpu(rig.host_cpu, || {
            drive(rig, &mut [Reader::new(&channels[0], DEPTH, count * CROWD_DEPTH, BLOCK_BYTES)?])
        })
    };
    rig.tabulate(
        [
            (
                format!("{}: {count} active tenants, total", site.name),
                "k IOPS",
                Some("one tenant with as many buffers"),
            ),
            (
                format!("{}: {count} active tenants, the slowest", site.name),
                "IOPS",
                Some("their mean"),
            ),
        ],
        |rig| {
            let rates = crowd_iops(rig, site, count)?;
            let one = one_of_them(rig)?[0];
            let (total, slowest) =
                (rates.iter().sum::<f64>(), rates.iter().copied().fold(f64::MAX, f64::min));
            Ok([(total / 1e3, one / 1e3), (slowest, total / count as f64)])
        },
    )
}

fn idlers(rig: &mut Rig, site: &Site, count: usize) -> Result<()> {
    /// One request's buffer, which the target maps.
    const REGION_BYTES: usize = BLOCK_BYTES;
    rig.tabulate(
        [
            (
                format!("{}: one busy tenant beside {count} idle", site.name),
                "k IOPS",
                Some("alone"),
            ),
            (format!("{}: memory for each of {count} idle", site.name), "KiB", None),
        ],
        |rig| {
            let (servers, channels) = site.deploy(rig, Wire::Shm, &vec![""; count + 1], "")?;
            let busy = || {
                let flags = rig.load(Kind::Read, DEPTH, true);
                figure(&Deployment::benchmark_on(&channels[count], &flags), "/iops")
            };
            let (alone, before) = (busy()?, memory(&servers)?);
            let idle = channels[..count].iter().map(|it| Reader::idle(it, DEPTH, REGION_BYTES));
            let _idle = idle.collect::<Result<Vec<_>>>()?;
            let each = (memory(&servers)? - before) / count as f64 - REGION_BYTES as f64;
            Ok([(busy()? / 1e3, alone / 1e3), (each / 1024.0, 0.0)])
        },
    )
}

/// What relay and target have resident, and the kernel's own, which includes the initiators' part.
fn memory(servers: &Deployment) -> Result<f64> {
    let resident = [&servers.relay, &servers.target]
        .map(|it| host::kibibytes(&format!("/proc/{}/status", it.id()), "VmRSS:"));
    let kernel = ["Slab:", "PageTables:"].map(|label| host::kibibytes("/proc/meminfo", label));
    Ok(resident.into_iter().chain(kernel).sum::<Option<u64>>().context("a server has gone")? as f64)
}
