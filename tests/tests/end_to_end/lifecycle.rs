//! Starting and stopping each of the three.
//!
//! A program that has not finished its teardown 1.8 s after a signal exits with status 1, so a
//! status of 0 also shows that it was in time.

use rustix::process::Signal;
use zcstore_harness::{
    BlockingIo, Deployment, Ended, Process, Route, Wire, private_host, unique_channel, wait_for,
};

/// An endless load, once its writes have begun to land.
pub fn load(deployment: &Deployment, flags: &str) -> Process {
    let endless = "--operation write --validate-writes --duration 1h --output-format json";
    let mut disk = BlockingIo::new(deployment.connect(), 4096);
    // With the default depth, this block is written only after others have completed.
    let offset = 100 * 4096;
    disk.write(offset, &[0; 4096]).unwrap();
    let initiator = deployment.initiator(&format!("{endless} {flags}"));
    wait_for("the load", || (disk.read(offset, 4096).unwrap() != [0; 4096]).then_some(()));
    initiator
}

fn assert_measured_something(initiator: &Ended) {
    assert!(initiator.json()["operations"].as_u64().unwrap() > 0);
}

/// From the stats of a server's first worker.
pub fn operation_count(server: &Ended) -> u64 {
    let count = server.stdout.lines().find_map(|line| line.strip_prefix("| Operation count: "));
    count.unwrap().parse().unwrap()
}

fn assert_worker_stats(server: &Ended) {
    assert!(server.stdout.contains("| Thread[0]\n| PE hit rate: "), "{}", server.stdout);
    assert!(operation_count(server) > 0);
}

pub fn a_signal_ends_the_initiator_with_its_results(route: Route) {
    let deployment = Deployment::new(route);
    for signal in [Signal::INT, Signal::TERM] {
        let mut initiator = load(&deployment, "");
        initiator.signal(signal);
        let ended = initiator.wait().exited(0);
        assert_measured_something(&ended);
        assert_eq!(
            (&ended.json()["interrupted"], &ended.json()["errors"]),
            (&true.into(), &0.into())
        );
    }
}

pub fn a_signal_drains_the_relay(wire: Wire) {
    let mut deployment = Deployment::new(wire);
    let mut initiator = load(&deployment, "");
    deployment.relay.signal(Signal::INT);
    assert_worker_stats(&deployment.relay.wait().exited(0));
    assert_measured_something(&initiator.wait().exited(1).logged("the relay is shutting down"));
}

pub fn a_signal_drains_the_target(route: Route) {
    let mut deployment = Deployment::new(route);
    let mut initiator = load(&deployment, "");
    deployment.target.signal(Signal::TERM);
    assert_worker_stats(&deployment.target.wait().exited(0));
    assert_measured_something(&initiator.wait().exited(1).logged("the target is shutting down"));
}

pub fn a_relay_waits_for_its_target(wire: Wire) {
    let (host, channel) = (private_host(), unique_channel());
    let relay = Deployment::start_relay(&format!("{host}:7420"), &channel, &wire.flags());
    relay.logs(&format!("waiting for the target at {host}:7420"));
    let flags = format!("{} --capacity 16M --listen-address {host}", wire.flags());
    let _target = Deployment::start_target(&flags);
    relay.prints("ready");
    Deployment::start_initiator(&channel, "--run-limit-operation-count 200").wait().exited(0);
}

pub fn idle_servers_sleep(wire: Wire) {
    let deployment =
        Deployment::with_flags(wire, "--capacity 1M --control-timeout 1h", "--control-timeout 1h");
    let mut disk = BlockingIo::new(deployment.connect(), 4096);
    for value in 1..3 {
        disk.write(0, &[value; 4096]).unwrap();
        // Neither spinning nor polling on a timer could ever use no time at all.
        let used = || [&deployment.relay, &deployment.target].map(Process::cpu_seconds);
        assert!(used().iter().all(|&seconds| seconds > 0.0), "this kernel does not count CPU time");
        wait_for("the servers to stop running", || {
            let before = used();
            std::thread::sleep(std::time::Duration::from_millis(100));
            (used() == before).then_some(())
        });
    }
}

pub fn servers_given_once_exit_after_one_run(wire: Wire) {
    let mut deployment = Deployment::with_flags(wire, "--capacity 16M --once", "--once");
    deployment.benchmark("--run-limit-operation-count 777");
    for server in [&mut deployment.relay, &mut deployment.target] {
        assert_eq!(operation_count(&server.wait().exited(0)), 777);
    }
}

#[test]
fn a_channel_can_be_a_path_and_is_taken_over_after_a_crash() {
    let folder = zcstore_harness::tempdir().unwrap();
    let path = folder.path().join("channel");
    let (_target, address) = Deployment::start_target("--listen-port 0 --capacity 1M");
    let start = || Deployment::start_relay(&address, path.to_str().unwrap(), "");
    let first = start();
    first.prints("ready");
    start().wait().exited(1).logged("is taken");
    drop(first);

    let mut second = start();
    let flags = "--run-limit-operation-count 10";
    Deployment::start_initiator(path.to_str().unwrap(), flags).wait().exited(0);
    second.signal(Signal::TERM);
    second.wait().exited(0);
    assert!(!path.exists());
}

#[test]
fn a_stranger_on_the_port_is_turned_away() {
    use std::io::{Read, Write};
    let deployment = Deployment::new(Wire::Shm);
    let mut stranger = std::net::TcpStream::connect(&deployment.address).unwrap();
    stranger.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let _ = stranger.read_to_end(&mut Vec::new());
    deployment.target.logs("does not speak zcstore's protocol");
    deployment.benchmark("--run-limit-operation-count 10");
}

#[test]
fn on_shm_the_relay_never_maps_a_region() {
    let deployment = Deployment::new(Wire::Shm);
    let _initiator = load(&deployment, "");
    assert!(deployment.target.proc_file("maps").contains("zcstore-region"));
    assert!(!deployment.relay.proc_file("maps").contains("zcstore-region"));
}
