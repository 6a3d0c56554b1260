//! Chooses the seeds to play, and reports one that fails.

use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;

use crate::timeline::{self, now};
use crate::wire;
use crate::world::World;

/// Plays one seed of a scenario, and returns its trace.
type Run = fn(u64) -> Vec<String>;

/// Plays the seeds that the environment asks for, or else the first `usual`.
pub fn run_chosen(usual: u64, run: Run) {
    let number = |name| std::env::var(name).ok().map(|it| it.parse::<u64>().expect(name));
    match number("ZCSTORE_SIM_SEED") {
        Some(seed) => println!("{}", run(seed).join("\n")),
        None => (0..number("ZCSTORE_SIM_SEEDS").unwrap_or(usual)).for_each(|it| _ = run(it)),
    }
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
