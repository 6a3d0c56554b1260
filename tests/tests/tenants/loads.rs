//! Loads through the scheduler.

use std::time::Instant;

use zcstore_client::Request;
use zcstore_harness::{Process, Wire, wait_for};

use crate::rig::Site;

const MEMORY: &str = r#"memory = "16MiB""#;

/// Every kind of tenant on two target workers. `store` is the keys that make a volume of `db`.
fn deploy(wire: Wire, store: &str) -> (Site, [Process; 2]) {
    let site = Site::calibrated(&format!(
        r#"
        volume = [{{ name = "db", {store} }}, {{ name = "spare", memory = "1MiB" }}]
        tenant = [
          {{ name = "reserved", volumes = ["db"], slo = {{ iops = 5000, p95_latency_us = 500 }} }},
          {{ name = "light", volumes = ["db"] }},
          {{ name = "heavy", volumes = ["db"], weight = 4 }},
          {{ name = "capped", volumes = ["db", "spare"], max_iops = 400 }},
          {{ name = "trickle", volumes = ["db"], max_iops = 1 }},
          {{ name = "slow", volumes = ["db", "spare"], max_iops = 4 }},
        ]
        {}"#,
        // The same for the memory, if `db` is on a disk.
        crate::rig::CALIBRATION.replace("db", "spare"),
    ));
    let cpus = zcstore_os::host::allowed_cpus().unwrap();
    let workers = format!("--cpu {} --cpu {}", cpus[0], cpus.last().unwrap());
    let (target, address) = site.target(&format!("{} {workers}", wire.flags()));
    let tenants = ["reserved", "light", "heavy", "capped", "trickle", "slow"];
    let relay = site.relay(&address, &tenants, &wire.flags());
    relay.prints("ready");
    (site, [relay, target])
}

pub fn every_kind_of_tenant_validates_on_memory(wire: Wire) {
    every_kind_of_tenant_validates(wire, MEMORY);
}

pub fn every_kind_of_tenant_validates_on_a_file(wire: Wire) {
    every_kind_of_tenant_validates(wire, r#"file = "db.img", capacity = "16MiB""#);
}

fn every_kind_of_tenant_validates(wire: Wire, store: &str) {
    let (site, _servers) = deploy(wire, store);
    let load = "--volume db --operation mixed --read-percent 40 --pattern random --size 2M \
                --validate-writes --allow-overwrite --output-format json";
    let shapes = [
        ("reserved", "--queue-depth 8", 300),
        ("reserved", "--queue-depth 1", 100),
        ("light", "--buffer-size 128k --queue-depth 8", 60),
        ("heavy", "--buffer-size 16k", 300),
        ("heavy", "--queue-depth 200", 500),
        ("capped", "--queue-depth 16", 60),
    ];
    let start = |(index, (tenant, shape, count)): (usize, (&str, &str, u64))| {
        let flags = format!("{shape} --offset {}M --run-limit-operation-count {count}", 2 * index);
        (site.initiator(tenant, &format!("{load} {flags}")), count)
    };
    for (mut initiator, count) in shapes.into_iter().enumerate().map(start).collect::<Vec<_>>() {
        let result = initiator.wait().exited(0).json();
        assert_eq!((&result["operations"], &result["errors"]), (&count.into(), &0.into()));
        assert!(result["blocks_checked"].as_u64().unwrap() > 0);
    }
}

pub fn max_iops_holds_over_connections_and_volumes(wire: Wire) {
    let (site, _servers) = deploy(wire, r#"file = "db.img", capacity = "1MiB""#);
    a_backlog_drains_no_faster_than_max_iops(&site);

    let start = Instant::now();
    let load = |volume| format!("--volume {volume} --run-limit-operation-count 150");
    for mut initiator in ["db", "db", "spare"].map(|it| site.initiator("capped", &load(it))) {
        initiator.wait().exited(0);
    }
    // It can save up 20 ms of its rate.
    let allowed = 400.0 * (start.elapsed().as_secs_f64() + 0.02) + 1.0;
    assert!(450.0 <= allowed, "450 requests were served where {allowed} were allowed");
    assert!(site.activity("capped")["reads"] == 300);
}

/// The limit is so low that no machine is slow enough to keep it by accident, and the backlog so
/// deep that a limit for each connection or volume would show even after a long stall.
fn a_backlog_drains_no_faster_than_max_iops(site: &Site) {
    const DEPTH: usize = 128;
    let connections = ["db", "db", "spare"].map(|volume| site.connect("slow", volume).unwrap());
    let mut queues = connections.each_ref().map(|connection| {
        let buffers = connection.lend(DEPTH, 4096).unwrap();
        let mut queue = connection.open_queue(DEPTH).unwrap();
        buffers.into_iter().for_each(|buffer| queue.submit(Request::read(0, buffer)).unwrap());
        queue
    });
    // Nothing is sent before the first poll.
    let (start, mut completions) = (Instant::now(), Vec::new());
    wait_for("the backlog to move", || {
        queues.iter_mut().for_each(|queue| _ = queue.poll(&mut completions));
        assert!(completions.iter().all(|it| it.result.is_ok()));
        let served = completions.len();
        let allowed = 4.0 * (start.elapsed().as_secs_f64() + 0.02) + 1.0;
        assert!(served as f64 <= allowed, "{served} were served where {allowed} were allowed");
        (served >= 9).then_some(())
    });
}

pub fn a_throttled_request_outlives_the_io_timeout(wire: Wire) {
    let (site, _servers) = deploy(wire, MEMORY);
    let start = Instant::now();
    site.initiator("trickle", "--run-limit-operation-count 5 --io-timeout 2s").wait().exited(0);
    assert!(start.elapsed().as_secs() >= 3, "no request was held for longer than the timeout");
}

pub fn a_killed_initiator_frees_the_others(wire: Wire) {
    let (site, _servers) = deploy(wire, MEMORY);
    for (tenant, shape, count) in
        [("trickle", "", "in_flight"), ("heavy", "--buffer-size 128k --queue-depth 16", "writes")]
    {
        let doomed = site.initiator(
            tenant,
            &format!("--operation write --allow-overwrite --duration 1h {shape}"),
        );
        wait_for("its load", || (site.activity(tenant)[count] != 0).then_some(()));
        let mut neighbour = site.initiator("light", "--run-limit-operation-count 200");
        drop(doomed);
        neighbour.wait().exited(0);
        wait_for("the target to let go of it", || {
            let activity = site.activity(tenant);
            (activity["connections"] == 0 && activity["in_flight"] == 0).then_some(())
        });
        for tenant in ["light", "reserved", tenant] {
            site.initiator(tenant, "--run-limit-operation-count 1").wait().exited(0);
        }
    }
}
