//! The real client, relay and target on one thread, in virtual time, under faults that a seed picks.
//!
//! `faults` writes a run's script and `world` plays it, on the back ends in `control`, `fabric` and
//! `disk`. `model` checks requests and data, and `verdict` checks errors and waits.

#![expect(clippy::unwrap_used, reason = "a simulation that cannot be built fails its test")]

mod census;
mod control;
mod disk;
mod fabric;
mod faults;
mod initiator;
mod model;
mod queue;
mod servers;
mod session;
mod timeline;
mod verdict;
mod wire;
mod world;

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use census::Kind;
use faults::Process;
use session::Session;
use timeline::{ms, note, now};
use world::World;

const QUICK_SEEDS: u64 = 100;
const INITIATORS: usize = 3;
const IO_TIMEOUT: Duration = ms(240);
const CONTROL_TIMEOUT: Duration = ms(600);
/// Faults and connections begin within this time.
const STORM: Duration = ms(1500);

#[test]
fn every_promise_holds_under_faults() {
    let number = |name| std::env::var(name).ok().map(|it| it.parse::<u64>().expect(name));
    match number("ZCSTORE_SIM_SEED") {
        Some(seed) => println!("{}", run(seed).join("\n")),
        None => (0..number("ZCSTORE_SIM_SEEDS").unwrap_or(QUICK_SEEDS)).for_each(|it| _ = run(it)),
    }
}

#[test]
fn a_seed_repeats() {
    let traces = [0, 1, 2, 3].map(run);
    assert!(traces[0] != traces[1]);
    for (seed, trace) in traces.iter().enumerate().rev() {
        assert!(run(seed as u64) == *trace, "seed {seed} took another course");
    }
}

#[test]
fn faults_strike_every_stage() {
    let mut unseen = Vec::new();
    for peer in ["relay", "target"] {
        unseen.push(format!("SetUp failed: the {peer}"));
        unseen.push(format!("DataPath failed: outcome unknown: the {peer} fell silent"));
        unseen.push(format!("Teardown failed: the {peer}"));
    }
    let is_covered = (0..QUICK_SEEDS).map(run).any(|trace| {
        unseen.retain(|words| !trace.iter().any(|line| line.contains(words)));
        unseen.is_empty()
    });
    assert!(is_covered, "no quick seed leads to {unseen:?}");
}

/// Plays one seed, and returns its trace.
fn run(seed: u64) -> Vec<String> {
    timeline::begin(seed);
    model::MODEL.take();
    faults::draw_script();
    wire::draw_back_end();
    let world = World::new();
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        weather_the_storm(&world);
        serve_the_next_connection(&world);
        leave_nothing_behind(&world);
    }));
    wire::discard_unclaimed();
    let trace = timeline::take_trace();
    if outcome.is_err() {
        // Its connections would try to close, and run a broken world for that.
        std::mem::forget(world);
        let events = trace.iter().filter(|line| !line.ends_with("Ok(())"));
        events.for_each(|line| println!("{line}"));
        panic!("failed at {:?}; repeat it with ZCSTORE_SIM_SEED={seed}", now());
    }
    trace
}

fn weather_the_storm(world: &World) {
    world.run_to(STORM);
    world.run_to(faults::latest(|incident| Some(incident.over())).unwrap());
    note("healed");
}

/// With every fault over, nothing excuses an error.
fn serve_the_next_connection(world: &World) {
    let newcomer = Process::Initiator(INITIATORS);
    let mut session = Session::open(newcomer, world.ports.channel.open_channel(newcomer).unwrap());
    for idle in [Duration::ZERO, CONTROL_TIMEOUT * 2] {
        world.run_to(now() + idle);
        while !session.is_full() {
            session.submit();
            assert!(!session.has_failed);
        }
        world.run_until("a full queue to complete", CONTROL_TIMEOUT * 2, || {
            session.poll();
            session.is_idle()
        });
    }
    session.close();
    session.end().into_iter().for_each(|spare| _ = spare.check());
}

fn leave_nothing_behind(world: &World) {
    let initiators = || world.initiators.iter();
    world.run_until("every request to complete", STORM, || {
        initiators().all(|it| !it.borrow().is_connected())
    });
    world.run_to(now() + ms(250));
    assert_eq!(census::live(), [Kind::LinkEnd; 2], "the servers hold more than their link");
    initiators().flat_map(|it| it.borrow_mut().spares.split_off(0)).for_each(|it| _ = it.check());

    // A server that still knew of a connection would wait for it.
    world.servers.iter().for_each(|server| server.borrow_mut().retire());
    world.run_until("the servers to exit", ms(20), || {
        world.servers.iter().all(|server| !server.borrow().is_running())
    });
}
