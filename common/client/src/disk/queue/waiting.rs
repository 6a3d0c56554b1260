//! Waiting for a disk queue's completions: on its own, or in the application's event loop.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use zcstore_os::{Alarm, Pacer};

use super::{DiskQueue, PathState};
use crate::disk::dispatcher::Port;
use crate::{Completion, Error};

/// How often `wait` looks for a new connection.
const RECONNECT_POLL: Duration = Duration::from_millis(20);

/// How often to ask whether a lost connection's peers have let go of a request's memory.
const RELEASE_POLL: Duration = Duration::from_millis(5);

impl DiskQueue {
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
            let now = self.core.clock.now();
            let waited = now - *start.get_or_insert(now);
            if waited >= timeout {
                return 0;
            }
            let quiet = now - *self.quiet_since.get_or_insert(now);
            if self.pacer.may_poll() && quiet < self.linger.time(now, self.dispatcher.len()) {
                self.pacer.idle();
                continue;
            }
            let (due, event) =
                (self.prepare_to_sleep(now), self.path.get().and_then(|path| path.event()));
            let most = if event.is_some() {
                timeout - waited
            } else {
                RECONNECT_POLL.min(timeout - waited)
            };
            let pause = due.unwrap_or(RECONNECT_POLL).min(most);
            if !pause.is_zero() {
                self.core.clock.pause(event, pause);
            }
        }
    }

    /// A descriptor for an event loop, the same at every call and across reconnects. After
    /// [`arm`](Self::arm), it becomes readable when [`poll`](Self::poll) should be called. Do not
    /// read from it.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>, Error> {
        let create = || {
            let alarm = Alarm::new(self.path.get().and_then(|path| path.event()))?;
            alarm.watch(self.core.queue_waker.event()).map(|()| alarm)
        };
        let alarm = self.alarm.take().map_or_else(create, Ok).map_err(Error::resources)?;
        Ok(Alarm::as_fd(self.alarm.insert(alarm)))
    }

    /// Call before each wait for the [`descriptor`](Self::descriptor). It sends what has been
    /// submitted. The descriptor also signals when the disk's [status](crate::Disk::status) changes.
    pub fn arm(&mut self) {
        if let Some(alarm) = &self.alarm {
            alarm.silence();
        }
        self.send();
        let timeout = self.prepare_to_sleep(self.core.clock.now());
        let is_over = !self.core.options.reconnects() && self.path.get().is_none();
        if let Some(alarm) = &self.alarm {
            alarm.set(if is_over { Some(Duration::ZERO) } else { timeout });
        }
    }

    /// Returns how long the queue can be left alone if nothing signals.
    fn prepare_to_sleep(&mut self, now: Instant) -> Option<Duration> {
        if self.dispatcher.has_finished() {
            return Some(Duration::ZERO);
        }
        let quiet = now.saturating_duration_since(*self.quiet_since.get_or_insert(now));
        let (hold_deadline, soon) = (self.hold_deadline(), Pacer::back_off(quiet));
        let due = match &mut self.path {
            PathState::Up(path) => {
                let blocked = self.dispatcher.is_blocked(path.member()).then_some(soon);
                path.arm(now, quiet).into_iter().chain(blocked).min()
            }
            PathState::AwaitingTurn | PathState::Opening(..) | PathState::Closing(..) => Some(soon),
            PathState::Down(refusal) => {
                let retry_at = refusal.as_ref().map(|(retry_at, _)| *retry_at);
                retry_at
                    .into_iter()
                    .chain(hold_deadline)
                    .min()
                    .map(|due| due.saturating_duration_since(now))
            }
        };
        if self.dispatcher.is_idle() && self.path.get().is_some() {
            self.quiet_since = None;
        }
        due.into_iter().chain((!self.unreleased.is_empty()).then_some(RELEASE_POLL)).min()
    }
}
