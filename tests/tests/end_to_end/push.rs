//! Writes whose payload goes with their request.

use std::net::SocketAddrV4;
use std::time::Duration;

use rustix::process::Signal;
use zcstore_client::{Connection, Request};
use zcstore_harness::{BlockingIo, Deployment, Route, Wire, complete, wait_for};

/// Validated loads side by side, each on 2 MiB of its own.
fn write_together(deployment: &Deployment, sizes: &[&str], count: u32) {
    let start = |(part, size): (usize, &&str)| {
        deployment.initiator(&format!(
            "--operation write --validate-writes --pattern random --queue-depth 8 --io-timeout 60s \
             --buffer-size {size} --offset {}M --size 2M --run-limit-operation-count {count}",
            2 * part
        ))
    };
    let loads: Vec<_> = sizes.iter().enumerate().map(start).collect();
    loads.into_iter().for_each(|mut load| drop(load.wait().exited(0)));
}

/// The bytes that wait to be read in the connections that were accepted at `address`.
fn unread_bytes(address: &str) -> usize {
    let address: SocketAddrV4 = address.parse().unwrap();
    let local = format!("{:08X}:{:04X}", u32::from_ne_bytes(address.ip().octets()), address.port());
    let unread = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, ours, _, "01", queues, ..] if ours == local => {
            usize::from_str_radix(queues.split_once(':')?.1, 16).ok()
        }
        _ => None,
    };
    std::fs::read_to_string("/proc/net/tcp").unwrap().lines().filter_map(unread).sum()
}

/// A frozen target asks for no payload, so any that reaches its socket was pushed.
fn assert_travels(deployment: &Deployment, length: usize, is_pushed: bool) {
    let connection = deployment.connect();
    let buffer = connection.lend(1, length).unwrap().remove(0);
    let mut queue = connection.open_queue(1).unwrap();
    deployment.target.freeze();
    queue.submit(Request::write(0, buffer)).unwrap();
    queue.send();
    if let Some(relay) = deployment.relay.process() {
        relay.comes_to_rest();
    }
    // A request is far shorter than 4 KiB, and a long payload need not all fit in the socket.
    let (way, expected) = if is_pushed { ("with", 4096..usize::MAX) } else { ("without", 1..4096) };
    wait_for(&format!("a write of {length} bytes to arrive {way} its payload"), || {
        expected.contains(&unread_bytes(&deployment.address)).then_some(())
    });
    deployment.target.signal(Signal::CONT);
    assert_eq!(complete(&mut queue)[0].result, Ok(()));
}

fn tcp_carries_writes_of_every_size_the_way_that_each_mode_says(route: Route) {
    for (mode, longest_pushed) in [("pull", 0), ("push", 1 << 20), ("auto", 32 << 10)] {
        let patience = if route.is_direct { "" } else { "--control-timeout 10m" };
        let relay = format!("--write-mode {mode} {patience}");
        let deployment = Deployment::with_flags(route, "--capacity 8M", &relay);
        for length in [4, 32, 36, 1024, 1028].map(|kib| kib << 10) {
            assert_travels(&deployment, length, length <= longest_pushed);
        }
        write_together(&deployment, &["64", "4k", "512k", "2M"], 100);
    }
}

fn queues_take_turns_at_scarce_landing_memory(route: Route) {
    for mode in ["push", "auto"] {
        let target = "--capacity 8M --landing-memory 64k";
        let deployment = Deployment::with_flags(route, target, &format!("--write-mode {mode}"));
        write_together(&deployment, &["4k", "16k", "64k"], 200);
    }
}

fn landing_memory_is_pinned_only_while_it_is_used(route: Route) {
    let deployment = Deployment::with_flags(route, "--capacity 8M", "--write-mode push");
    let mut disk = BlockingIo::new(deployment.connect(), 1 << 20);
    let pinned_bytes = || deployment.target.memory("VmPin:");
    let idle = pinned_bytes();
    for value in 1..3 {
        wait_for("a grant to show", || {
            disk.write(0, &vec![value; 1 << 20]).unwrap();
            (pinned_bytes() == idle + (1 << 20)).then_some(())
        });
        wait_for("its recall", || (pinned_bytes() == idle).then_some(()));
        assert!(disk.read(0, 1 << 20).unwrap() == vec![value; 1 << 20]);
    }
}

fn a_queue_that_was_dropped_still_returns_its_landing_memory(route: Route) {
    let deployment = Deployment::with_flags(route, "--capacity 8M", "--write-mode push");
    let connection = deployment.connect();
    let buffer = connection.lend(1, 1 << 20).unwrap().remove(0);
    let mut queue = connection.open_queue(1).unwrap();
    let idle = deployment.target.memory("VmPin:");
    queue.submit(Request::write(0, buffer)).unwrap();
    let mut completions = Vec::new();
    assert_eq!(queue.wait(&mut completions, Duration::MAX), 1);
    assert!(completions[0].result.is_ok());
    drop(queue);
    wait_for("its recall", || (deployment.target.memory("VmPin:") == idle).then_some(()));
}

fn without_landing_memory_auto_pulls_and_push_is_refused(route: Route) {
    let deploy = |mode| Deployment::with_flags(route, "--capacity 8M --landing-memory 0", mode);
    write_together(&deploy("--write-mode auto"), &["4k"], 20);
    let refusal = Connection::open(&deploy("--write-mode push").relay.client_options());
    assert!(refusal.unwrap_err().to_string().contains("the target takes no pushed writes"));
}

zcstore_harness::both_ways!(
    Tcp,
    Tcp,
    [tcp_carries_writes_of_every_size_the_way_that_each_mode_says,]
);

macro_rules! on_verbs {
    ($module:ident, $route:expr) => {
        zcstore_harness::suite!(
            $module,
            $route,
            [ignore = "needs an RDMA device: tests/scripts/verbs"],
            [
                queues_take_turns_at_scarce_landing_memory,
                landing_memory_is_pinned_only_while_it_is_used,
                a_queue_that_was_dropped_still_returns_its_landing_memory,
                without_landing_memory_auto_pulls_and_push_is_refused,
            ]
        );
    };
}

on_verbs!(verbs, Wire::Verbs);
on_verbs!(verbs_direct, Wire::Verbs.direct());
