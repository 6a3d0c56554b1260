//! One thread's path to a disk.

mod handshake;
mod path;
mod reopening;
mod segments;
mod waiting;

use std::sync::Arc;
use std::time::Instant;

use zcstore_os::{Alarm, Linger, Pacer};
use zcstore_protocol::{Depth, Operation, Refusal};

use self::handshake::Handshake;
use self::path::DataPath;
use super::core::Core;
use super::dispatcher::{Dispatcher, PendingRequest, Port};
use super::runner::Runner;
use super::segments::Segments;
use super::session::isolate;
use crate::request::Serial;
use crate::{Buffer, Completion, Error, Geometry, MAX_DEPTH, Rejected, Request};

/// A shallow queue still sends this many parts of a long request at a time.
const MIN_PARTS: usize = 8;

/// One thread's path to a [`Disk`](crate::Disk). It is not `Send`: open it on the thread that uses it.
///
/// For an aligned request on a connection that is up, it allocates nothing and copies nothing. It
/// takes no lock either, except that a direct client takes the queue's own once for each batch.
/// Requests in flight are unordered, and every one completes exactly once.
///
/// Keep polling a queue that has requests in flight, since a write to part of a block on another
/// queue may be waiting for them. Dropping such a queue makes the disk connect again, so that they
/// cannot land at some unknown later time.
pub struct DiskQueue {
    path: PathState,
    dispatcher: Dispatcher<Buffer>,
    depth: usize,
    /// How many parts can be in flight, and in how many messages.
    parts: usize,
    messages: Depth,
    /// Requests that have failed, but whose segments the peers of `last_lost` may still reach.
    unreleased: Vec<PendingRequest<Buffer>>,
    last_lost: Serial,
    /// Empty lists, which keep their room.
    spare_lists: Vec<Segments>,
    copied: u64,
    /// As last seen. It is read again before a request is rejected for it.
    geometry: Geometry,
    connections: u64,
    /// Since when requests have been held. Only a reply clears it, so that requests do not wait for
    /// ever on connections that keep failing.
    held_since: Option<Instant>,
    /// Since when the queue has been found with nothing to do but wait.
    quiet_since: Option<Instant>,
    pacer: Pacer,
    linger: Linger,
    alarm: Option<Alarm>,
    pub(crate) empty_polls: u64,
    core: Arc<Core>,
    /// Last, because it may close the connection.
    pub(crate) runner: Arc<Runner>,
}

enum PathState {
    /// It waits for a connection, and after a refusal also for the time to ask again.
    Down(Option<(Instant, Error)>),
    /// The channel is taken for another call.
    AwaitingTurn,
    Opening(Box<DataPath>, Handshake),
    Up(Box<DataPath>),
    /// The data path is letting go of its memory. The error is why it could not be opened.
    Closing(Box<DataPath>, Option<Error>),
}

impl PathState {
    #[inline]
    fn get(&self) -> Option<&DataPath> {
        if let Self::Up(path) = self { Some(path) } else { None }
    }
}

impl DiskQueue {
    pub(crate) fn new(runner: Arc<Runner>, depth: usize, segments: usize) -> Result<Self, Error> {
        checked_depth(depth)?;
        let core = runner.core.clone();
        let parts = if core.options.reconnects() { depth.max(MIN_PARTS) } else { depth };
        Ok(Self {
            path: PathState::Down(None),
            dispatcher: Dispatcher::new(depth, parts),
            depth,
            parts,
            messages: checked_depth(parts.max(segments))?,
            unreleased: Vec::new(),
            last_lost: Serial::NONE,
            spare_lists: Vec::with_capacity(depth),
            copied: 0,
            geometry: core
                .geometry()
                .ok_or_else(|| Error::invalid("the disk has not had a connection yet"))?,
            connections: 0,
            held_since: None,
            quiet_since: None,
            pacer: Pacer::default(),
            linger: Linger::new(Linger::usual()),
            alarm: None,
            empty_polls: 0,
            core,
            runner,
        })
    }

