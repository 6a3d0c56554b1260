//! Steps of set-up and teardown are futures that nothing wakes. A blocking call polls one until it
//! is ready, and a disk polls one between its other work.

use std::pin::{Pin, pin};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use zcstore_os::{Clock, Pacer};

/// How soon a thread that is waiting notices that another has seen the connection end.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(50);

pub fn poll_once<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

pub fn block_on<T>(clock: &dyn Clock, future: impl Future<Output = T>) -> T {
    let (mut future, start) = (pin!(future), clock.now());
    loop {
        match poll_once(future.as_mut()) {
            Poll::Ready(value) => return value,
            Poll::Pending => clock.pause(None, Pacer::back_off(clock.now() - start)),
        }
    }
}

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
