//! One connection of the real client library, with all that it does checked.

use std::collections::BTreeMap;
use std::sync::Arc;

use zcstore_client::{Connection, Error, Options, Queue, Request, stepped};
use zcstore_protocol::Operation;
use zcstore_transport::InitiatorChannel;

use super::expectations::{self, Stage};
use super::model::{BLOCKS, MODEL, Serial, Stamp};
use crate::faults::Process;
use crate::idle_buffer::IdleBuffer;
use crate::timeline::{Time, note, now};
use crate::volume::{BLOCK_BYTES, MAX_TRANSFER};
use crate::world::VirtualClock;
use crate::{CONTROL_TIMEOUT, IO_TIMEOUT};

pub struct Session {
    initiator: Process,
    serial: Serial,
    pub opened: Time,
    /// An `Open` can outlast a target, so only its answer ties a connection to one.
    answered: Time,
    pub has_failed: bool,
    depth: usize,
    /// When each request in flight was submitted, by its user data.
    in_flight: BTreeMap<u64, Time>,
    idle_buffers: Vec<IdleBuffer>,
    queues: Vec<Queue>,
    connection: Option<Connection>,
}

impl Session {
    pub fn open(initiator: Process, channel: Box<dyn InitiatorChannel>) -> Self {
        let mut session = Self {
            initiator,
            serial: MODEL.with_borrow_mut(|model| model.open()),
            opened: now(),
            answered: now(),
            has_failed: false,
            depth: fastrand::usize(1..=8),
            in_flight: BTreeMap::new(),
            idle_buffers: Vec::new(),
            queues: Vec::new(),
            connection: None,
        };
        note(format_args!("{:?}: opened by {initiator:?}", session.serial));
        if let Err(error) = session.set_up(channel) {
            session.fail(&error, Stage::SetUp);
        }
        session
    }

    fn set_up(&mut self, channel: Box<dyn InitiatorChannel>) -> Result<(), Error> {
        let mut options = Options::default();
        (options.io_timeout, options.control_timeout) = (IO_TIMEOUT, CONTROL_TIMEOUT);
        let clock = Arc::new(VirtualClock::new(self.initiator));
        let connection = self.connection.insert(stepped::connect(channel, clock, &options)?);
        self.answered = now();
        let queues = fastrand::usize(1..=2);
        for _ in 0..queues {
            self.idle_buffers.extend(
                connection.lend(self.depth, MAX_TRANSFER)?.into_iter().map(IdleBuffer::new),
            );
        }
        for _ in 0..queues {
            self.queues.push(connection.open_queue(self.depth)?);
        }
        Ok(())
    }

    fn fail(&mut self, error: &Error, stage: Stage) {
        if !std::mem::replace(&mut self.has_failed, true) {
            note(format_args!("{:?}: {stage:?} failed: {error}", self.serial));
            MODEL.with_borrow_mut(|model| model.end(self.serial));
            if !self.initiator.was_killed_since(self.opened) {
                expectations::check_blame(error, stage, self.opened);
            }
        }
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.in_flight.len() == self.depth * self.queues.len()
    }

    /// Submits a random request to each queue that has room.
    pub fn submit(&mut self) {
        for index in 0..self.queues.len() {
            if !self.has_failed && self.queues[index].in_flight() < self.depth {
                self.submit_to(index);
            }
        }
    }

    fn submit_to(&mut self, queue: usize) {
        let id = MODEL.with_borrow(|model| model.next_request());
        let count = fastrand::usize(1..=MAX_TRANSFER / BLOCK_BYTES);
        let first = fastrand::usize(..=BLOCKS - count);
        let (blocks, offset) = (first..first + count, (first * BLOCK_BYTES) as u64);
        let mut buffer =
            self.idle_buffers.swap_remove(fastrand::usize(..self.idle_buffers.len())).check();
        let (operation, request) = if fastrand::bool() {
            (Operation::Read, Request::read(offset, buffer))
        } else {
            for (block, bytes) in blocks.clone().zip(buffer.chunks_mut(BLOCK_BYTES)) {
                bytes.copy_from_slice(&Stamp::new(id, block).bytes());
            }
            (Operation::Write, Request::write(offset, buffer))
        };
        match self.queues[queue].submit(request.length(count * BLOCK_BYTES).user_data(id)) {
            Ok(()) => {
                MODEL.with_borrow_mut(|model| model.accept(self.serial, operation, blocks));
                self.in_flight.insert(id, now());
            }
            Err(rejected) => self.fail(&rejected.error, Stage::DataPath),
        }
    }

    pub fn poll(&mut self) {
        self.collect();
        if let Some((_, &oldest)) = self.in_flight.first_key_value() {
            expectations::check_wait(self.initiator, self.answered, oldest);
        }
    }

    fn collect(&mut self) {
        let mut completions = Vec::new();
        self.queues.iter_mut().for_each(|queue| _ = queue.poll(&mut completions));
        for completion in completions {
            MODEL.with_borrow_mut(|model| model.complete(&completion));
            self.in_flight.remove(&completion.user_data).expect("another connection's completion");
            self.idle_buffers.extend(completion.buffer.map(IdleBuffer::new));
            if let Err(error) = &completion.result {
                self.fail(error, Stage::DataPath);
            }
        }
    }

    /// Closes the connection, which must complete what is in flight.
    pub fn close(&mut self) {
        if let Some(Err(error)) = self.connection.take().map(Connection::close) {
            self.fail(&error, Stage::Teardown);
        }
        // What follows is of our own doing.
        self.has_failed = true;
        // One poll for the replies that had come, and one for the rest.
        self.collect();
        self.collect();
        assert!(self.is_idle(), "requests outlived their connection: {:?}", self.in_flight);
    }

    /// Drops the connection in any state, and returns the buffers that the application holds.
    pub fn end(mut self) -> Vec<IdleBuffer> {
        (self.queues, self.connection) = Default::default();
        note(format_args!("{:?}: dropped", self.serial));
        MODEL.with_borrow_mut(|model| model.abandon(self.serial));
        self.idle_buffers
    }
}
