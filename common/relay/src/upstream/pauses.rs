//! Notices that the relay has itself been stopped, from the gaps between its polls of a link.

use std::time::{Duration, Instant};

pub struct PauseDetector {
    next_poll: Instant,
    /// Until then, the latest pause explains a timeout at the target.
    explains_until: Option<Instant>,
}

impl PauseDetector {
    pub fn new(now: Instant) -> Self {
        Self { next_poll: now, explains_until: None }
    }

    /// When the link has to be polled at the latest.
    pub fn next_poll(&self) -> Instant {
        self.next_poll
    }

    /// A gap of half the link's `timeout` is a pause. The target tolerates any shorter one.
    pub fn note_poll(&mut self, now: Instant, timeout: Duration) {
        if now > self.next_poll + timeout / 4 {
            // News that comes later than this has been held up by the path.
            self.explains_until = Some(now + timeout / 20);
        }
        self.next_poll = now + timeout / 4;
    }

    pub fn was_paused(&self, now: Instant) -> bool {
        self.explains_until.is_some_and(|until| now < until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_gap_counts_as_a_pause_for_a_moment() {
        let (start, timeout) = (Instant::now(), Duration::from_secs(40));
        let mut detector = PauseDetector::new(start);
        let pauses = [0, 10, 30, 51, 52, 53].map(|seconds| {
            let now = start + Duration::from_secs(seconds);
            detector.note_poll(now, timeout);
            detector.was_paused(now)
        });
        assert_eq!(pauses, [false, false, false, true, true, false]);
    }
}
