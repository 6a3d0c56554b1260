//! Initiators that come and are killed, over and over.

use std::time::Instant;

use rustix::process::Signal;
use zcstore_harness::{BlockingIo, Deployment, Holdings, Process, Route, Wire, is_guest, wait_for};

use crate::faults::rig::Bystander;

/// What the allocator may come to keep after the warm-up, however many cycles follow.
const HEAP_SLACK_BYTES: u64 = 256 << 10;
const MAPPING_SLACK: usize = 8;

const WARM_UP_CYCLES: u32 = 2;

fn cycles() -> u32 {
    let usual = if is_guest() { 5 } else { 1000 };
    std::env::var("ZCSTORE_TEST_CYCLES").map_or(usual, |count| count.parse().unwrap())
}

/// Waits until the block at `offset` is no longer zeros.
fn see_a_write_land(watcher: &mut BlockingIo, offset: u64) {
    wait_for("a write", || (watcher.read(offset, 64).unwrap() != [0; 64]).then_some(()));
}

/// Starts an initiator that writes without end, and kills it once it is under way.
fn connect_run_and_kill(deployment: &Deployment, watcher: &mut BlockingIo, cycle: u32) {
    // Away from the last few, whose writes may still be landing.
    let offset = u64::from(cycle % 32) * (256 << 10);
    watcher.write(offset, &[0; 64]).unwrap();
    let load =
        format!("--operation write --offset {offset} --size 64k --queue-depth 8 --duration 1h");
    let initiator = deployment.initiator(&load);
    // Watching keeps both servers busy, which would slow the start.
    initiator.logs("connected");
    see_a_write_land(watcher, offset);
}

/// Private memory in bytes, and mappings of every kind.
fn footprint(server: &Process) -> (u64, usize) {
    (server.memory("RssAnon:"), server.proc_file("maps").lines().count())
}

pub fn churn_leaves_nothing_behind(wire: Wire) {
    let deployment = Deployment::new(wire);
    let servers = [&deployment.relay, &deployment.target];
    let before = servers.map(|server| Holdings::at_rest(server, wire));
    // Steady, but far from using up the machine.
    let rate = if is_guest() { 10 } else { 500 };
    let mut validator = deployment.initiator(&format!(
        "--operation write --validate-writes --offset 8M --size 64k --queue-depth 4 \
         --rate {rate} --duration 1h --io-timeout 1m --output-format json"
    ));
    let mut watcher = BlockingIo::new(deployment.connect(), 64);
    see_a_write_land(&mut watcher, 8 << 20);

    let mut churn = |cycles| {
        let steady = servers.map(|server| Holdings::under_load(server, wire));
        (0..cycles).for_each(|cycle| connect_run_and_kill(&deployment, &mut watcher, cycle));
        steady.iter().zip(servers).for_each(|(steady, server)| steady.are_regained_by(server));
        servers.map(footprint)
    };
    let warm = churn(WARM_UP_CYCLES);
    let after = churn(cycles());
    println!("relay and target held {before:?}; their footprints went from {warm:?} to {after:?}");
    for ((warm_bytes, warm_mappings), (bytes, mappings)) in warm.into_iter().zip(after) {
        assert!(bytes <= warm_bytes + HEAP_SLACK_BYTES);
        assert!(mappings <= warm_mappings + MAPPING_SLACK);
    }

    drop(watcher);
    validator.signal(Signal::INT);
    let result = validator.wait().exited(0).json();
    println!("the validator checked {} blocks", result["blocks_checked"]);
    assert_eq!(result["errors"], 0);
    assert!(result["blocks_checked"].as_u64().unwrap() > 0);
    before.iter().zip(servers).for_each(|(before, server)| before.are_regained_by(server));
}

/// Freezes and then kills a short run at moments all through its life, set-up and teardown too.
pub fn an_initiator_can_be_lost_at_any_moment(route: Route) {
    let deployment = Deployment::new(route);
    let mut bystander = Bystander::new(deployment.connect());
    let servers = deployment.servers();
    let before = Vec::from_iter(servers.iter().map(|server| Holdings::at_rest(server, route.wire)));
    let start_run = || deployment.initiator("--size 1M --run-limit-operation-count 64");
    let start = Instant::now();
    start_run().wait().exited(0);
    let (life, moments) = (start.elapsed(), if is_guest() { 10 } else { 50 });

    for moment in 0..moments {
        let initiator = start_run();
        std::thread::sleep(life * moment / moments);
        initiator.freeze();
        bystander.is_served();
    }
    start_run().wait().exited(0);
    before.iter().zip(servers).for_each(|(before, server)| before.are_regained_by(server));
}
