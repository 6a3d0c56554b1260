//! Virtual time, the one source of chance, and the trace of a run.
//!
//! The seams want `Send` and the roles are not, so what a run shares belongs to its thread.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;
use std::time::{Duration, Instant};

/// A moment, as the time since the run began.
pub type Time = Duration;

type Action = Box<dyn FnOnce()>;

thread_local! {
    static ORIGIN: Instant = Instant::now();
    static NOW: Cell<Time> = const { Cell::new(Time::ZERO) };
    /// Actions that are due at the same time run in the order they were scheduled.
    static SCHEDULE: RefCell<BTreeMap<Time, Vec<Action>>> = RefCell::default();
    static TRACE: RefCell<Vec<String>> = RefCell::default();
}

/// Begins a run. All its chance comes from `fastrand`'s generator for this thread.
pub fn begin(seed: u64) {
    SCHEDULE.take();
    NOW.set(Time::ZERO);
    fastrand::seed(seed);
}

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn now() -> Time {
    NOW.get()
}

/// The present, as the roles take it.
pub fn instant() -> Instant {
    ORIGIN.with(|&origin| origin + now())
}

pub fn between(range: Range<Duration>) -> Duration {
    let [start, end] = [range.start, range.end].map(|it| it.as_micros() as u64);
    Duration::from_micros(fastrand::u64(start..end.max(start + 1)))
}

pub fn up_to(most: Duration) -> Duration {
    between(Duration::ZERO..most)
}

pub fn one_in(count: u32) -> bool {
    fastrand::u32(..count) == 0
}

/// How many of `offered` a back end accepts before it says "again".
pub fn some_of(offered: usize) -> usize {
    if offered > 0 && one_in(8) { fastrand::usize(..offered) } else { offered }
}

/// Schedules what a network or a device does by itself, even while its process is frozen.
pub fn at(time: Time, action: impl FnOnce() + 'static) {
    SCHEDULE.with_borrow_mut(|schedule| schedule.entry(time).or_default().push(Box::new(action)));
}

pub fn advance(step: Duration) {
    NOW.set(now() + step);
    while let Some(actions) = SCHEDULE.with_borrow_mut(|schedule| {
        schedule.first_entry().filter(|first| *first.key() <= now()).map(|first| first.remove())
    }) {
        actions.into_iter().for_each(|action| action());
    }
}

pub fn note(what: impl Display) {
    TRACE.with_borrow_mut(|trace| trace.push(format!("{:>12.3?} {what}", now())));
}

pub fn take_trace() -> Vec<String> {
    TRACE.take()
}
