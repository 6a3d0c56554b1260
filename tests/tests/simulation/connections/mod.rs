//! Plain connections that share one volume through one relay.
//!
//! `script` draws the faults, and `initiator` and `session` make the load. `model` checks requests
//! and data, and `expectations` checks errors and waits.

mod expectations;
mod initiator;
mod model;
mod script;
mod session;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use self::initiator::Initiator;
use self::model::{MODEL, ModelContents};
use self::session::Session;
use crate::control::Port;
use crate::faults::Process;
use crate::storage::Storage;
use crate::timeline::{self, now};
use crate::world::World;
use crate::{CONTROL_TIMEOUT, FAULT_PERIOD, seeds};

const QUICK_SEEDS: u64 = 100;
const INITIATORS: usize = 3;

#[test]
fn every_promise_holds_under_faults() {
    seeds::run_chosen(QUICK_SEEDS, run, &[]);
}

#[test]
fn a_seed_repeats() {
    seeds::check_repeatable(run);
}

#[test]
fn faults_occur_at_every_stage() {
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
    MODEL.take();
    script::draw();
    let initiators =
        Vec::from_iter((0..INITIATORS).map(|it| Rc::new(RefCell::new(Initiator::new(it)))));
    let actors = initiators.iter().map(|it| it.clone() as _).collect();
    let world = World::new(1, 1, vec![Storage::new(0, ModelContents, false)], actors);
    seeds::play(seed, world, |world| {
        world.run_script();
        serve_the_next_connection(world);
        world.run_until("every request to complete", FAULT_PERIOD, || {
            initiators.iter().all(|it| !it.borrow().is_connected())
        });
        world.shut_down();
        for initiator in &initiators {
            initiator.borrow_mut().idle_buffers.drain(..).for_each(|it| _ = it.check());
        }
    })
}

/// With every fault over, nothing excuses an error.
fn serve_the_next_connection(world: &World) {
    let newcomer = Process::Initiator(INITIATORS);
    let mut session = Session::open(newcomer, Port::Channel(0).open_channel(newcomer).unwrap());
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
    session.end().into_iter().for_each(|it| _ = it.check());
}
