//! Killing and freezing each of the three.

pub mod rig;
mod traffic;

use std::thread;

use rustix::process::Signal;
use zcstore_client::{Connection, Error, Peer};
use zcstore_harness::{BlockingIo, Holdings, PATIENCE, Process, Route, Wire};

use self::rig::{Bystander, Disruption, NEVER, Rig, SHORT, Timeouts, each_case};
use self::traffic::{BLOCK, DEPTH, Kind, MIXED, Traffic};
use crate::lifecycle::load;

/// Keeps a benchmark off the bystander's block.
const BELOW_THE_BYSTANDER: &str = "--size 1M";

fn exists(server: Peer, route: Route) -> bool {
    server == Peer::Target || !route.is_direct
}

pub fn a_lost_target_fails_each_request_once(route: Route) {
    each_case(route.wire, Disruption::BOTH, |disruption| {
        let mut rig = Rig::new(route, Timeouts::NONE);
        let before = rig.servers.relay.process().map(|relay| Holdings::at_rest(relay, route.wire));
        let mut traffic = Traffic::under_way(&rig.connect(disruption.timeout()));
        rig.strike(Peer::Target, disruption);
        traffic.fails_naming(Peer::Target, MIXED);
        if let Some(relay) = rig.servers.relay.process() {
            relay.comes_to_rest();
        }

        rig.revive(Peer::Target, disruption);
        Traffic::new(&rig.servers.connect()).runs_at_full_depth();
        if let Some(before) = before {
            before.are_regained_by(&rig.servers.relay);
        }
        traffic.stays_quiet();
    });
}

pub fn a_lost_relay_fails_each_request_once(wire: Wire) {
    each_case(wire, Disruption::BOTH, |disruption| {
        let mut rig = Rig::new(wire, Timeouts::NONE);
        let (_neighbour, connection) = rig.neighbour();
        let mut bystander = Bystander::new(connection);
        let before = Holdings::at_rest(&rig.servers.target, wire);
        let mut traffic = Traffic::under_way(&rig.connect(disruption.timeout()));
        rig.strike(Peer::Relay, disruption);
        bystander.is_served();
        traffic.fails_naming(Peer::Relay, MIXED);
        rig.servers.target.comes_to_rest();

        rig.revive(Peer::Relay, disruption);
        Traffic::new(&rig.servers.connect()).runs_at_full_depth();
        before.are_regained_by(&rig.servers.target);
        bystander.is_served();
        traffic.stays_quiet();
    });
}

pub fn a_killed_initiator_leaves_nothing_behind(route: Route) {
    let Rig { servers, .. } = Rig::new(route, Timeouts::NONE);
    let mut bystander = Bystander::new(servers.connect());
    let measure = |server| (Holdings::at_rest(server, route.wire), server);
    let before = Vec::from_iter(servers.servers().into_iter().map(measure));
    let initiator = load(&servers, BELOW_THE_BYSTANDER);
    before.iter().for_each(|(holdings, server)| holdings.are_exceeded_by(server));

    drop(initiator);
    bystander.is_served();
    Traffic::new(&servers.connect()).runs_at_full_depth();
    for (holdings, server) in before {
        holdings.are_regained_by(server);
        server.comes_to_rest();
    }
}

/// Nobody waits for an initiator, so it keeps its connection, and blames no one when it thaws.
pub fn a_frozen_initiator_holds_nobody_up(route: Route) {
    let Rig { servers, .. } = Rig::new(route, Timeouts::NONE);
    let mut bystander = Bystander::new(servers.connect());
    let flags = format!("{BELOW_THE_BYSTANDER} --io-timeout {SHORT:?}");
    let mut initiator = load(&servers, &flags);
    initiator.freeze();
    thread::sleep(SHORT);
    Bystander::new(servers.connect());
    bystander.is_served();
    servers.servers().into_iter().for_each(Process::comes_to_rest);

    initiator.signal(Signal::CONT);
    initiator.signal(Signal::INT);
    assert_eq!(initiator.wait().exited(0).json()["errors"], 0);
}

pub fn the_benchmark_names_the_server_that_it_lost(route: Route) {
    let cases = [
        (Peer::Relay, Disruption::Kill, "the relay closed the connection or died"),
        (Peer::Relay, Disruption::Freeze, "the relay fell silent"),
        (Peer::Target, Disruption::Kill, ": the target "),
        (Peer::Target, Disruption::Freeze, "the target fell silent"),
    ];
    let cases = cases.into_iter().filter(|&(victim, ..)| exists(victim, route));
    each_case(route.wire, cases, |(victim, disruption, message)| {
        let mut rig = Rig::new(route, Timeouts::NONE);
        let mut initiator = load(&rig.servers, &format!("--io-timeout {:?}", disruption.timeout()));
        rig.strike(victim, disruption);
        initiator.wait().exited(1).logged(message);
    });
}

