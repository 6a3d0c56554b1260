//! Loads that must come out right.

use zcstore_harness::{
    BlockingIo, Deployment, Route, Wire, any_cpu, model, unique_channel, wait_for,
};

pub fn validated_loads_of_every_shape_pass(route: Route) {
    let deployment = Deployment::new(route);
    let cpu = any_cpu();
    let shapes = [
        ("--operation write", 1000),
        ("--operation write --pattern random --size 64k --batch-size 4", 1000),
        ("--operation mixed --pattern random --size 1M --buffer-size 192", 1000),
        ("--operation write --buffer-size 1M --queue-depth 4 --offset 8M", 20),
        (&format!("--operation mixed --queue-depth 1 --cpu {cpu} --cpu {cpu} --cpu {cpu}"), 100),
        (&format!("--operation write --cpu {cpu} --cpu {cpu} --cpu {cpu}"), 2),
    ];
    for (shape, count) in shapes {
        let flags = format!("--validate-writes --run-limit-operation-count {count} {shape}");
        let result = deployment.benchmark(&flags);
        assert_eq!(result["transport"], route.wire.name());
        assert_eq!(
            (&result["operations"], &result["errors"]),
            (&count.into(), &0.into()),
            "{shape}"
        );
        let writes = result["write"]["operations"].as_u64().unwrap();
        assert!(writes > 0 && result["blocks_checked"].as_u64().unwrap() >= writes, "{result}");
    }
}

pub fn a_random_load_matches_the_model(route: Route) {
    let deployment = Deployment::new(route);
    model::run(&deployment.connect(), 0..4 << 20, 2, 3000);
}

pub fn data_outlives_the_run_that_wrote_it(wire: Wire) {
    let deployment = Deployment::new(wire);
    let flags = "--operation write --validate-writes --offset 1M --run-limit-operation-count 4";
    deployment.benchmark(flags);
    let mut disk = BlockingIo::new(deployment.connect(), 4096);
    for block in 0..5 {
        let offset = (1 << 20) + block * 4096u64;
        let stamped_offset = if block < 4 { offset } else { 0 };
        assert_eq!(disk.read(offset, 4096).unwrap()[..8], stamped_offset.to_le_bytes());
    }
}

pub fn initiators_run_side_by_side(route: Route) {
    let deployment = Deployment::new(route);
    let load =
        "--operation write --validate-writes --pattern random --size 1M --output-format json";
    let start = |index| {
        deployment.initiator(&format!("{load} --offset {index}M --run-limit-operation-count 2000"))
    };
    for mut initiator in [0, 1, 2, 3].map(start) {
        assert_eq!(initiator.wait().exited(0).json()["operations"], 2000);
    }
}

#[test]
fn on_tcp_a_frozen_relay_holds_up_no_other() {
    let deployment = Deployment::with_flags(Wire::Tcp, "--capacity 16M --control-timeout 1h", "");
    // Far more than the sockets can buffer, so that the target's one worker is left with a frame
    // half sent on one stream, and waiting for payload on the other.
    let floods = ["read", "write"].map(|operation| {
        deployment.initiator(&format!(
            "--operation {operation} --buffer-size 4M --duration 1h --io-timeout 1h"
        ))
    });
    let mut disk = BlockingIo::new(deployment.connect(), 4096);
    wait_for("the writes", || (disk.read(12 << 20, 4096).unwrap() != [0; 4096]).then_some(()));
    drop(disk);
    floods[0].logs("connected");
    deployment.relay.signal(rustix::process::Signal::STOP);

    let channel = unique_channel();
    let _relay = Deployment::start_relay(&deployment.address, &channel, "--transport tcp");
    let load = "--operation mixed --run-limit-operation-count 5000";
    Deployment::start_initiator(&channel, load).wait().exited(0);
}
