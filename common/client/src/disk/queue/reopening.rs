//! A disk queue between two data paths, and what becomes of its requests meanwhile.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::handshake::Handshake;
use super::path::DataPath;
use super::{DiskQueue, PathState};
use crate::Error;
use crate::disk::command::{Outcome, QueueCommand};
use crate::disk::core::Phase;
use crate::disk::dispatcher::Port;
use crate::disk::retry::is_loss;
use crate::disk::session::Session;

/// When to ask again for a queue that was refused.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Polls of a connection that has ended. One poll need not bring all that has arrived, and these
/// are enough for the deepest queue.
const LAST_LOOKS: usize = 64;

impl DiskQueue {
    /// Ready once the queue is open, or can only wait for a connection.
    pub(in crate::disk) fn poll_open(&mut self) -> Poll<Result<(), Error>> {
        self.send();
        match (&self.path, self.core.phase()) {
            (PathState::Down(Some((_, error))), _) => Poll::Ready(Err(error.clone())),
            (_, Phase::Ended(error)) => Poll::Ready(Err(error)),
            (PathState::Up(_) | PathState::Down(None), _) => Poll::Ready(Ok(())),
            _ => Poll::Pending,
        }
    }

    /// Goes as far towards a working data path as is possible now.
    #[cold]
    pub(super) fn reopen(&mut self) {
        let now = self.core.clock.now();
        let mut state = std::mem::replace(&mut self.path, PathState::Down(None));
        self.path = loop {
            match self.advance(state, now) {
                Continue(next) => state = next,
                Break(last) => break last,
            }
        };
    }

    fn advance(&mut self, state: PathState, now: Instant) -> ControlFlow<PathState, PathState> {
        match state {
            PathState::Up(path) if path.health.is_up() => Break(PathState::Up(path)),
            PathState::Up(path) => Continue(self.retire(path)),
            PathState::Closing(mut path, error) => match path.poll_stop(&self.core) {
                Poll::Pending => Break(PathState::Closing(path, error)),
                Poll::Ready(()) => {
                    path.close();
                    drop(path);
                    self.core.connector_waker.wake();
                    Continue(down(error, now))
                }
            },
            PathState::Down(refusal) => self.look_for_connection(refusal, now),
            PathState::AwaitingTurn => self.look_for_connection(None, now),
            PathState::Opening(mut path, mut handshake) => {
                match handshake.poll(&mut path, &self.core) {
                    Poll::Pending => Break(PathState::Opening(path, handshake)),
                    Poll::Ready(opened) => Continue(self.on_opened(path, opened)),
                }
            }
        }
    }

    fn retire(&mut self, mut path: Box<DataPath>) -> PathState {
        let end = path.health.status().err().filter(|_| !self.core.options.reconnects());
        if end.is_some() {
            // No request is sent again, so replies that were sent before the end still count.
            for _ in 0..LAST_LOOKS {
                path.receive(&mut self.dispatcher, self.core.state.durability());
            }
        }
        self.dispatcher.restart(path.member());
        if let Some(error) = end {
            self.dispatcher.fail(&error, None, |_| true);
        }
        self.last_lost = path.health.serial;
        if let Some((alarm, event)) = self.alarm.as_ref().zip(path.event()) {
            alarm.forget(event);
        }
        self.quiet_since = None;
        PathState::Closing(path, None)
    }

    fn look_for_connection(
        &mut self,
        refusal: Option<(Instant, Error)>,
        now: Instant,
    ) -> ControlFlow<PathState, PathState> {
        match (self.core.phase(), &refusal) {
            (Phase::Connected(_), Some((retry_at, error))) if now < *retry_at => {
                self.hold(error, now)
            }
            (Phase::Connected(session), _) => return self.plan(session, now),
            (Phase::Connecting(Some(obstacle)), _) => self.hold(&obstacle, now),
            (Phase::Connecting(None) | Phase::StandingBy(..), _) => {}
            (Phase::Unavailable(error) | Phase::Ended(error), _) => {
                self.dispatcher.fail(&error, None, |_| true);
            }
        }
        Break(PathState::Down(refusal.filter(|(retry_at, _)| now < *retry_at)))
    }

    /// It waits for the connector, which answers at once. A plan that lay about until this queue
    /// is next polled would keep the channel from all others.
    fn plan(&mut self, session: Arc<Session>, now: Instant) -> ControlFlow<PathState, PathState> {
        let outcome = session.send(|reply| QueueCommand::Plan(self.messages, reply));
        let (id, build) = match self.runner.wait(&outcome) {
            Some(Ok(Some(plan))) => plan,
            Some(Err(error)) if !is_loss(&error) => return Continue(down(Some(error), now)),
            _ => return Break(PathState::AwaitingTurn),
        };
        self.quiet_since = None;
        match build() {
            Ok(end) => {
                let path = DataPath::new(&self.core, session, id, end, self.parts, self.messages);
                Continue(PathState::Opening(Box::new(path), Handshake::default()))
            }
            Err(error) => {
                session.health.fail(error);
                Continue(down(session.health.status().err(), now))
            }
        }
    }

    fn on_opened(&mut self, path: Box<DataPath>, opened: Result<(), Error>) -> PathState {
        let watched = opened.and_then(|()| match self.alarm.as_ref().zip(path.event()) {
            Some((alarm, event)) => alarm.watch(event).map_err(Error::resources),
            None => Ok(()),
        });
        if watched.is_err() {
            return PathState::Closing(path, watched.err());
        }
        self.connections += 1;
        self.geometry = path.session.geometry();
        PathState::Up(path)
    }

    /// Stops the data path for good, and returns the outcome of telling the relay if that is needed.
    pub(crate) fn shut_down(&mut self) -> Option<Outcome<()>> {
        let mut path = match std::mem::replace(&mut self.path, PathState::Down(None)) {
            PathState::Down(_) | PathState::AwaitingTurn => return None,
            PathState::Closing(path, _) => path,
            PathState::Opening(path, _) => {
                // The relay would wait for it.
                path.health.give_up("dropped a queue that was being opened");
                path
            }
            PathState::Up(path) => {
                // Requests that nobody waits for must not land at some unknown later time.
                if path.in_flight() > 0
                    || !(self.dispatcher.is_idle() || self.core.options.reconnects())
                {
                    path.health.give_up("dropped a queue with requests in flight");
                }
                // Other queues may be waiting for what this one has reserved.
                self.dispatcher.restart(path.member());
                path
            }
        };
        if path.poll_stop(&self.core).is_pending() && self.runner.may_wait {
            self.runner.poll_until(|| path.poll_stop(&self.core));
        }
        let outcome = path.close();
        drop(path);
        self.core.connector_waker.wake();
        self.runner.step();
        outcome
    }

    /// Keeps the requests waiting for `obstacle`, unless they have waited for too long.
    fn hold(&mut self, obstacle: &Error, now: Instant) {
        if self.dispatcher.is_idle() {
            return;
        }
        self.held_since.get_or_insert(now);
        if self.hold_deadline().is_some_and(|deadline| now >= deadline) {
            self.dispatcher.fail(&self.core.unavailable(obstacle), None, |_| true);
        }
    }

    pub(super) fn hold_deadline(&self) -> Option<Instant> {
        self.held_since?.checked_add(self.core.options.reconnect_timeout)
    }
}

/// The state after a data path has ended or could not be opened.
fn down(error: Option<Error>, now: Instant) -> PathState {
    PathState::Down(
        error.filter(|error| !is_loss(error)).map(|error| (now + RETRY_INTERVAL, error)),
    )
}
