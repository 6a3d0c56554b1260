//! One thread's path to a disk.

mod path;
mod reopening;
mod segments;
mod waiting;

use std::time::Instant;

use zcstore_os::{Alarm, Linger, Pacer};
use zcstore_protocol::{Depth, Operation, Refusal};

use self::reopening::PathState;
use super::Disk;
use super::scheduler::{Job, Port, Scheduler};
use super::segments::Segments;
use super::session::isolate;
use crate::control::Serial;
use crate::data_path::checked_depth;
use crate::{Buffer, Completion, Error, Geometry, Rejected, Request};

/// A shallow queue still sends this many parts of a long request at a time.
const MIN_SLOTS: usize = 8;

/// One thread's path to a [`Disk`]. It is not `Send`: open it on the thread that uses it.
///
/// For an aligned request on a connection that is up, it allocates nothing, takes no lock and
/// copies nothing. Requests in flight are unordered, and every one completes exactly once.
///
/// Keep polling a queue that has requests in flight, since a write to part of a block on another
/// queue may be waiting for them. Dropping such a queue makes the disk connect again, so that they
/// cannot land at some unknown later time.
pub struct DiskQueue {
    path: PathState,
    scheduler: Scheduler<Buffer>,
    depth: usize,
    /// How many parts can be in flight, and in how many messages.
    slots: usize,
    messages: Depth,
    /// Requests that have failed, but whose segments the peers of `last_lost` may still reach.
    unreleased: Vec<Job<Buffer>>,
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
    /// Last, because it may close the connection.
    disk: Disk,
}

impl DiskQueue {
    pub(super) fn new(disk: Disk, depth: usize, segments: usize) -> Result<Self, Error> {
        checked_depth(depth)?;
        let slots = depth.max(MIN_SLOTS);
        Ok(Self {
            path: PathState::Down(None),
            scheduler: Scheduler::new(depth, slots),
            depth,
            slots,
            messages: checked_depth(slots.max(segments))?,
            unreleased: Vec::new(),
            last_lost: Serial::NONE,
            spare_lists: Vec::with_capacity(depth),
            copied: 0,
            geometry: disk.geometry(),
            connections: 0,
            held_since: None,
            quiet_since: None,
            pacer: Pacer::default(),
            linger: Linger::new(Linger::usual()),
            alarm: None,
            disk,
        })
    }

