//! Locking, and timing a wait for a peer.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// The longest that a thread sleeps while it waits for a peer.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// A panic on another thread leaves nothing half changed under this library's locks.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Measures a wait for a peer. Time for which this process was stopped is not held against it.
#[derive(Debug, Default)]
pub struct Stopwatch {
    waited: Duration,
    last: Option<Instant>,
}

impl Stopwatch {
    /// The time since the first call.
    pub fn waited(&mut self, now: Instant) -> Duration {
        let last = self.last.replace(now).unwrap_or(now);
        self.waited += now.saturating_duration_since(last).min(2 * CHECK_INTERVAL);
        self.waited
    }
}
