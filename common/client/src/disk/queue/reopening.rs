//! A disk queue between two data paths, and what becomes of its requests meanwhile.

use std::pin::Pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::DiskQueue;
use super::path::QueuePath;
use crate::Error;
use crate::disk::core::Phase;
use crate::disk::retry::is_loss;
use crate::disk::scheduler::Port;
use crate::polling::poll_once;

/// When to ask again for a queue that was refused.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub enum PathState {
    /// It waits for a connection, and after a refusal also for the time to ask again.
    Down(Option<(Instant, Error)>),
    Opening(Pin<Box<dyn Future<Output = Result<Box<QueuePath>, Error>>>>),
    Up(Box<QueuePath>),
    /// The old data path is letting go of its memory.
    Closing(Pin<Box<dyn Future<Output = ()>>>),
}

impl PathState {
    #[inline]
    pub fn get(&self) -> Option<&QueuePath> {
        if let Self::Up(path) = self { Some(path) } else { None }
    }
}

impl DiskQueue {
    /// Ready once the queue is open, or can only wait for a connection.
    pub(in crate::disk) fn poll_open(&mut self) -> Poll<Result<(), Error>> {
        self.send();
        match (&self.path, self.disk.core.phase()) {
            (PathState::Down(Some((_, error))), _) => Poll::Ready(Err(error.clone())),
            (_, Phase::Ended(error)) => Poll::Ready(Err(error)),
            (PathState::Opening(_) | PathState::Closing(_), _) => Poll::Pending,
            _ => Poll::Ready(Ok(())),
        }
    }

    /// Goes as far towards a working data path as is possible now.
    #[cold]
    pub(super) fn reopen(&mut self) {
        let now = self.disk.core.clock.now();
        loop {
            let (next, goes_on) = match std::mem::replace(&mut self.path, PathState::Down(None)) {
                PathState::Up(path) if path.is_spent() => (self.retire(path), true),
                PathState::Up(path) => (PathState::Up(path), false),
                PathState::Closing(mut close) => match poll_once(close.as_mut()) {
                    Poll::Ready(()) => (PathState::Down(None), true),
                    Poll::Pending => (PathState::Closing(close), false),
                },
                PathState::Down(refusal) => self.look_for_connection(refusal, now),
                PathState::Opening(mut open) => match poll_once(open.as_mut()) {
                    Poll::Ready(opened) => (self.on_opened(opened, now), true),
                    Poll::Pending => (PathState::Opening(open), false),
                },
            };
            self.path = next;
            if !goes_on {
                return;
            }
        }
    }

    fn retire(&mut self, path: Box<QueuePath>) -> PathState {
        self.disk.core.connector_waker.wake();
        self.scheduler.restart(path.member());
        self.last_lost = path.inner.control.serial;
        if let Some((alarm, event)) = self.alarm.as_ref().zip(path.inner.event()) {
            alarm.forget(event);
        }
        self.quiet_since = None;
        let mut path = path.inner;
        PathState::Closing(Box::pin(async move { path.stop().await }))
    }

    fn look_for_connection(
        &mut self,
        refusal: Option<(Instant, Error)>,
        now: Instant,
    ) -> (PathState, bool) {
        match (self.disk.core.phase(), &refusal) {
            (Phase::Connected(_), Some((retry_at, error))) if now < *retry_at => {
                self.hold(error, now)
            }
            (Phase::Connected(session), _) => {
                self.quiet_since = None;
                return (
                    PathState::Opening(Box::pin(QueuePath::open(
                        session,
                        self.slots,
                        self.messages,
                    ))),
                    true,
                );
            }
            (Phase::Connecting(obstacle), _) => obstacle.iter().for_each(|it| self.hold(it, now)),
            (Phase::Unavailable(error) | Phase::Ended(error), _) => {
                self.scheduler.fail(&error, None, |_| true);
            }
        }
        (PathState::Down(refusal.filter(|it| now < it.0)), false)
    }

    fn on_opened(&mut self, opened: Result<Box<QueuePath>, Error>, now: Instant) -> PathState {
        let watched = opened.and_then(|path| match self.alarm.as_ref().zip(path.inner.event()) {
            Some((alarm, event)) => alarm.watch(event).map_err(Error::resources).map(|()| path),
            None => Ok(path),
        });
        match watched {
            Ok(path) => {
                self.connections += 1;
                self.geometry = self.disk.geometry();
                PathState::Up(path)
            }
            Err(error) => {
                self.disk.core.connector_waker.wake();
                PathState::Down((!is_loss(&error)).then_some((now + RETRY_INTERVAL, error)))
            }
        }
    }

    /// Keeps the requests waiting for `obstacle`, unless they have waited for too long.
    fn hold(&mut self, obstacle: &Error, now: Instant) {
        if self.scheduler.is_idle() {
            return;
        }
        self.held_since.get_or_insert(now);
        if self.hold_deadline().is_some_and(|deadline| now >= deadline) {
            self.scheduler.fail(&self.disk.core.unavailable(obstacle), None, |_| true);
        }
    }

    pub(super) fn hold_deadline(&self) -> Option<Instant> {
        self.held_since?.checked_add(self.disk.core.options.reconnect_timeout)
    }
}
