//! A connection's calls to the relay, and the record of how it ended.
//!
//! No thread holds the lock while it waits. Whichever thread looks at the channel next takes in
//! the answer, and leaves it for the caller.

mod answers;
mod channel;

use std::future::poll_fn;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Poll, ready};
use std::time::Duration;

use zcstore_os::Clock;
use zcstore_protocol::control::channel::Answer;
use zcstore_protocol::control::{Cause, Fault, Role};
use zcstore_transport::{self as transport, InitiatorChannel};

pub use self::channel::{AnswerSlot, CallError, ControlChannel};
use crate::Error;
use crate::polling::{Stopwatch, block_on, lock};

/// Tells this process's connections apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Serial(pub u64);

impl Serial {
    /// That of no connection.
    pub const NONE: Self = Self(u64::MAX);

    /// The number of its access lock. Only one connection of a disk has a lock at a time, so the
    /// numbers may repeat.
    pub fn lock_number(self) -> u32 {
        (self.0 % u64::from(u32::MAX)) as u32
    }
}

/// What a connection and its queues share.
pub struct Control {
    pub serial: Serial,
    pub clock: Arc<dyn Clock>,
    pub timeout: Duration,
    /// Whether dropping the connection or a queue may wait for a peer.
    pub may_wait: bool,
    channel: Mutex<ControlChannel>,
    fault: OnceLock<Fault>,
    /// What a queue has run into. It becomes the fault unless the relay has given a better reason.
    reported: OnceLock<Fault>,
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
            may_wait: true,
            channel: Mutex::new(ControlChannel::new(channel)),
            fault: OnceLock::new(),
            reported: OnceLock::new(),
        }
    }

    /// Why the connection ended, if it has.
    #[inline]
    pub fn fault(&self) -> Option<&Fault> {
        self.fault.get()
    }

    #[inline]
    pub fn status(&self) -> Result<(), Error> {
        self.fault().map_or(Ok(()), |fault| Err(Error::ended(fault)))
    }

    /// Takes in what the relay has sent, and then lets `act` use the channel unless it has ended.
    pub fn with_channel<T>(
        &self,
        act: impl FnOnce(&mut ControlChannel) -> Result<T, CallError>,
    ) -> Result<T, Error> {
        let mut channel = lock(&self.channel);
        self.listen(&mut channel);
        let result = self.status().and_then(|()| match act(&mut channel) {
            Ok(value) => Ok(value),
            Err(CallError::Unsent(error)) => Err(error),
            Err(CallError::Channel(error)) => {
                // The relay may have given a better reason.
                self.listen(&mut channel);
                Err(Error::ended(self.end(&mut channel, blame(error))))
            }
        });
        drop(channel);
        if self.has_report() {
            self.check();
        }
        result
    }

    /// Waits until no other call is under way, and then lets `act` use the channel.
    pub async fn when_free<T>(
        &self,
        act: impl FnOnce(&mut ControlChannel) -> Result<T, CallError>,
    ) -> Result<T, Error> {
        let mut act = Some(act);
        poll_fn(|_| {
            let acted = self.with_channel(|channel| {
                act.take_if(|_| channel.is_free()).map(|it| it(channel)).transpose()
            });
            acted.transpose().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Has `send` make a call, and waits for the answer.
    pub async fn call(
        &self,
        send: impl FnOnce(&mut ControlChannel) -> Result<AnswerSlot, CallError>,
    ) -> Result<Answer, Error> {
        self.answer(self.when_free(send).await?).await
    }

    /// Waits for an answer, which the channel has found to fit its call.
    pub async fn answer(&self, slot: AnswerSlot) -> Result<Answer, Error> {
        poll_fn(|_| {
            let status = self.with_channel(|_| Ok(()));
            match slot.get() {
                Some(Answer::Refused(fault)) => Poll::Ready(Err(Error::refused_call(fault))),
                Some(answer) => Poll::Ready(Ok(answer.clone())),
                None => status.map_or_else(|error| Poll::Ready(Err(error)), |()| Poll::Pending),
            }
        })
        .await
    }

    /// Polls a step of opening a queue, while listening for the end of the connection.
    pub async fn drive<T>(
        &self,
        mut step: impl FnMut() -> Poll<transport::Result<T>>,
    ) -> Result<T, Error> {
        let mut stopwatch = Stopwatch::default();
        poll_fn(|_| {
            let is_late = stopwatch.waited(self.clock.now()) >= self.timeout;
            self.with_channel(|_| Ok(()))?;
            let result = match step() {
                Poll::Pending if is_late => Err(answers::no_answer(self.timeout)),
                polled => ready!(polled),
            };
            Poll::Ready(result.or_else(|error| self.with_channel(|_| Err(error.into()))))
        })
        .await
    }

    /// Ends the connection over `error`, and never waits. If another thread has the channel, the
    /// fault of a relay that has closed the queue is known only once that thread has let go.
    pub fn fail(&self, error: transport::Error) {
        // A relay explains itself before it closes a queue.
        let is_explained = matches!(error, transport::Error::Closed);
        self.report(blame(error), is_explained);
    }

    /// As [`Self::fail`], because this program has done `what`.
    pub fn give_up(&self, what: &str) {
        self.report(Fault::new(Role::Initiator, Cause::Closed, what), false);
    }

    fn report(&self, fault: Fault, is_explained: bool) {
        let reported = self.reported.get_or_init(|| fault);
        fence(Ordering::SeqCst);
        self.check();
        if !is_explained {
            self.fault.get_or_init(|| reported.clone());
        }
    }

    /// Takes in what the relay has sent, unless another thread is doing so.
    pub fn check(&self) {
        while let Ok(mut channel) = self.channel.try_lock() {
            self.listen(&mut channel);
            let has_ended = channel.has_ended();
            drop(channel);
            if has_ended || !self.has_report() {
                return;
            }
        }
    }

    /// Call after letting go of the channel: a queue that found it taken has left its report to us.
    fn has_report(&self) -> bool {
        fence(Ordering::SeqCst);
        self.reported.get().is_some()
    }

    fn listen(&self, channel: &mut ControlChannel) {
        let fault = channel.listen(&*self.clock, self.timeout).err();
        if let Some(fault) = fault.or_else(|| self.reported.get().cloned()) {
            self.end(channel, fault);
        }
    }

    /// Records the first fault, and has the relay fence the connection.
    fn end(&self, channel: &mut ControlChannel, fault: Fault) -> &Fault {
        let fault = self.fault.get_or_init(|| fault);
        channel.end();
        fault
    }

    /// Ends the connection without waiting for the relay.
    pub fn abandon(&self) {
        self.end(&mut lock(&self.channel), answers::closed());
    }

    /// Waits until target and relay have let go of the regions.
    pub async fn close(&self) -> Result<(), Error> {
        self.answer(self.with_channel(ControlChannel::close)?).await.map(drop)
    }
}

fn blame(error: transport::Error) -> Fault {
    error.blame(Role::Initiator, Role::Relay)
}

impl Drop for Control {
    fn drop(&mut self) {
        if self.may_wait {
            // Whoever wanted to know how it went has called `close`.
            let _ = block_on(&*self.clock, self.close());
        }
        self.abandon();
    }
}
