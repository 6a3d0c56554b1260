//! A direct client that is frozen or killed takes its link with it.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use target_rdma::Target;
use zcstore_harness::{
    Backend, BlockingIo, Deployment, Holdings, Process, Route, Stack, Wire, suite, wait_for,
};
use zcstore_validated_load::ValidatedLoad;

use crate::rig::{MIB, SHORT, as_client, open_disk, start_client};

const ENDLESS_WRITES: &str = "--operation write --allow-overwrite --size 256k --duration 1h";

/// A target that soon gives a silent client up, and what it holds without one.
fn impatient_target(route: Route) -> (Deployment, Holdings) {
    let servers =
        Deployment::with_flags(route, &format!("--capacity 1M --control-timeout {SHORT:?}"), "");
    let at_rest = Holdings::at_rest(&servers.target, route.wire);
    (servers, at_rest)
}

#[test]
fn a_disk_that_was_frozen_past_every_timeout_goes_on_with_its_data_intact() {
    if let Some(mut options) = as_client() {
        (options.io_timeout, options.control_timeout) = (SHORT, SHORT);
        options.access = zcstore_client::Access::Exclusive;
        let disk = open_disk(options);
        let mut load = ValidatedLoad::start(disk.clone(), MIB, 1).unwrap();
        load.checkpoint().unwrap();
        println!("under way");
        wait_for("a reconnect", || {
            load.checkpoint().unwrap();
            (disk.outages().reconnects > 0).then_some(())
        });
        load.checkpoint().unwrap();
        load.finish().unwrap();
        return;
    }
    thread::scope(|scope| {
        for wire in [Wire::Shm, Wire::Tcp] {
            scope.spawn(move || {
                let (servers, at_rest) = impatient_target(wire.direct());
                let test = "lost_client::a_disk_that_was_frozen_past_every_timeout_goes_on_with_its_data_intact";
                let mut client = start_client(test, &servers);
                client.prints("under way");
                client.freeze();
                at_rest.are_regained_by(&servers.target);
                client.signal(Signal::CONT);
                client.wait().exited(0);
            });
        }
    });
}

fn a_client_that_was_given_up_lands_no_write(route: Route) {
    let (servers, at_rest) = impatient_target(route);
    let mut client = servers.initiator(ENDLESS_WRITES);
    client.logs("connected");
    let mut watcher = BlockingIo::new(servers.connect(), 4096);
    wait_for("a write", || (watcher.read(0, 4096).unwrap() != [0; 4096]).then_some(()));
    drop(watcher);
    client.freeze();
    at_rest.are_regained_by(&servers.target);

    let (mut successor, new) = (BlockingIo::new(servers.connect(), 256 << 10), vec![2; 256 << 10]);
    successor.write(0, &new).unwrap();
    client.signal(Signal::CONT);
    client.wait().exited(1);
    assert!(successor.read(0, new.len()).unwrap() == new, "an old write landed over a newer one");
}

fn a_killed_client_is_fenced_and_the_others_keep_their_links(route: Route) {
    let (stack, volume) = Stack::late(Backend::plain(route));
    let mut others = [(); 2].map(|()| BlockingIo::new(stack.connect(), 4096));
    let target = stack.options().direct.unwrap().targets.remove(0);
    volume.set_stalled(true);
    let flags = format!("--target {target} {} {ENDLESS_WRITES}", route.wire.flags());
    let client = Process::start("initiator_comch", flags.split_whitespace());
    wait_for("its writes to reach the volume", || (volume.jobs() > 0).then_some(()));
    drop(client);
    let count_open = |target: &mut Target| {
        target.connections().iter().filter(|listed| listed.state == "open").count()
    };
    wait_for("the target to notice", || {
        (stack.handle.call(count_open).unwrap() == others.len()).then_some(())
    });

    let (tell_opened, opened) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| tell_opened.send(stack.connect()).unwrap());
        let early = opened.recv_timeout(Duration::from_millis(300));
        volume.set_stalled(false);
        assert!(early.is_err(), "admitted while the old writes could still land");
    });
    assert_eq!(volume.jobs(), 0);
    BlockingIo::new(opened.recv().unwrap(), 4096).write(0, &[2; 4096]).unwrap();
    for other in &mut others {
        assert_eq!(other.read(0, 4096).unwrap(), [2; 4096]);
    }
}

suite!(
    shm,
    Wire::Shm.direct(),
    [],
    [
        a_client_that_was_given_up_lands_no_write,
        a_killed_client_is_fenced_and_the_others_keep_their_links
    ]
);
suite!(
    tcp,
    Wire::Tcp.direct(),
    [],
    [
        a_client_that_was_given_up_lands_no_write,
        a_killed_client_is_fenced_and_the_others_keep_their_links
    ]
);
