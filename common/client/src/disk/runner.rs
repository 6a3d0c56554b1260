//! Runs a disk's connector, and carries commands to it. It ends with the disk's last handle or queue.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, TryRecvError};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::thread::JoinHandle;

use zcstore_os::{Pacer, Poller, spawn_thread};

use super::applicant::Applicant;
use super::command::{Command, Outcome, Parting, Reply};
use super::connector::Connector;
use super::core::{Core, Phase};
use crate::Error;
use crate::dial::Dialer;
use crate::request::Serial;
use crate::sync::lock;

pub struct Runner {
    pub core: Arc<Core>,
    /// Whether dropping the disk or a queue may wait for a peer.
    pub may_wait: bool,
    commands: mpsc::Sender<Command>,
    place: Place,
}

/// Where the connector runs.
enum Place {
    Thread(Option<JoinHandle<()>>, Arc<AtomicBool>),
    /// In [`Runner::step`], for the simulator.
    Caller(Box<Mutex<Connector>>),
}

impl Runner {
    /// Returns once the disk has its first connection. The connector then gets a thread of its own.
    pub fn start(core: Arc<Core>, dialer: Dialer, applicant: Applicant) -> Result<Self, Error> {
        let (commands, inbox) = mpsc::channel();
        let mut connector = Connector::new(core.clone(), dialer, applicant, inbox);
        let poller = Poller::new().map_err(Error::resources)?;
        poller.watch(core.connector_waker.event(), 0).map_err(Error::resources)?;
        let mut watched = Serial::NONE;
        let mut run_while = move |goes_on: &dyn Fn(&Connector) -> bool| loop {
            poller.collect(false, drop);
            connector.step();
            if !goes_on(&connector) {
                return;
            }
            let is_watched = connector.event().is_some_and(|(serial, event)| {
                if serial != watched && poller.watch(event, 0).is_ok() {
                    watched = serial;
                }
                serial == watched
            });
            poller.event().wait(connector.sleep_time(is_watched));
        };
        run_while(&Connector::is_opening);
        if let (Phase::Ended(error), None) = (core.phase(), core.geometry()) {
            return Err(error);
        }
        let should_stop = Arc::new(AtomicBool::new(false));
        let flag = should_stop.clone();
        let run = move || run_while(&|_| !flag.load(Ordering::Acquire));
        let thread = spawn_thread("connector", run).map_err(Error::resources)?;
        Ok(Self { core, may_wait: true, commands, place: Place::Thread(Some(thread), should_stop) })
    }

    /// One that starts no thread.
    pub fn stepped(core: Arc<Core>, dialer: Dialer, applicant: Applicant, may_wait: bool) -> Self {
        let (commands, inbox) = mpsc::channel();
        let connector = Connector::new(core.clone(), dialer, applicant, inbox);
        Self { core, may_wait, commands, place: Place::Caller(Box::new(connector.into())) }
    }

    /// Steps the connector, unless it has a thread.
    #[inline]
    pub fn step(&self) {
        if let Place::Caller(connector) = &self.place {
            lock(connector).step();
        }
    }

    pub fn send<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Outcome<T> {
        let (reply, outcome) = Reply::new();
        // If the connector's thread has died, the outcome says so.
        let _ = self.commands.send(command(reply));
        self.core.connector_waker.wake();
        outcome
    }

    /// Has the connector carry out a command, and waits for that.
    pub fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Result<T, Error> {
        self.wait(&self.send(command)).unwrap_or_else(|| Err(self.core.closed()))
    }

    /// `None` if the reply has been dropped.
    pub fn wait<T>(&self, outcome: &Outcome<T>) -> Option<Result<T, Error>> {
        match self.place {
            Place::Thread(..) => outcome.recv().ok(),
            Place::Caller(_) => self.poll_until(|| poll_outcome(outcome)),
        }
    }

    /// Waits for something that gives no signal, such as a step of opening a queue.
    pub fn poll_until<T>(&self, mut poll: impl FnMut() -> Poll<T>) -> T {
        let (clock, start) = (&self.core.clock, self.core.clock.now());
        loop {
            self.step();
            match poll() {
                Poll::Ready(value) => return value,
                Poll::Pending => clock.pause(None, Pacer::back_off(clock.now() - start)),
            }
        }
    }
}

/// Ready with `None` if the reply has been dropped.
pub fn poll_outcome<T>(outcome: &Outcome<T>) -> Poll<Option<Result<T, Error>>> {
    match outcome.try_recv() {
        Err(TryRecvError::Empty) => Poll::Pending,
        received => Poll::Ready(received.ok()),
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        if self.may_wait {
            // Whoever wanted to know how it went has called `close`.
            let _ = self.ask(|reply| Command::Close { parting: Parting::ClaimAndState, reply });
        }
        if let Place::Thread(thread, should_stop) = &mut self.place {
            should_stop.store(true, Ordering::Release);
            self.core.connector_waker.wake();
            // A panic there has been printed already.
            let _ = thread.take().map(JoinHandle::join);
        }
    }
}
