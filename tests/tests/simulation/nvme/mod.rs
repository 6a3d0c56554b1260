//! An NVMe host with several paths to one volume: two ports of one target on a file, or two or three
//! targets of a multi-target volume.
//!
//! `host` behaves as Linux does, through `path` and `network`. `blocks` checks every write that lands.

mod blocks;
mod host;
pub mod network;
mod path;

use std::cell::RefCell;
use std::rc::Rc;

use self::blocks::Blocks;
use self::host::{Host, HostEvent, Policy};
use crate::faults::{self, Fault, Incident, Path, Process};
use crate::storage::Storage;
use crate::timeline::{self, between, ms, now, one_in};
use crate::world::{Actor, World};
use crate::{FAULT_PERIOD, seeds};

const QUICK_SEEDS: u64 = 40;

#[test]
fn no_stale_write_lands_through_two_ports() {
    seeds::run_chosen(QUICK_SEEDS, |seed| play(seed, 1), HostEvent::ALL);
}

#[test]
fn no_stale_write_lands_through_two_or_three_targets() {
    seeds::run_chosen(QUICK_SEEDS, |seed| play(seed, 2 + seed as usize % 2), HostEvent::ALL);
}

#[test]
fn a_seed_repeats() {
    seeds::check_repeatable(|seed| play(seed, 1 + seed as usize % 3));
}

/// Each path is a port and a target.
fn draw_faults(paths: &[(usize, usize)], is_multi_target: bool) {
    let incident = || {
        let (port, target) = paths[fastrand::usize(..paths.len())];
        let fault = match fastrand::u8(..10) {
            0..=3 => Fault::Cut(Path::Link(port, target)),
            4 | 5 => Fault::Freeze(Process::Target(target)),
            6 if is_multi_target => Fault::Cut(Path::Storage(target)),
            6 => Fault::Stall(0),
            7 => Fault::Kill(Process::Target(target)),
            8 => Fault::Stop(Process::Target(target)),
            _ => Fault::Kill(Process::Initiator(0)),
        };
        Incident::draw(fault, between(ms(100)..FAULT_PERIOD))
    };
    faults::set_script(std::iter::repeat_with(incident).take(fastrand::usize(3..10)).collect());
}

fn play(seed: u64, targets: usize) -> Vec<String> {
    timeline::begin(seed);
    let paths = match targets {
        1 => vec![(0, 0), (1, 0)],
        _ => Vec::from_iter((0..targets).map(|target| (0, target))),
    };
    draw_faults(&paths, targets > 1);
    let policy = if one_in(3) { Policy::Spreads } else { Policy::Sticks };
    let [owner, rival] = [(0, policy), (1, Policy::Sticks)]
        .map(|(index, policy)| Rc::new(RefCell::new(Host::new(index, &paths, policy))));
    let actors: Vec<Rc<RefCell<dyn Actor>>> = vec![owner.clone(), rival.clone()];
    let storage = Storage::new(0, Blocks::default(), targets > 1);
    seeds::play(seed, World::new(targets, 0, vec![storage], actors), |world| {
        owner.borrow_mut().start();
        world.run_until("the first write", 4 * FAULT_PERIOD, || {
            owner.borrow().has_written_since(ms(0))
        });
        rival.borrow_mut().start();
        world.run_script();

        // Longer than a controller that has lost its host can last.
        let rest = ms(1200);
        world.run_until("the host to come to rest on all its paths", 8 * FAULT_PERIOD, || {
            owner.borrow().has_been_steady_for(rest)
        });
        let calm = now();
        world.run_until("it to write", FAULT_PERIOD, || owner.borrow().has_written_since(calm));
        assert!(!rival.borrow().has_been_admitted, "a second host has been admitted");

        owner.borrow_mut().stop();
        world.run_until("it to shut down", FAULT_PERIOD, || owner.borrow().has_stopped());
        world.run_until("the other host to write", 2 * FAULT_PERIOD, || {
            rival.borrow().has_written_since(calm)
        });
        rival.borrow_mut().stop();
        world.run_until("that to shut down", FAULT_PERIOD, || rival.borrow().has_stopped());
        world.shut_down();
    })
}
