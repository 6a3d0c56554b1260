//! Writers of every kind that contend for one volume, which is a file or has two targets.
//!
//! `script` draws the writers and the faults. `writer` runs a Disk, `load` makes its requests, and
//! `operator` evicts and releases. `rights` checks who has the volume, and `ledger` checks the data.

mod ledger;
mod load;
mod operator;
mod rights;
mod script;
mod writer;

use std::cell::RefCell;
use std::rc::Rc;

use self::ledger::{CacheEvent, LedgerContents};
use self::operator::Operator;
use self::rights::RightsEvent;
use self::script::{Kind, Part};
use self::writer::{RebootEvent, Writer};
use crate::cluster::LockEvent;
use crate::control::RefusalEvent;
use crate::sequences::{RELAYS, TARGETS};
use crate::storage::{Storage, StoreEvent};
use crate::timeline::{self, Time, ms, now};
use crate::volume::DeviceEvent;
use crate::world::{Actor, World};
use crate::{FAULT_PERIOD, faults, seeds};

const QUICK_SEEDS: u64 = 150;
/// Those that both kinds of volume have to have.
const EVENTS: [&[&str]; 4] =
    [RightsEvent::ALL, RefusalEvent::ALL, RebootEvent::ALL, StoreEvent::ALL];

#[test]
fn one_owner_at_a_time_writes_a_file() {
    let events = [&EVENTS.concat(), CacheEvent::ALL].concat();
    seeds::run_chosen(QUICK_SEEDS, |seed| play(seed, 1), &events);
}

#[test]
fn one_owner_at_a_time_writes_a_multi_target_volume() {
    let events = [&EVENTS.concat(), LockEvent::ALL, DeviceEvent::ALL].concat();
    seeds::run_chosen(QUICK_SEEDS, |seed| play(seed, TARGETS), &events);
}

#[test]
fn a_seed_repeats() {
    seeds::check_repeatable(|seed| play(seed, 1 + seed as usize % TARGETS));
}

/// Plays one seed, and returns its trace.
fn play(seed: u64, targets: usize) -> Vec<String> {
    timeline::begin(seed);
    rights::reset();
    ledger::reset();
    let mut cast = script::draw(seed, targets);
    cast.push(Part::new(Kind::Put, Time::MAX));
    let writers = Vec::from_iter(Writer::all(&cast).into_iter().map(RefCell::new).map(Rc::new));
    let storage = Storage::new(0, LedgerContents, targets > 1);
    let operator = Rc::new(RefCell::new(Operator::new(targets, storage.clone())));
    let mut actors: Vec<Rc<RefCell<dyn Actor>>> = vec![operator.clone()];
    actors.extend(writers.iter().map(|writer| writer.clone() as _));
    let (newcomer, writers) = writers.split_last().unwrap();
    seeds::play(seed, World::new(targets, RELAYS, vec![storage], actors), |world| {
        let calm = faults::end_of_script();
        world.run_to(calm);
        world.run_until("whoever has the volume to write again", FAULT_PERIOD, || {
            writers.iter().all(|writer| writer.borrow().has_recovered(calm))
        });
        writers.iter().for_each(|writer| writer.borrow_mut().shut_down());
        world.run_until("the writers to close", FAULT_PERIOD, || {
            writers.iter().all(|writer| !writer.borrow().is_running())
        });
        // Only a claim that has been left behind may need an operator.
        if writers.iter().any(|writer| writer.borrow().may_have_claim) {
            world.run_to(now() + ms(50));
            world
                .run_until("a release", FAULT_PERIOD, || operator.borrow_mut().insist_on_release());
        }
        newcomer.borrow_mut().arrive();
        world.run_until("a newcomer to write", 2 * FAULT_PERIOD, || {
            newcomer.borrow().has_written() && !newcomer.borrow().is_running()
        });
        world.shut_down();
    })
}
