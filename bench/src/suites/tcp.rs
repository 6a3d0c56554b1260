//! `tcp` on loopback, against SPDK and the bare wire. SPDK's stream is never encrypted.

use anyhow::Result;
use zcstore_harness::Wire;

use crate::load::{Load, READ, WRITE};
use crate::peers::bare_tcp;
use crate::peers::spdk::nvmf::{self, Fabric};
use crate::rig::{Rig, figure};
use crate::servers::{Servers, Setup};

const DIRECT: Setup = Setup::direct(Wire::Tcp);
const ENCRYPTED: Setup = Setup { is_encrypted: true, ..DIRECT };

/// Far below what a target can do.
const MODEST_IOPS: [usize; 2] = [1_000, 10_000];

pub fn run(rig: &mut Rig) -> Result<()> {
    let cases: [(Setup, &[Load]); 3] = [
        (DIRECT, &[READ, WRITE, READ.at_depth(32), READ.at_depth(1), WRITE.at_depth(1)]),
        (Setup::relayed(Wire::Tcp), &[READ, WRITE]),
        (ENCRYPTED, &[READ, WRITE, Load { bytes: 128 << 10, ..READ }, READ.at_depth(1)]),
    ];
    for (setup, loads) in cases {
        for &load in loads {
            rig.compare_rates(
                &format!("tcp {}", setup.name()),
                load,
                |rig| setup.iops(rig, load),
                (&nvmf::name(Fabric::Tcp, load), |rig| {
                    Ok(nvmf::measure(rig, Fabric::Tcp, load)?.iops)
                }),
            )?;
        }
    }
    for load in [READ, WRITE] {
        let peer = |rig: &Rig| bare_tcp::iops(rig, load);
        let ours = |rig: &Rig| DIRECT.iops(rig, load);
        rig.compare_rates("tcp direct", load, ours, ("bare TCP exchange", peer))?;
    }
    processor_time(rig)
}

fn processor_time(rig: &mut Rig) -> Result<()> {
    const MEASURE: &str = "tcp target's processor time";
    const UNIT: &str = "us a request";
    for load in [READ, WRITE] {
        rig.compare(
            &format!("{MEASURE}, {load}"),
            UNIT,
            &mut |rig| microseconds_a_request(rig, load, ""),
            (&nvmf::name(Fabric::Tcp, load), &mut |rig| {
                Ok(nvmf::measure(rig, Fabric::Tcp, load)?.microseconds_a_request())
            }),
        )?;
    }
    // These have no peer, since `spdk_nvme_perf` cannot keep to a rate.
    for rate in MODEST_IOPS {
        rig.record(&format!("{MEASURE}, read at {rate} IOPS"), UNIT, &mut |rig| {
            microseconds_a_request(rig, READ, &format!("--rate {rate}"))
        })?;
    }
    Ok(())
}

/// Over the whole connection, with its set-up and the warm-up.
fn microseconds_a_request(rig: &Rig, load: Load, flags: &str) -> Result<f64> {
    let servers = Servers::start(rig, DIRECT, load)?;
    let before = servers.target.cpu_seconds();
    let iops = figure(&servers.benchmark(rig, load, flags), "/iops")?;
    let requests = iops * (rig.warmup() + rig.duration).as_secs_f64();
    Ok((servers.target.cpu_seconds() - before) * 1e6 / requests)
}
