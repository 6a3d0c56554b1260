//! Time as a parameter, so that a role can run in a simulation.

use std::time::{Duration, Instant};

use crate::Event;

/// Tells the time, and lets it pass.
pub trait Clock: Send + Sync {
    /// The present.
    fn now(&self) -> Instant;

    /// Returns when `event` signals or `timeout` has passed, or earlier.
    fn pause(&self, event: Option<Event<'_>>, timeout: Duration);
}

/// The machine's monotonic clock.
#[derive(Clone, Copy, Debug)]
pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn pause(&self, event: Option<Event<'_>>, timeout: Duration) {
        match event {
            Some(event) => event.wait(Some(timeout)),
            None => std::thread::sleep(timeout),
        }
    }
}
