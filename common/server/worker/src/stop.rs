//! Asking a role to finish.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use zcstore_os::{Event, Waker};

/// A request to shut down, shared between whoever makes it and whoever obeys it.
#[derive(Clone, Debug)]
pub struct Stop {
    requested: Arc<AtomicBool>,
    waker: Waker,
}

impl Stop {
    /// One that has not been made yet.
    pub fn new() -> io::Result<Self> {
        Ok(Self { requested: Arc::default(), waker: Waker::new()? })
    }

    /// Makes it.
    pub fn request(&self) {
        self.requested.store(true, Ordering::Release);
        self.waker.wake();
    }

    /// Whether it has been made.
    #[inline]
    pub fn is_requested(&self) -> bool {
        self.requested.load(Ordering::Acquire)
    }

    /// Signals when it is made.
    pub fn event(&self) -> Event<'_> {
        self.waker.event()
    }
}
