//! The initiator's data path.

mod waiting;

use zcstore_os::{Alarm, Linger, Pacer};
use zcstore_protocol::{self as protocol, Operation, VolumeOffset};

use crate::data_path::{Command, DataPath};
use crate::polling::block_on;
use crate::{Buffer, Completion, Error, Rejected, Request, Unwritten};

/// Polls of a connection that has ended. One poll need not bring all that has arrived, and these
/// are enough for the deepest queue.
const LAST_LOOKS: usize = 64;

/// One thread's path to the volume. Nothing that it does for a request allocates or takes a lock.
/// It is not `Send`: open it on the thread that uses it.
///
/// Dropping an idle queue closes it, without waiting for the relay. Dropping a queue with requests
/// in flight ends its whole connection, so that they cannot land at some unknown later time.
pub struct Queue {
    path: DataPath<InFlight>,
    pacer: Pacer,
    linger: Linger,
    empty_polls: u64,
    alarm: Option<Alarm>,
}

pub(crate) struct InFlight {
    operation: Operation,
    user_data: u64,
    buffer: Option<Buffer>,
}

impl Queue {
    pub(crate) fn new(path: DataPath<InFlight>) -> Self {
        let linger = Linger::new(Linger::usual());
        Self { path, pacer: Pacer::default(), linger, empty_polls: 0, alarm: None }
    }

    /// How many requests have been submitted and not yet completed.
    pub fn in_flight(&self) -> usize {
        self.path.in_flight()
    }

    /// How many polls, those inside [`wait`](Self::wait) included, found requests in flight but
    /// none complete. For zcstore's own benchmark; not a stable interface.
    #[doc(hidden)]
    pub fn empty_polls(&self) -> u64 {
        self.empty_polls
    }

    /// Queues a request. It is sent by the next [`send`](Self::send), [`poll`](Self::poll) or
    /// [`wait`](Self::wait).
    ///
    /// It is rejected if it does not fit the [geometry](crate::Geometry), if its buffer was not
    /// [lent](crate::Connection::lend) to this connection, if the queue is full, or if the
    /// connection has ended.
    #[inline]
    pub fn submit(&mut self, request: Request) -> Result<(), Rejected> {
        let message = match self.message_for(&request) {
            Ok(message) => message,
            Err(error) => return Err(Rejected { error, buffer: request.buffer }),
        };
        let Request { operation, user_data, buffer, .. } = request;
        self.path.push(message, InFlight { operation, user_data, buffer });
        Ok(())
    }

    #[inline]
    fn message_for(&self, request: &Request) -> Result<protocol::Request, Error> {
        let &Request { operation, offset, length, flags, ref buffer, .. } = request;
        self.status()?;
        let most = match buffer {
            None => self.path.geometry().max_discard as usize,
            Some(it) if it.lent_to == self.path.control.serial => it.len().min(u32::MAX as usize),
            Some(_) => return Err(Error::invalid("the buffer was lent to another connection")),
        };
        if length > most {
            return Err(Error::Invalid(format!("length {length} is more than the {most} allowed")));
        }
        let (offset, data) = (VolumeOffset(offset), buffer.as_ref().map(|it| (it, 0)));
        self.path.message(Command { operation, offset, length: length as u32, flags, data })
    }

    /// Why the connection has ended, if that is known.
    #[inline]
    pub fn status(&self) -> Result<(), Error> {
        self.path.control.status()
    }

    /// Sends what has been submitted.
    pub fn send(&mut self) {
        self.path.send();
    }

    /// Sends, then appends the completions that are ready and returns how many. Never waits.
    pub fn poll(&mut self, completions: &mut Vec<Completion>) -> usize {
        let before = completions.len();
        self.send();
        if !self.collect(completions) {
            self.abandon(completions);
        } else if completions.len() == before && self.in_flight() > 0 {
            self.empty_polls += 1;
            self.path.check_timeout();
            if self.path.control.fault().is_some() {
                // Replies that were sent before the end still count.
                for _ in 0..LAST_LOOKS {
                    self.collect(completions);
                }
                self.abandon(completions);
            }
        }
        self.linger.note(completions.len() - before);
        completions.len() - before
    }

    /// Closes the queue, and waits until target and relay have closed their ends. The connection
    /// and its other queues go on. With requests in flight, it ends the connection and fails.
    pub fn close(self) -> Result<(), Error> {
        block_on(&*self.path.control.clock.clone(), self.path.close())
    }

    #[inline]
    fn collect(&mut self, completions: &mut Vec<Completion>) -> bool {
        self.path.receive(|InFlight { user_data, buffer, .. }, status| {
            let result = Error::unless_ok(status);
            completions.push(Completion { user_data, result, buffer, unwritten: None });
        })
    }

    /// Fails every request in flight. The buffers are dropped, not returned.
    fn abandon(&mut self, completions: &mut Vec<Completion>) {
        let Some(fault) = self.path.control.fault().cloned() else { return };
        completions.extend(self.path.abandon().map(|InFlight { operation, user_data, buffer }| {
            let error = match operation.modifies() {
                true => Error::outcome_unknown(&fault),
                false => Error::ended(&fault),
            };
            let unwritten =
                buffer.filter(|_| operation.modifies()).map(|it| Unwritten { piece: it.piece });
            Completion { user_data, result: Err(error), buffer: None, unwritten }
        }));
    }
}

impl std::fmt::Debug for Queue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Queue").field("in_flight", &self.in_flight()).finish_non_exhaustive()
    }
}
