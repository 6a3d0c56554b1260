//! Tells a silent peer from a slow one.
//!
//! The side that waits sends a probe after a quarter of the timeout, and gives up only when that
//! probe too has met silence. So a peer that is merely slow to finish its work is never given up,
//! and neither is a healthy one after this process was itself stopped for a while.

use std::time::{Duration, Instant};

/// Watches one peer.
#[derive(Debug)]
pub struct Watchdog {
    timeout: Duration,
    since: Instant,
    suspect: bool,
    probe_unanswered: bool,
}

/// What to do about the peer now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Nothing, until [`Watchdog::deadline`].
    Wait,
    /// Send it a probe.
    Probe,
    /// Give it up.
    Silent,
}

impl Watchdog {
    /// A watchdog that gives up a little before the peer has been silent for `timeout`.
    pub fn new(timeout: Duration, now: Instant) -> Self {
        Self { timeout, since: now, suspect: false, probe_unanswered: false }
    }

    /// The silence that this watchdog tolerates.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The peer showed life, or nothing was expected of it until now.
    #[inline]
    pub fn heard(&mut self, now: Instant) {
        self.since = now;
        self.suspect = false;
    }

    /// The peer answered the probe.
    pub fn probe_answered(&mut self, now: Instant) {
        self.probe_unanswered = false;
        self.heard(now);
    }

    /// When [`Self::judge`] will next have something to say.
    pub fn deadline(&self) -> Instant {
        // The twelfth that is left over is for waking up and reporting.
        self.since + if self.suspect { self.timeout * 2 / 3 } else { self.timeout / 4 }
    }

    /// Call after taking in all that the peer has sent. Never asks for two probes at a time.
    pub fn judge(&mut self, now: Instant) -> Verdict {
        if now < self.deadline() {
            return Verdict::Wait;
        }
        if self.suspect {
            return Verdict::Silent;
        }
        self.suspect = true;
        self.since = now;
        if std::mem::replace(&mut self.probe_unanswered, true) {
            Verdict::Wait
        } else {
            Verdict::Probe
        }
    }
}
