//! Either end of a control link, with the probes that tell a silent peer from a quiet one.

use std::marker::PhantomData;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use zcstore_os::Event;
use zcstore_protocol::control::link::{ToRelay, ToTarget};
use zcstore_protocol::{KeyName, Verdict, Watchdog};
use zcstore_transport::{Error, Link, Messages, Result, Route};

/// The messages of one direction.
pub trait LinkMessage: Serialize + DeserializeOwned + PartialEq {
    /// Asks for a sign of life.
    const PROBE: Self;
    /// Gives one.
    const ALIVE: Self;
}

impl LinkMessage for ToRelay {
    const PROBE: Self = Self::Probe;
    const ALIVE: Self = Self::Alive;
}

impl LinkMessage for ToTarget {
    const PROBE: Self = Self::Probe;
    const ALIVE: Self = Self::Alive;
}

/// The end that sends `Out` and receives `In`.
pub struct ControlLink<Out, In> {
    link: Link,
    watchdog: Watchdog,
    /// Sending failed. That is reported after what the peer has said has been read.
    failure: Option<Error>,
    messages: PhantomData<fn(Out) -> In>,
}

impl<Out: LinkMessage, In: LinkMessage> ControlLink<Out, In> {
    /// Wraps a link whose peer may be silent for `timeout`.
    pub fn new(link: Link, timeout: Duration, now: Instant) -> Self {
        let watchdog = Watchdog::new(timeout, now);
        Self { link, watchdog, failure: None, messages: PhantomData }
    }

    /// Its addresses.
    pub fn route(&self) -> Route {
        self.link.route
    }

    /// The key that the peer has proved to hold.
    pub fn key(&self) -> Option<KeyName> {
        self.link.pipe.key()
    }

    /// Refuses a peer on this machine whose user is not trusted.
    pub fn check_user(&self) -> Result<()> {
        self.link.pipe.check_user()
    }

    /// Signals when [`Self::receive`] should be called.
    pub fn event(&self) -> Option<Event<'_>> {
        self.link.pipe.event()
    }

    /// When [`Self::receive`] has to be called although nothing has come.
    pub fn deadline(&self, now: Instant) -> Instant {
        if self.failure.is_some() { now } else { self.watchdog.deadline() }
    }

    /// Sends a message. A failure moves the [deadline](Self::deadline).
    pub fn send(&mut self, message: &Out) {
        if self.failure.is_none() {
            self.failure = self.link.pipe.send(message).err();
        }
    }

    /// The next message. Probes and their answers are passed on too, and need nothing more done.
    pub fn receive(&mut self, now: Instant) -> Result<Option<In>> {
        let Some(message) = self.link.pipe.receive::<In>()? else {
            match self.watchdog.judge(now) {
                Verdict::Wait => {}
                Verdict::Probe => self.send(&Out::PROBE),
                Verdict::Silent => return Err(Error::silent(&self.watchdog)),
            }
            return self.failure.take().map_or(Ok(None), Err);
        };
        self.watchdog.heard(now);
        if message == In::PROBE {
            self.send(&Out::ALIVE);
        } else if message == In::ALIVE {
            self.watchdog.probe_answered(now);
        }
        Ok(Some(message))
    }
}
