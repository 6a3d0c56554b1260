//! Pushed writes against pulled ones on `verbs`. Pushing saves a round trip, which costs next to
//! nothing unless the target is on another machine.

use anyhow::Result;
use zcstore_harness::{Deployment, Wire, unique_channel};

use crate::peers::require_rdma;
use crate::rig::{Kind, Load, Rig, figure};

const CAPACITY: usize = 64 << 20;

pub fn run(rig: &mut Rig, remote_target: Option<&str>) -> Result<()> {
    let place = if remote_target.is_some() { "to another machine" } else { "on one machine" };
    for (depth, kib) in [(1, 4), (1, 16), (1, 64), (32, 4)] {
        let load = Load { kind: Kind::Write, depth, bytes: kib << 10, capacity: CAPACITY };
        rig.compare(
            &format!("pushed {load}, {place}, mean latency"),
            "us",
            &mut |rig| latency_us(rig, remote_target, load, "push"),
            ("pulled", &mut |rig| latency_us(rig, remote_target, load, "pull")),
        )?;
    }
    Ok(())
}

fn latency_us(rig: &Rig, remote_target: Option<&str>, load: Load, mode: &str) -> Result<f64> {
    require_rdma()?;
    let relay = format!("--cpu {} --write-mode {mode}", rig.host_cpu);
    let flags = format!("{} --buffer-size {}", rig.load(load.kind, load.depth, true), load.bytes);
    let result = match remote_target {
        None => {
            let target = format!("--capacity {} --cpu {}", load.capacity, rig.target_cpu);
            Deployment::with_flags(Wire::Verbs, &target, &relay).benchmark(&flags)
        }
        Some(address) => {
            let (channel, verbs) = (unique_channel(), Wire::Verbs.flags());
            let relay = Deployment::start_relay(address, &channel, &format!("{verbs} {relay}"));
            relay.prints("ready");
            Deployment::benchmark_on(&channel, &flags)
        }
    };
    Ok(figure(&result, "/latency_ns/mean")? / 1e3)
}
