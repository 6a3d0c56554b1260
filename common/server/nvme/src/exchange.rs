//! A queue whose commands are few and small: an admin queue, or any queue until it is authenticated.
//! It takes one command at a time, with its data.

use std::collections::VecDeque;

use zcstore_os::Event;
use zcstore_transport::{Error, Result};

use crate::capsule::{Capsule, Response};
use crate::command::{AUTHENTICATION_SEND, CONNECT};
use crate::connect::{self, Connect};
use crate::nqn::Nqn;
use crate::status::Status;
use crate::wire::{Completions, Delivery, Direction, Place, SCRATCH_BYTES, Wire};

/// What the wire's scratch memory is being used for.
enum Transfer {
    /// The wire has yet to accept the fetch.
    Wanted(Capsule, Place),
    Fetching(Capsule, Place),
    Delivering,
}

/// A wire, and the command that is crossing it.
pub struct Exchange {
    pub(crate) wire: Box<dyn Wire>,
    pub(crate) completions: Completions,
    transfer: Option<Transfer>,
    unsent: VecDeque<(Capsule, Response)>,
    arrived: Option<Capsule>,
}

impl Exchange {
    /// Wraps a queue that has just been accepted.
    pub fn new(wire: Box<dyn Wire>) -> Self {
        let (transfer, unsent, arrived) = Default::default();
        Self { wire, completions: Completions::new(), transfer, unsent, arrived }
    }

    /// Does whatever can be done without taking a command. Returns whether there is more to do at
    /// once, even without that.
    pub fn drive(&mut self) -> Result<bool> {
        self.wire.progress()?;
        self.advance()?;
        Ok(!self.wire.arm()?)
    }

    /// The next command, once the answers so far have left. [`Self::drive`] brings it in.
    pub fn receive(&mut self) -> Result<Option<Capsule>> {
        while self.arrived.is_none()
            && self.is_clear()
            && let Some((slot, command)) = self.wire.receive()
        {
            self.completions.note_command();
            let capsule = Capsule { slot, command, data: Vec::new() };
            let bytes = match command.fabrics_type() {
                Some(CONNECT) => connect::DATA_BYTES,
                Some(AUTHENTICATION_SEND) => command.dword(11),
                _ => 0,
            };
            let checked = match bytes {
                0 => Ok(()),
                1..=SCRATCH_BYTES => self.wire.check(slot, bytes, Direction::FromHost),
                _ => Err(Status::INVALID_FIELD),
            };
            match checked.and(command.check_unfused()) {
                Err(status) => self.respond(capsule, status.into()),
                Ok(()) if bytes == 0 => self.arrived = Some(capsule),
                Ok(()) => self.transfer = Some(Transfer::Wanted(capsule, scratch(bytes))),
            }
            self.advance()?;
        }
        Ok(self.arrived.take())
    }

    /// The first command, which has to be Connect.
    pub fn receive_connect(&mut self) -> Result<Option<(Capsule, Connect)>> {
        let Some(capsule) = self.receive()? else { return Ok(None) };
        match Connect::parse(&capsule) {
            Ok(connect) => {
                self.completions.configure(
                    connect.queue,
                    connect.entries,
                    connect.has_flow_control,
                );
                Ok(Some((capsule, connect)))
            }
            Err(refusal) => {
                self.respond(capsule, refusal);
                let why = "did not start with a valid Connect command; check its --hostnqn, and \
                           that its --nqn is one that `nvme discover` lists";
                self.advance().and(Err(Error::peer(why)))
            }
        }
    }

    /// Answers a command. [`Self::drive`] sends that.
    pub fn respond(&mut self, capsule: Capsule, response: Response) {
        self.unsent.push_back((capsule, response));
    }

    /// Whether every answer has left, and no data is on its way.
    pub fn is_clear(&self) -> bool {
        self.transfer.is_none() && self.unsent.is_empty() && !self.wire.is_sending()
    }

    /// The most data that an answer can have.
    pub fn max_transfer(&self) -> usize {
        self.wire.scratch().bytes()
    }

    /// The host whose TLS key it has proved.
    pub fn tls_host(&self) -> Option<Nqn> {
        self.wire.tls_host()
    }

    /// Signals when it should be driven. Without one, it has to be polled.
    pub fn event(&self) -> Option<Event<'_>> {
        self.wire.event()
    }

    fn advance(&mut self) -> Result<()> {
        loop {
            self.transfer = match self.transfer.take() {
                Some(Transfer::Wanted(capsule, place)) if self.wire.fetch(capsule.slot, place) => {
                    Some(Transfer::Fetching(capsule, place))
                }
                None if !self.unsent.is_empty() => self.send_next(),
                other => other,
            };
            self.wire.flush()?;
            if self.wire.reap().is_some()
                && let Some(Transfer::Fetching(mut capsule, place)) = self.transfer.take()
            {
                capsule.data = vec![0; place.bytes as usize];
                place.span(self.wire.scratch(), None).read(&mut capsule.data);
                self.arrived = Some(capsule);
            }
            if self.transfer.is_some() || self.unsent.is_empty() || self.wire.is_sending() {
                return Ok(());
            }
        }
    }

    fn send_next(&mut self) -> Option<Transfer> {
        let (capsule, response) = self.unsent.pop_front()?;
        let (slot, place) = (capsule.slot, scratch(response.data.len() as u32));
        let status = match response.data.len() {
            0 => response.status,
            bytes if bytes > self.max_transfer() => Status::INVALID_FIELD,
            _ => self
                .wire
                .check(slot, place.bytes, Direction::ToHost)
                .err()
                .unwrap_or(response.status),
        };
        let completion = self.completions.make(capsule.command.id.get(), status, response.result);
        if response.data.is_empty() || status != Status::SUCCESS {
            self.wire.complete(slot, completion);
            return None;
        }
        place.span(self.wire.scratch(), None).write(&response.data);
        if self.wire.deliver(slot, Delivery { place, completion, is_implied: false }) {
            return Some(Transfer::Delivering);
        }
        self.unsent.push_front((capsule, response));
        None
    }
}

fn scratch(bytes: u32) -> Place {
    Place { is_scratch: true, offset: 0, bytes }
}
