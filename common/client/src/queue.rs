//! A disk's queue that takes only what the volume takes as it is.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use zcstore_protocol::{Operation, Refusal};

use crate::disk::{DiskQueue, Session};
use crate::{Completion, Error, Rejected, Request};

/// One thread's path to the volume. Nothing that it does for a request allocates or takes a lock,
/// except that a direct client takes the queue's own lock once for each batch.
///
/// It is not `Send`: open it on the thread that uses it.
///
/// Dropping an idle queue closes it, without waiting for the relay. Dropping a queue with requests
/// in flight ends its whole connection, so that they cannot land at some unknown later time.
pub struct Queue {
    session: Arc<Session>,
    inner: DiskQueue,
}

impl Queue {
    pub(crate) fn new(inner: DiskQueue, session: Arc<Session>) -> Self {
        Self { session, inner }
    }

    /// How many requests have been submitted and not yet completed.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.inner.in_flight()
    }

    /// How many polls, those inside [`wait`](Self::wait) included, found requests in flight but
    /// none complete. For zcstore's own benchmark; not a stable interface.
    #[doc(hidden)]
    pub fn empty_polls(&self) -> u64 {
        self.inner.empty_polls
    }

    /// Queues a request. It is sent by the next [`send`](Self::send), [`poll`](Self::poll) or
    /// [`wait`](Self::wait).
    ///
    /// It is rejected if it does not fit the [geometry](crate::Geometry), if its buffer was not
    /// [lent](crate::Connection::lend) to this connection, if the queue is full, or if the
    /// connection has ended.
    #[inline]
    pub fn submit(&mut self, request: Request) -> Result<(), Rejected> {
        match self.check(&request) {
            Ok(()) => self.inner.submit(request),
            Err(error) => Err(Rejected { error, buffer: request.buffer }),
        }
    }

    /// Refuses what a disk would split or copy.
    #[inline]
    fn check(&self, request: &Request) -> Result<(), Error> {
        self.status()?;
        let geometry = &self.session.negotiated.geometry;
        let (length, alignment) = (request.length as u64, geometry.io_alignment);
        let max =
            if request.buffer.is_some() { geometry.max_transfer } else { geometry.max_discard };
        let is_misaligned = |value| value & u64::from(alignment - 1) != 0;
        Err(Error::refused(match request.operation {
            Operation::Flush => return Ok(()),
            _ if length == 0 || length > max.into() => {
                Refusal::Length { length, min: alignment, max }
            }
            _ if is_misaligned(length) => {
                Refusal::Misaligned { what: "length", value: length, alignment }
            }
            _ if is_misaligned(request.offset) => {
                Refusal::Misaligned { what: "volume offset", value: request.offset, alignment }
            }
            _ => return Ok(()),
        }))
    }

    /// Why the connection has ended, if that is known.
    #[inline]
    pub fn status(&self) -> Result<(), Error> {
        self.session.health.status()
    }

    /// Sends what has been submitted.
    pub fn send(&mut self) {
        self.inner.send();
    }

    /// Sends, then appends the completions that are ready and returns how many. Never waits.
    pub fn poll(&mut self, completions: &mut Vec<Completion>) -> usize {
        self.inner.runner.step();
        self.inner.poll(completions)
    }

    /// As [`poll`](Self::poll), but waits up to `timeout` for a completion if any request is in
    /// flight. It spins briefly, then yields, then sleeps.
    pub fn wait(&mut self, completions: &mut Vec<Completion>, timeout: Duration) -> usize {
        self.inner.wait(completions, timeout)
    }

    /// A descriptor for an event loop, the same at every call. After [`arm`](Self::arm), it becomes
    /// readable when [`poll`](Self::poll) should be called. Do not read from it.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>, Error> {
        self.inner.descriptor()
    }

    /// Call before each wait for the [`descriptor`](Self::descriptor). It sends what has been
    /// submitted. The descriptor also signals when a silent peer has to be probed, and for good
    /// once the connection has [ended](Self::status).
    pub fn arm(&mut self) {
        self.inner.arm();
    }

    /// Closes the queue, and waits until target and relay have closed their ends. The connection
    /// and its other queues go on. With requests in flight, it ends the connection and fails.
    pub fn close(mut self) -> Result<(), Error> {
        let closed = self.inner.shut_down().and_then(|outcome| self.inner.runner.wait(&outcome));
        closed.unwrap_or_else(|| self.status())
    }
}

impl std::fmt::Debug for Queue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Queue").field("in_flight", &self.in_flight()).finish_non_exhaustive()
    }
}
