//! Waiting for a queue's completions: on its own, or in the application's event loop.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use zcstore_os::Alarm;

use super::Queue;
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
            let now = self.path.control.clock.now();
            let waited = now - *start.get_or_insert(now);
            if waited >= timeout {
                return 0;
            } else if self.pacer.may_poll() && waited < self.linger.time(now, self.path.in_flight())
            {
                self.pacer.idle();
            } else if let Some(due) = self.path.arm(now, waited).filter(|it| !it.is_zero()) {
                self.path.control.clock.pause(self.path.event(), due.min(timeout - waited));
            }
        }
    }

    /// A descriptor for an event loop, the same at every call. After [`arm`](Self::arm), it becomes
    /// readable when [`poll`](Self::poll) should be called. Do not read from it.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>, Error> {
        let alarm = self.alarm.take().map_or_else(|| Alarm::new(self.path.event()), Ok);
        Ok(Alarm::as_fd(self.alarm.insert(alarm.map_err(Error::resources)?)))
    }

    /// Call before each wait for the [`descriptor`](Self::descriptor). It sends what has been
    /// submitted. The descriptor also signals when a silent peer has to be probed, and for good
    /// once the connection has [ended](Self::status).
    pub fn arm(&mut self) {
        self.send();
        self.alarm.iter().for_each(Alarm::silence);
        let now = self.path.control.clock.now();
        self.path.check_control(now);
        let timeout = self.path.arm(now, Duration::ZERO);
        self.alarm.iter().for_each(|alarm| alarm.set(timeout));
    }
}