pub fn a_lost_server_fails_each_step_of_set_up_and_teardown(wire: Wire) {
    let cases = [Peer::Relay, Peer::Target]
        .map(|victim| Disruption::BOTH.map(|disruption| (victim, disruption)));
    each_case(wire, cases.concat(), |(victim, disruption)| {
        // Only the victim's neighbour runs out of patience.
        let (ours, relay) = if victim == Peer::Relay { (SHORT, NEVER) } else { (PATIENCE, SHORT) };
        let mut rig = Rig::new(wire, Timeouts { relay, ..Timeouts::NONE });
        let before =
            [&rig.servers.relay, &rig.servers.target].map(|it| Holdings::at_rest(it, wire));
        let open = |rig: &Rig| rig.open(|options| options.control_timeout = ours);
        let [lending, queueing, closing] = [(); 3].map(|()| open(&rig).unwrap());
        let _traffic = Traffic::under_way(&closing);

        rig.strike(victim, disruption);
        thread::scope(|scope| {
            let steps = [
                scope.spawn(|| open(&rig).map(drop)),
                scope.spawn(|| lending.lend(1, BLOCK).map(drop)),
                scope.spawn(|| queueing.open_queue(1).map(drop)),
                scope.spawn(|| closing.close()),
            ];
            for (index, step) in steps.into_iter().enumerate() {
                match step.join().unwrap() {
                    Err(Error::Ended { peer, .. }) if peer == victim => {}
                    Err(Error::NoRelay { .. })
                        if (victim, disruption) == (Peer::Relay, Disruption::Kill) => {}
                    other => panic!("step {index} ended with {other:?}"),
                }
            }
        });

        rig.revive(victim, disruption);
        Traffic::new(&rig.servers.connect()).runs_at_full_depth();
        before[0].are_regained_by(&rig.servers.relay);
        before[1].are_regained_by(&rig.servers.target);
    });
}

pub fn an_idle_connection_outlives_many_timeouts(route: Route) {
    let timeout = SHORT / 2;
    let rig = Rig::new(route, Timeouts { relay: timeout, target: timeout });
    let mut bystander = Bystander::new(rig.connect(timeout));
    thread::sleep(4 * timeout);
    bystander.is_served();
}

pub fn the_target_frees_what_a_lost_idle_relay_held(wire: Wire) {
    each_case(wire, Disruption::BOTH, |disruption| {
        let rig = Rig::new(wire, Timeouts { target: disruption.timeout(), ..Timeouts::NONE });
        let before = Holdings::at_rest(&rig.servers.target, wire);
        let (mut relay, connection) = rig.neighbour();
        let _idle = Traffic::new(&connection);
        before.are_exceeded_by(&rig.servers.target);
        disruption.strike(&mut relay);
        before.are_regained_by(&rig.servers.target);
        // Closing the connection would wait for a frozen relay.
        drop(relay);
    });
}

/// Overwrites every block of [`Traffic`], lets `meanwhile` do its worst, and reads them back.
fn new_data_survives(connection: Connection, meanwhile: impl FnOnce()) {
    let new = vec![2; DEPTH * BLOCK];
    let mut disk = BlockingIo::new(connection, new.len());
    disk.write(0, &new).unwrap();
    meanwhile();
    assert!(disk.read(0, new.len()).unwrap() == new, "an old write landed over a newer one");
}

pub fn a_thawed_server_lands_no_old_write_over_a_new_one(route: Route) {
    // In the last case the relay gives up the control link too, and the next link is the fence.
    let cases = [(Peer::Relay, NEVER), (Peer::Target, NEVER), (Peer::Target, SHORT)];
    let cases = cases.into_iter().filter(|&(victim, _)| exists(victim, route));
    each_case(route.wire, cases, |(victim, relay)| {
        let mut rig = Rig::new(route, Timeouts { relay, ..Timeouts::NONE });
        let mut old = Traffic::new(&rig.connect(if relay == NEVER { SHORT } else { NEVER }));
        rig.strike(victim, Disruption::Freeze);
        old.fails_naming(victim, &[Kind::Write]);

        // The new connection is asked for at once, to race whatever the server does on waking.
        let options = rig.servers.relay.client_options();
        let new = thread::spawn(move || Connection::open(&options).unwrap());
        rig.revive(victim, Disruption::Freeze);
        new_data_survives(new.join().unwrap(), || {
            rig.servers.servers().into_iter().for_each(Process::comes_to_rest);
        });
    });
}

pub fn a_relay_that_was_given_up_lands_no_write(wire: Wire) {
    let mut rig = Rig::new(wire, Timeouts { target: SHORT, ..Timeouts::NONE });
    let mut old = Traffic::new(&rig.connect(SHORT));
    rig.strike(Peer::Relay, Disruption::Freeze);
    old.fails_naming(Peer::Relay, &[Kind::Write]);
    rig.servers.target.logs("dropped: it fell silent");

    let (_neighbour, new) = rig.neighbour();
    new_data_survives(new, || {
        rig.revive(Peer::Relay, Disruption::Freeze);
        rig.servers.relay.logs("waiting for the target");
        Bystander::new(rig.servers.connect());
    });
}
