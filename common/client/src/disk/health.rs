//! Whether one connection is still there. Its queues and the connector share this.

use std::sync::OnceLock;
use std::time::Duration;

use zcstore_os::Waker;
use zcstore_protocol::control::{Cause, Fault, Role};
use zcstore_transport as transport;

use crate::Error;
use crate::request::Serial;

const ASK_THE_RELAY: &str = "; it may be waiting for its target, so look in the relay's log";

pub struct Health {
    pub serial: Serial,
    fault: OnceLock<Fault>,
    /// A queue has found itself closed. The relay says why on the channel before it closes one.
    unexplained: OnceLock<Fault>,
    connector: Waker,
    /// The relay's work is done in this process.
    is_direct: bool,
}

impl Health {
    pub fn new(connector: Waker) -> Self {
        Self {
            serial: Serial::next(),
            fault: OnceLock::new(),
            unexplained: OnceLock::new(),
            connector,
            is_direct: false,
        }
    }

    pub fn direct(self, is_direct: bool) -> Self {
        Self { is_direct, ..self }
    }

    /// A direct client has no relay to blame.
    pub fn attribute(&self, mut fault: Fault) -> Fault {
        if self.is_direct && fault.role == Role::Relay {
            fault.role = Role::Initiator;
        }
        fault
    }

    /// The fault for an error on the channel or on a queue.
    pub fn blame(&self, error: transport::Error) -> Fault {
        match error {
            transport::Error::TimedOut(what) if self.is_direct => {
                Fault::new(Role::Target, Cause::TimedOut, what.trim_end_matches(ASK_THE_RELAY))
            }
            error => error.blame(Role::Initiator, Role::Relay),
        }
    }

    #[inline]
    pub fn is_up(&self) -> bool {
        self.fault.get().is_none()
    }

    #[inline]
    pub fn status(&self) -> Result<(), Error> {
        self.fault.get().map_or(Ok(()), |fault| Err(Error::ended(fault)))
    }

    /// Records why the connection has ended, unless that is known already, and returns the error.
    pub fn end(&self, fault: Fault) -> Error {
        let was_up = self.is_up();
        let error = Error::ended(self.fault.get_or_init(|| self.attribute(fault)));
        if was_up {
            self.wake_connector();
        }
        error
    }

    /// Ends the connection because this program has done `what`.
    pub fn give_up(&self, what: &str) -> Error {
        self.end(Fault::new(Role::Initiator, Cause::Closed, what))
    }

    /// Ends the connection over a queue's error: now, or once the connector has read the channel.
    #[cold]
    pub fn fail(&self, error: transport::Error) {
        if !matches!(error, transport::Error::Closed) {
            self.end(self.blame(error));
        } else if self.unexplained.set(self.blame(error)).is_ok() {
            self.wake_connector();
        }
    }

    /// What to end the connection with if the channel holds no better reason.
    pub fn unexplained(&self) -> Option<&Fault> {
        self.unexplained.get()
    }

    pub fn wake_connector(&self) {
        self.connector.wake();
    }
}

pub fn no_answer(timeout: Duration) -> transport::Error {
    transport::Error::TimedOut(format!("did not answer within {timeout:?}{ASK_THE_RELAY}"))
}
