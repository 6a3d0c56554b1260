//! Chooses the seeds to play, and reports one that fails.

use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;

use crate::timeline::{self, now};
use crate::world::World;
use crate::{census, wire};

/// Plays one seed of a scenario, and returns its trace.
type Run = fn(u64) -> Vec<String>;

/// In how many seeds each kind of event has to occur.
const MIN_SEEDS: usize = 3;

/// Plays the seeds that the environment asks for, or else the first `usual`. Each of `events` has to
/// occur in some of those.
pub fn run_chosen(usual: u64, run: Run, events: &[&str]) {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    if let Some(seed) = number("ZCSTORE_SIM_SEED") {
        return println!("{}", run(seed).join("\n"));
    }
    let count = number("ZCSTORE_SIM_SEEDS").unwrap_or(usual);
    let mut seeds = BTreeMap::from_iter(events.iter().map(|&event| (event, 0)));
    for seed in 0..count {
        run(seed);
        let seen = census::take();
        seeds.iter_mut().for_each(|(&event, seeds)| *seeds += usize::from(seen.contains(event)));
    }
    println!("seeds with each kind of event: {seeds:?}");
    seeds.retain(|_, seeds| *seeds < MIN_SEEDS);
    assert!(count < usual || seeds.is_empty(), "these events occur in too few seeds: {seeds:?}");
}

pub fn check_repeatable(run: Run) {
    let traces = [0, 1, 2, 3].map(run);
    assert!(traces[0] != traces[1]);
    for (seed, trace) in traces.iter().enumerate().rev() {
        assert!(run(seed as u64) == *trace, "seed {seed} took another course");
    }
}

/// Returns the trace of `scenario`, or prints it if a check fails.
pub fn play(seed: u64, world: Rc<World>, scenario: impl FnOnce(&World)) -> Vec<String> {
    census::take();
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| scenario(&world)));
    wire::drop_unused_handles();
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
