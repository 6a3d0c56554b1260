//! Waiting for a queue's completions: on its own, or in the application's event loop.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use zcstore_os::{Alarm, Pacer};
use zcstore_transport::Armed;

use super::Queue;
use crate::control::CHECK_INTERVAL;
use crate::{Completion, Error};

impl Queue {
    /// As [`poll`](Self::poll), but waits up to `timeout` for a completion if any request is in
    /// flight. It spins briefly, then yields, then sleeps.
    pub fn wait(&mut self, completions: &mut Vec<Completion>, timeout: Duration) -> usize {
        let mut start = None;
        loop {
            let count = self.poll(completions);
            if count > 0 || self.in_flight() == 0 {
                self.pacer.worked();
                return count;
            }
            let now = self.control.clock.now();
            let waited = now - *start.get_or_insert(now);
            if waited >= timeout {
                return 0;
            } else if waited < self.linger.time(now, self.slots.in_flight()) {
                self.pacer.idle();
            } else {
                self.sleep(now, waited, timeout - waited);
            }
        }
    }

    /// A descriptor for an event loop, the same at every call. After [`arm`](Self::arm), it becomes
    /// readable when [`poll`](Self::poll) should be called. Do not read from it.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>, Error> {
        let alarm = self.alarm.take().map_or_else(|| Alarm::new(self.relay.end().event()), Ok);
        Ok(Alarm::as_fd(self.alarm.insert(alarm.map_err(Error::resources)?)))
    }

    /// Call before each wait for the [`descriptor`](Self::descriptor). It sends what has been
    /// submitted. The descriptor also signals when a silent peer has to be probed, and for good
    /// once the connection has [ended](Self::status).
    pub fn arm(&mut self) {
        self.send();
        self.alarm.iter().for_each(Alarm::silence);
        let now = self.control.clock.now();
        self.check_now_and_then(now);
        let due = (self.in_flight() > 0).then(|| self.until_due(now));
        let timeout = match self.relay.arm() {
            _ if self.status().is_err() => Some(Duration::ZERO),
            Ok(Armed::Yes) => due,
            Ok(Armed::NoEvent) => {
                Some(due.map_or(CHECK_INTERVAL, |_| Pacer::back_off(Duration::ZERO)))
            }
            Ok(Armed::Busy) => Some(Duration::ZERO),
            Err(error) => {
                self.control.fail_from_queue(error);
                Some(Duration::ZERO)
            }
        };
        self.alarm.iter().for_each(|alarm| alarm.set(timeout));
    }

    /// How long requests in flight can be left alone.
    fn until_due(&self, now: Instant) -> Duration {
        self.relay.deadline().min(self.next_check).saturating_duration_since(now)
    }

    fn sleep(&mut self, now: Instant, waited: Duration, most: Duration) {
        let most = most.min(self.until_due(now));
        match self.relay.arm() {
            Ok(Armed::Busy) => {}
            Ok(Armed::Yes) => self.control.clock.pause(self.relay.end().event(), most),
            Ok(Armed::NoEvent) => self.control.clock.pause(None, most.min(Pacer::back_off(waited))),
            Err(error) => self.control.fail_from_queue(error),
        }
    }
}
