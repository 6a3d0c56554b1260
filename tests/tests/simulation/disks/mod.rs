//! Exports that hold two volumes through two relays, each with a `Disk`. The volumes are on one
//! target, or on two.
//!
//! `script` draws the faults. `export` runs a Disk, and `clients` and `requests` make its load.
//! `model` checks the data, `progress` checks the waits, and `census` records what has happened.

mod census;
mod clients;
mod contents;
mod export;
mod failover;
mod model;
mod progress;
mod requests;
mod script;

use std::cell::RefCell;
use std::rc::Rc;

use self::contents::ModelContents;
use self::export::{Export, ExportId};
use self::progress::ProgressCheck;
use crate::sequences::{RELAYS, TARGETS};
use crate::storage::Storage;
use crate::world::{Actor, World};
use crate::{FAULT_PERIOD, seeds, timeline};

const QUICK_SEEDS: u64 = 50;
const VOLUMES: usize = 2;

#[test]
fn no_acknowledged_write_is_lost_and_no_volume_delays_another() {
    seeds::run_chosen(QUICK_SEEDS, run, census::Event::ALL);
}

#[test]
fn a_seed_repeats() {
    seeds::check_repeatable(run);
}

#[test]
fn either_of_two_targets_can_be_lost() {
    seeds::run_chosen(QUICK_SEEDS / 2, run_multi_target, &[]);
}

#[test]
fn a_seed_with_two_targets_repeats() {
    seeds::check_repeatable(run_multi_target);
}

fn run(seed: u64) -> Vec<String> {
    play(seed, 1, script::draw)
}

fn run_multi_target(seed: u64) -> Vec<String> {
    play(seed, TARGETS, failover::draw)
}

/// Plays one seed, and returns its trace.
fn play(seed: u64, targets: usize, draw_script: fn()) -> Vec<String> {
    timeline::begin(seed);
    model::reset();
    census::reset();
    draw_script();
    let exports = Vec::from_iter(
        ExportId::all().map(|it| Rc::new(RefCell::new(Export::new(it, targets > 1)))),
    );
    let mut actors: Vec<Rc<RefCell<dyn Actor>>> = vec![Rc::new(RefCell::new(ProgressCheck))];
    actors.extend(exports.iter().map(|it| it.clone() as _));
    let storage = (0..VOLUMES).map(|index| Storage::new(index, ModelContents(index), targets > 1));
    seeds::play(seed, World::new(targets, RELAYS, storage.collect(), actors), |world| {
        world.run_script();
        world.run_until("every volume to be written again", FAULT_PERIOD, progress::has_recovered);
        exports.iter().for_each(|it| it.borrow_mut().shut_down());
        world.run_until("every request to complete", FAULT_PERIOD, || {
            exports.iter().all(|it| !it.borrow().is_running())
        });
        world.shut_down();
    })
}
