//! One descriptor that stands for an event and a timeout, for somebody else's event loop.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::{Doing, Event, Poller};

/// Becomes readable when its event signals or its time is up, and stays so until it is silenced.
#[derive(Debug)]
pub struct Alarm {
    poller: Poller,
    timer: OwnedFd,
}

impl Alarm {
    /// One whose timer is not running.
    pub fn new(event: Option<Event<'_>>) -> io::Result<Self> {
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
        let alarm = Self { poller: Poller::new()?, timer: timer.doing("create a timer")? };
        for event in event.into_iter().chain([Event::input(&alarm.timer)]) {
            alarm.watch(event)?;
        }
        Ok(alarm)
    }

    /// Has `event` signal it too.
    pub fn watch(&self, event: Event<'_>) -> io::Result<()> {
        self.poller.watch(event, 0)
    }

    /// Undoes [`Self::watch`].
    pub fn forget(&self, event: Event<'_>) {
        self.poller.forget(event);
    }

    /// Forgets what has signalled so far.
    pub fn silence(&self) {
        self.poller.collect(false, drop);
    }

    /// Starts the timer anew, or stops it.
    pub fn set(&self, timeout: Option<Duration>) {
        // Zero would stop it.
        let value = timeout.and_then(|it| it.max(Duration::from_nanos(1)).try_into().ok());
        let once =
            Itimerspec { it_interval: Timespec::default(), it_value: value.unwrap_or_default() };
        // It fails only for a time that is out of range.
        let _ = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.event().fd
    }
}