    /// How many requests have been submitted and not yet completed, held ones included.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.dispatcher.len() + self.unreleased.len()
    }

    /// How many of the requests that have completed were copied, since they were not aligned.
    #[inline]
    pub fn copied(&self) -> u64 {
        self.copied
    }

    /// How many times this queue has been opened on a connection. It rises after a reconnect.
    #[inline]
    pub fn connections(&self) -> u64 {
        self.connections
    }

    /// Queues a request of any offset and length. It is sent by the next [`poll`](Self::poll),
    /// [`wait`](Self::wait) or [`arm`](Self::arm).
    ///
    /// It is rejected if it reaches outside the volume or its buffer, if it would change a volume
    /// that is read-only, if its buffer was not lent by this disk, or if the queue is full. With
    /// shared access, so is a write to part of a block. A discard applies only to the whole blocks
    /// in its range.
    #[inline]
    pub fn submit(&mut self, request: Request) -> Result<(), Rejected> {
        if let Err(error) = self.check(&request) {
            return Err(Rejected { error, buffer: request.buffer });
        }
        let Request { operation, offset, length, flags, buffer, user_data } = request;
        let range = offset..offset + length as u64;
        self.dispatcher.submit(PendingRequest::new(operation, range, flags, buffer, user_data));
        Ok(())
    }

    /// The same, but a request that is rejected completes with that error.
    pub(crate) fn submit_or_complete(
        &mut self,
        request: Request,
        completions: &mut Vec<Completion>,
    ) {
        let user_data = request.user_data;
        if let Err(Rejected { error, buffer }) = self.submit(request) {
            completions.push(Completion { user_data, result: Err(error), buffer });
        }
    }

    #[inline]
    fn check(&mut self, request: &Request) -> Result<(), Error> {
        if self.in_flight() >= self.depth {
            return Err(Error::QueueFull);
        }
        if let Some(buffer) = &request.buffer {
            let (length, most) = (request.length, buffer.len());
            if length > most {
                return Err(Error::Invalid(format!(
                    "length {length} is more than the {most} allowed"
                )));
            }
            let is_current =
                self.path.get().is_some_and(|path| path.health.serial == buffer.lent_to);
            if !is_current && !self.core.owns(buffer) {
                return Err(Error::invalid("the buffer was lent to another connection or disk"));
            }
        }
        self.check_range(request.operation, request.offset, request.length as u64)
    }

    #[inline]
    fn check_range(&mut self, operation: Operation, offset: u64, length: u64) -> Result<(), Error> {
        let check = |geometry: &Geometry| {
            if geometry.read_only && operation.modifies() {
                return Err(Error::refused(Refusal::ReadOnly));
            }
            geometry.check_range(offset, length)?;
            match operation {
                Operation::Flush if length > 0 => {
                    Err(Error::refused(Refusal::Length { length, min: 0, max: 0 }))
                }
                Operation::Write | Operation::WriteZeroes => {
                    self.core.options.check_write(geometry, offset, length)
                }
                _ => Ok(()),
            }
        };
        check(&self.geometry).or_else(|_| {
            self.geometry = self.core.geometry().unwrap_or(self.geometry);
            check(&self.geometry)
        })
    }

    /// Sends, then appends the completions that are ready and returns how many. Never waits.
    pub fn poll(&mut self, completions: &mut Vec<Completion>) -> usize {
        self.send();
        if let PathState::Up(path) = &mut self.path {
            let replies = path.receive(&mut self.dispatcher, self.core.state.durability());
            if replies == 0 && path.in_flight() > 0 {
                self.empty_polls += 1;
                path.watch(self.core.clock.now());
            } else if replies > 0 && path.health.is_up() {
                (self.held_since, self.quiet_since) = (None, None);
                self.linger.note(replies);
            }
            if replies > 0 || !path.health.is_up() {
                self.send();
            }
        }
        if !self.dispatcher.has_finished() && self.unreleased.is_empty() {
            return 0;
        }
        let before = completions.len();
        self.dispatcher.take_finished(|request| {
            if request.was_copied && request.operation.has_payload() {
                self.copied += 1;
            }
            if request.is_exposed && !request.segments.is_empty() {
                return self.unreleased.push(request.take());
            }
            if request.segments.0.capacity() > 0 {
                request.segments.0.clear();
                self.spare_lists.push(std::mem::take(&mut request.segments));
            }
            complete(request, &self.core, completions);
        });
        if !self.unreleased.is_empty() && !self.core.state.is_memory_reachable(Some(self.last_lost))
        {
            for mut request in self.unreleased.drain(..) {
                complete(&mut request, &self.core, completions);
            }
        }
        if self.dispatcher.is_idle() {
            (self.held_since, self.quiet_since) = (None, None);
        }
        completions.len() - before
    }

    #[inline]
    pub(crate) fn send(&mut self) {
        if self.path.get().is_none_or(|path| !path.health.is_up()) {
            self.reopen();
        }
        if let PathState::Up(path) = &mut self.path {
            path.send_ready(&mut self.dispatcher, self.core.state.durability());
        }
    }

    /// Makes every request that is submitted to this queue from now on wait for the changes that
    /// it overlaps, among those in flight whose user data `is_chosen`.
    pub fn order_before_later(&mut self, is_chosen: impl Fn(u64) -> bool) {
        self.dispatcher.order_before_later(is_chosen);
    }

    /// Sends no more of the requests whose user data `is_chosen`, not even after a reconnect. Each
    /// completes with [`Error::Cancelled`] once what was sent of it has ended. Until then it is
    /// [ordered before later ones](Self::order_before_later).
    pub fn cancel(&mut self, is_chosen: impl Fn(u64) -> bool) {
        self.dispatcher.order_before_later(&is_chosen);
        self.dispatcher.fail(&Error::Cancelled, self.path.get().map(Port::member), is_chosen);
    }
}

fn checked_depth(depth: usize) -> Result<Depth, Error> {
    Depth::new(depth).ok_or_else(|| {
        Error::Invalid(format!("depth {depth} is outside the allowed range of 1 to {MAX_DEPTH}"))
    })
}

#[inline]
fn complete(request: &mut PendingRequest<Buffer>, core: &Core, completions: &mut Vec<Completion>) {
    if request.error.is_some() || request.is_exposed {
        return completions.push(failure(request.take(), core));
    }
    let (user_data, buffer) = (request.user_data, request.buffer.take());
    completions.push(Completion { user_data, result: Ok(()), buffer });
}

#[cold]
fn failure(mut request: PendingRequest<Buffer>, core: &Core) -> Completion {
    let mut result = request.error.take().map_or(Ok(()), |error| Err(*error));
    if let Err(Error::Ended { peer, reason, cause }) = result.clone() {
        // A connection treats all that is in flight alike, whether or not it had been sent.
        if !core.options.reconnects() {
            (request.was_sent, request.buffer) = (true, None);
        }
        if request.was_sent && request.operation.modifies() {
            result = Err(Error::OutcomeUnknown { peer, reason, cause });
        }
    }
    let (skip, mut buffer) = (request.overwritten_bytes(), request.buffer);
    if request.is_exposed {
        buffer = buffer.and_then(|buffer| isolate(buffer, skip));
    }
    Completion { user_data: request.user_data, result, buffer }
}

impl Drop for DiskQueue {
    fn drop(&mut self) {
        self.shut_down();
    }
}

impl std::fmt::Debug for DiskQueue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DiskQueue").field("in_flight", &self.in_flight()).finish_non_exhaustive()
    }
}
