//! A server's way from a request to stop to its deadline for doing so.

use std::time::{Duration, Instant};

use zcstore_os::Event;
use zcstore_worker::Stop;

/// How long a server that is shutting down waits for its peer to close their connections.
const TIMEOUT: Duration = Duration::from_millis(1200);

/// Whether a server is shutting down, and until when it waits for its peers.
#[derive(Debug)]
pub struct Shutdown {
    stop: Stop,
    timeout: Duration,
    deadline: Option<Instant>,
}

/// What a server has to do now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShutdownStep {
    /// Stop listening, and ask the peers to finish. Poll again at this time.
    Begin(Instant),
    /// Stop waiting for them.
    Overdue,
}

impl Shutdown {
    /// One that begins when `stop` is requested.
    pub fn new(stop: Stop) -> Self {
        Self { stop, timeout: TIMEOUT, deadline: None }
    }

    /// Changes how long it will wait for the peers.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Requests it.
    pub fn request(&self) {
        self.stop.request();
    }

    /// Whether [`Self::poll`] has said to begin.
    pub fn has_begun(&self) -> bool {
        self.deadline.is_some()
    }

    /// Whether its deadline has passed.
    pub fn is_overdue(&self, now: Instant) -> bool {
        self.deadline.is_some_and(|it| now >= it)
    }

    /// Signals when it is requested.
    pub fn event(&self) -> Event<'_> {
        self.stop.event()
    }

    /// The step that is due, if any.
    pub fn poll(&mut self, now: Instant) -> Option<ShutdownStep> {
        match self.deadline {
            None if self.stop.is_requested() => {
                Some(ShutdownStep::Begin(*self.deadline.insert(now + self.timeout)))
            }
            Some(deadline) if now >= deadline => Some(ShutdownStep::Overdue),
            _ => None,
        }
    }
}
