//! The export's connection, through its losses and returns.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use zcstore_client::{Connection, Error, Queue, Request};
use zcstore_os::{Event, Poller, Waker};

use super::engine::{DEPTH, Engine};
use super::recovery::{Reopened, reopen};

enum State {
    Up(Box<Queue>),
    Down(Receiver<Reopened>),
    /// The volume is not as it was left, and never will be.
    Lost(&'static str),
}

pub struct Backend {
    state: State,
    connection: Arc<Connection>,
    reconnect_timeout: Duration,
    /// When requests stop being held. Only a completion clears it, not a connection that fails again.
    held_until: Option<Instant>,
    is_overdue: bool,
    waker: Waker,
    token: u64,
}

impl Backend {
    /// Whatever it has to be polled for signals `poller` as `token`, and so must `waker`.
    pub fn new(
        connection: Connection,
        reconnect_timeout: Duration,
        poller: &Poller,
        waker: Waker,
        token: u64,
    ) -> anyhow::Result<Self> {
        let state = State::Up(open_queue(&connection, poller, token)?);
        let connection = Arc::new(connection);
        Ok(Self {
            state,
            connection,
            reconnect_timeout,
            held_until: None,
            is_overdue: false,
            waker,
            token,
        })
    }

    /// Whether requests fail in place of being held.
    pub fn is_failing(&self) -> bool {
        self.is_overdue || matches!(self.state, State::Lost(_))
    }

    pub fn is_up(&self) -> bool {
        matches!(self.state, State::Up(_))
    }

    /// Returns whether anything moved.
    pub fn poll(
        &mut self,
        engine: &mut Engine,
        poller: &Poller,
        now: Instant,
    ) -> anyhow::Result<bool> {
        match &mut self.state {
            State::Up(queue) => {
                let completed = engine.poll(queue);
                match queue.status() {
                    Ok(()) if completed || engine.is_idle() => self.held_until = None,
                    Err(error) if queue.in_flight() == 0 => {
                        return self.lose(&error, now).map(|()| true);
                    }
                    _ => {}
                }
                return Ok(completed);
            }
            State::Down(attempts) => {
                if let Ok(reopened) = attempts.try_recv() {
                    return self.resume(reopened, engine, poller, now).map(|()| true);
                }
                if !self.is_overdue && self.held_until.is_some_and(|deadline| now >= deadline) {
                    log::error!(
                        "no connection after {:?}; requests fail until there is one",
                        self.reconnect_timeout
                    );
                    self.is_overdue = true;
                }
            }
            State::Lost(_) => {}
        }
        if self.is_failing() {
            engine.cancel(|_| true);
        }
        Ok(false)
    }

    fn lose(&mut self, why: &dyn std::fmt::Display, now: Instant) -> anyhow::Result<()> {
        log::warn!(
            "{why}; holding requests for up to {:?} while reconnecting",
            self.reconnect_timeout
        );
        self.held_until.get_or_insert(now + self.reconnect_timeout);
        self.state = State::Down(reopen(self.connection.clone(), self.waker.clone())?);
        Ok(())
    }

    fn resume(
        &mut self,
        (connection, continuity, pool): Reopened,
        engine: &mut Engine,
        poller: &Poller,
        now: Instant,
    ) -> anyhow::Result<()> {
        if let Some(why) = engine.durability.objection(continuity) {
            log::error!(
                "not resuming: {why}. Every request will fail; disconnect the clients, then restart the export"
            );
            self.state = State::Lost(why);
            return Ok(());
        }
        self.connection = Arc::new(connection);
        match open_queue(&self.connection, poller, self.token) {
            Ok(queue) => self.state = State::Up(queue),
            Err(error) => return self.lose(&error, now),
        }
        log::info!("reconnected");
        self.is_overdue = false;
        engine.rehouse(pool);
        Ok(())
    }

    /// Prepares to sleep, and returns when to wake even if nothing signals.
    pub fn arm(&mut self) -> Option<Instant> {
        if let State::Up(queue) = &mut self.state {
            queue.arm();
        }
        self.held_until.filter(|_| !self.is_up() && !self.is_failing())
    }

    /// Flushes what clients have left unflushed, if that takes less than `patience`.
    pub fn close(self, engine: &Engine, patience: Duration) -> anyhow::Result<()> {
        match self.state {
            State::Lost(why) => anyhow::bail!("the volume was given up: {why}"),
            _ if engine.durability.is_clean() => Ok(()),
            State::Up(mut queue) if engine.is_idle() => {
                let mut done = Vec::new();
                queue.submit(Request::flush())?;
                anyhow::ensure!(
                    queue.wait(&mut done, patience) > 0,
                    "the last flush did not finish in time"
                );
                Ok(done.into_iter().try_for_each(|completion| completion.result)?)
            }
            _ => {
                anyhow::bail!("the volume does not answer, and some changes have not been flushed")
            }
        }
    }
}

fn open_queue(connection: &Connection, poller: &Poller, token: u64) -> Result<Box<Queue>, Error> {
    let mut queue = Box::new(connection.open_queue(DEPTH)?);
    let watched = poller.watch(Event::input(&queue.descriptor()?), token);
    watched.map(|()| queue).map_err(|error| Error::Resources(error.to_string()))
}