    /// How many requests have been submitted and not yet completed, held ones included.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.scheduler.len() + self.unreleased.len()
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
    /// shared access, so is a write to part of a block. A discard applies only to the whole blocks in its range.
    #[inline]
    pub fn submit(&mut self, request: Request) -> Result<(), Rejected> {
        if let Err(error) = self.check(&request) {
            return Err(Rejected { error, buffer: request.buffer });
        }
        let Request { operation, offset, length, flags, buffer, user_data } = request;
        let range = offset..offset + length as u64;
        self.scheduler.submit(Job::new(operation, range, flags, buffer, user_data));
        Ok(())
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
                self.path.get().is_some_and(|it| it.inner.control.serial == buffer.lent_to);
            if !is_current && !self.disk.core.owns(buffer) {
                return Err(Error::invalid("the buffer was not lent by this disk"));
            }
        }
        self.check_range(request.operation, request.offset, request.length as u64)
    }

    #[inline]
    fn check_range(&mut self, operation: Operation, offset: u64, length: u64) -> Result<(), Error> {
        let is_shared = self.disk.core.options.is_shared();
        check_range(operation, offset, length, &self.geometry, is_shared).or_else(|_| {
            self.geometry = self.disk.geometry();
            check_range(operation, offset, length, &self.geometry, is_shared)
        })
    }

    /// Sends, then appends the completions that are ready and returns how many. Never waits.
    pub fn poll(&mut self, completions: &mut Vec<Completion>) -> usize {
        self.send();
        if let PathState::Up(path) = &mut self.path {
            let replies = path.receive(&mut self.scheduler, self.disk.core.state.durability());
            if replies > 0 && path.is_up() {
                (self.held_since, self.quiet_since) = (None, None);
                self.linger.note(replies);
            }
            if replies > 0 || !path.is_up() {
                self.send();
            }
        }
        if !self.scheduler.has_finished() && self.unreleased.is_empty() {
            return 0;
        }
        let before = completions.len();
        for mut job in self.scheduler.take_finished() {
            self.copied += u64::from(job.was_copied && job.operation.has_payload());
            if job.is_exposed && !job.segments.is_empty() {
                self.unreleased.push(job);
                continue;
            }
            if job.segments.0.capacity() > 0 {
                job.segments.0.clear();
                self.spare_lists.push(std::mem::take(&mut job.segments));
            }
            completions.push(completion(job));
        }
        if !self.unreleased.is_empty()
            && !self.disk.core.state.is_memory_reachable(Some(self.last_lost))
        {
            completions.extend(self.unreleased.drain(..).map(completion));
        }
        if self.scheduler.is_idle() {
            (self.held_since, self.quiet_since) = (None, None);
        }
        completions.len() - before
    }

    #[inline]
    fn send(&mut self) {
        if self.path.get().is_none_or(|path| path.is_spent()) {
            self.reopen();
        }
        if let PathState::Up(path) = &mut self.path {
            path.send_ready(&mut self.scheduler, self.disk.core.state.durability());
        }
    }

    /// Makes every request that is submitted to this queue from now on wait for the changes that
    /// it overlaps, among those in flight whose user data `is_chosen`.
    pub fn order_before_later(&mut self, is_chosen: impl Fn(u64) -> bool) {
        self.scheduler.order_before_later(is_chosen);
    }

    /// Sends no more of the requests whose user data `is_chosen`, not even after a reconnect. Each
    /// completes with [`Error::Cancelled`] once what was sent of it has ended. Until then it is
    /// [ordered before later ones](Self::order_before_later).
    pub fn cancel(&mut self, is_chosen: impl Fn(u64) -> bool) {
        self.scheduler.order_before_later(&is_chosen);
        self.scheduler.fail(&Error::Cancelled, self.path.get().map(Port::member), is_chosen);
    }
}

#[inline]
fn check_range(
    operation: Operation,
    offset: u64,
    length: u64,
    geometry: &Geometry,
    is_shared: bool,
) -> Result<(), Error> {
    let size = geometry.capacity;
    let refusal = match operation {
        _ if geometry.read_only && operation.modifies() => Refusal::ReadOnly,
        Operation::Flush if length > 0 => Refusal::Length { length, min: 0, max: 0 },
        _ if offset.checked_add(length).is_none_or(|end| end > size) => {
            Refusal::Outside { what: "volume", offset, length, size }
        }
        Operation::Write | Operation::WriteZeroes
            if is_shared && !geometry.is_whole_blocks(offset, length) =>
        {
            return Err(Error::partial_block(geometry.io_alignment));
        }
        _ => return Ok(()),
    };
    Err(Error::refused(refusal))
}

#[inline]
fn completion(job: Job<Buffer>) -> Completion {
    let skip = job.overwritten_bytes();
    let result = match job.error {
        None => Ok(()),
        Some(Error::Ended { peer, reason, cause }) if job.was_sent && job.operation.modifies() => {
            Err(Error::OutcomeUnknown { peer, reason, cause })
        }
        Some(error) => Err(error),
    };
    let buffer =
        if job.is_exposed { job.buffer.and_then(|it| isolate(it, skip)) } else { job.buffer };
    Completion { user_data: job.user_data, result, buffer, unwritten: None }
}

impl Drop for DiskQueue {
    fn drop(&mut self) {
        if let PathState::Up(path) = &self.path {
            // Other queues may be waiting for what this one has reserved.
            self.scheduler.restart(path.member());
        }
        self.path = PathState::Down(None);
        self.disk.core.connector_waker.wake();
    }
}

impl std::fmt::Debug for DiskQueue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DiskQueue").field("in_flight", &self.in_flight()).finish_non_exhaustive()
    }
}
