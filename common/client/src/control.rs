//! A connection's calls to the relay, and the record of how it ended.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Poll;
use std::time::Duration;

use zcstore_os::{Clock, Pacer, Region};
use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{Cause, Fault, Role};
use zcstore_transport::{self as transport, InitiatorChannel, Messages};

use crate::Error;

/// How soon a thread that is waiting notices that another has seen the connection end.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Tells this process's connections apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Serial(u64);

/// What a connection and its queues share.
pub struct Control {
    pub serial: Serial,
    pub clock: Arc<dyn Clock>,
    pub timeout: Duration,
    line: Mutex<Line>,
    fault: OnceLock<Fault>,
}

/// The part that one thread at a time may use. The regions outlive the channel.
pub struct Line {
    pub channel: Box<dyn InitiatorChannel>,
    pub regions: Vec<Region>,
    pub queues_opened: usize,
}

impl Control {
    pub fn new(
        channel: Box<dyn InitiatorChannel>,
        clock: Arc<dyn Clock>,
        timeout: Duration,
    ) -> Self {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);
        Self {
            serial: Serial(NEXT_SERIAL.fetch_add(1, Ordering::Relaxed)),
            clock,
            timeout,
            line: Mutex::new(Line { channel, regions: Vec::new(), queues_opened: 0 }),
            fault: OnceLock::new(),
        }
    }

    /// The line, for a step of set-up or teardown.
    pub fn line(&self) -> Result<MutexGuard<'_, Line>, Error> {
        let line = self.line.lock().unwrap_or_else(PoisonError::into_inner);
        self.fault().map_or(Ok(line), |fault| Err(Error::ended(fault)))
    }

    /// Why the connection ended, if it has.
    #[inline]
    pub fn fault(&self) -> Option<&Fault> {
        self.fault.get()
    }

    /// Makes a call and waits for its answer, from which `expected` picks what the caller wants.
    pub fn call<T>(
        &self,
        line: &mut Line,
        call: &Call,
        expected: impl FnOnce(Answer) -> Option<T>,
    ) -> Result<T, Error> {
        line.channel.send(call).map_err(|error| self.fail(line, error))?;
        let answer = self.wait_for(line, true, |line| {
            line.channel.receive().transpose().map_or(Poll::Pending, Poll::Ready)
        })?;
        let fault = match answer {
            Answer::Ended(fault) => fault,
            answer => match expected(answer) {
                Some(value) => return Ok(value),
                None => Fault::new(
                    Role::Relay,
                    Cause::Protocol,
                    "sent an answer that does not fit the call",
                ),
            },
        };
        Err(self.end(line, fault))
    }

    /// Polls a step of opening a queue, while listening for the end of the connection.
    pub fn drive<T>(
        &self,
        line: &mut Line,
        mut step: impl FnMut() -> Poll<transport::Result<T>>,
    ) -> Result<T, Error> {
        self.wait_for(line, false, |line| {
            self.listen(line);
            step()
        })
    }

    fn wait_for<T>(
        &self,
        line: &mut Line,
        on_channel: bool,
        mut step: impl FnMut(&mut Line) -> Poll<transport::Result<T>>,
    ) -> Result<T, Error> {
        let (mut waited, mut last) = (Duration::ZERO, self.clock.now());
        loop {
            // Time for which this process was stopped is not held against the relay.
            let now = self.clock.now();
            waited += (now - std::mem::replace(&mut last, now)).min(2 * CHECK_INTERVAL);
            if let Poll::Ready(result) = step(line) {
                return result.map_err(|error| self.fail(line, error));
            }
            if let Some(fault) = self.fault() {
                return Err(self.end(line, fault.clone()));
            }
            if waited >= self.timeout {
                let reason = format!("did not answer within {:?}", self.timeout);
                return Err(self.end(line, Fault::new(Role::Relay, Cause::TimedOut, reason)));
            }
            let event = line.channel.event().filter(|_| on_channel);
            let pause = if event.is_some() { CHECK_INTERVAL } else { Pacer::back_off(waited) };
            self.clock.pause(event, pause.min(self.timeout - waited));
        }
    }

    /// Ends the connection over `error`, unless the relay has given a better reason.
    pub fn fail(&self, line: &mut Line, error: transport::Error) -> Error {
        self.listen(line);
        self.end(line, error.blame(Role::Initiator, Role::Relay))
    }

    /// As [`Self::fail`], from a queue, which does not have the line.
    pub fn fail_from_queue(&self, error: transport::Error) {
        // A relay explains itself before it closes a queue, so that is worth waiting for. For any
        // other error, recording the fault first makes the thread that has the line give it up.
        let explained = matches!(error, transport::Error::Closed);
        let blamed = error.blame(Role::Initiator, Role::Relay);
        if !explained {
            self.check();
            self.fault.get_or_init(|| blamed.clone());
        }
        let mut line = self.line.lock().unwrap_or_else(PoisonError::into_inner);
        self.listen(&mut line);
        self.end(&mut line, blamed);
    }

    /// Looks for word that the connection has ended, unless another thread is doing so.
    pub fn check(&self) {
        if let Ok(mut line) = self.line.try_lock() {
            self.listen(&mut line);
        }
    }

    /// Between calls, the relay has nothing to say but that the connection has ended.
    fn listen(&self, line: &mut Line) {
        let fault = match line.channel.receive() {
            Ok(None) => return,
            Ok(Some(Answer::Ended(fault))) => fault,
            Ok(Some(_)) => Fault::new(Role::Relay, Cause::Protocol, "sent an answer to no call"),
            Err(error) => error.blame(Role::Initiator, Role::Relay),
        };
        self.end(line, fault);
    }

    /// Records the first fault, and has the relay fence the connection.
    fn end(&self, line: &mut Line, fault: Fault) -> Error {
        // A relay that cannot be told has gone, and the target fences what it left.
        let _ = line.channel.send(&Call::Close);
        Error::ended(self.fault.get_or_init(|| fault))
    }

    /// Waits until target and relay have let go of the regions.
    pub fn close(&self) -> Result<(), Error> {
        let mut line = self.line()?;
        let closed = self.call(&mut line, &Call::Close, |it| (it == Answer::Closed).then_some(()));
        self.fault
            .get_or_init(|| Fault::new(Role::Initiator, Cause::Closed, "closed the connection"));
        closed
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        // Whoever wanted to know how it went has called `close`.
        let _ = self.close();
    }
}
