//! Pushed writes against pulled ones on `verbs`, and `auto` against both. Pushing saves a round trip,
//! which costs next to nothing unless the target is on another machine.

use anyhow::Result;
use zcstore_harness::{Deployment, Wire, unique_channel};

use crate::load::{Kind, Load};
use crate::peers::require_rdma;
use crate::report::{Row, Samples};
use crate::rig::{Rig, figure};

const CAPACITY: usize = 64 << 20;

pub fn run(rig: &mut Rig, remote_target: Option<&str>) -> Result<()> {
    let place = if remote_target.is_some() { "to another machine" } else { "on one machine" };
    for (depth, kib) in [(1, 4), (1, 64), (32, 4)] {
        let load = Load { kind: Kind::Write, depth, bytes: kib << 10, capacity: CAPACITY };
        let rows = [("pushed", "pulled"), ("auto", "pulled"), ("auto", "pushed")];
        let rows = rows
            .map(|(way, peer)| (format!("{way} {load}, {place}, mean latency"), "us", Some(peer)));
        if let Err(missing) = require_rdma() {
            rig.add(Row::missing(&rows[0].0, "us", Samples::default(), "pulled", missing));
            continue;
        }
        rig.tabulate(rows, |rig| {
            let time = |mode| latency_us(rig, remote_target, load, mode);
            let (pulled, auto, pushed) = (time("pull")?, time("auto")?, time("push")?);
            Ok([(pushed, pulled), (auto, pulled), (auto, pushed)])
        })?;
    }
    Ok(())
}

fn latency_us(rig: &Rig, remote_target: Option<&str>, load: Load, mode: &str) -> Result<f64> {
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
