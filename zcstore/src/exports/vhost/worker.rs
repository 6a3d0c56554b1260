//! The data path: one thread that polls some virtqueues and one queue of the disk.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, TryRecvError};

use zcstore_client::{Cause, Completion, Disk, DiskQueue, Error, Request, Segment, SegmentRequest};
use zcstore_os::{Event, Poller, Waker};

use super::chain::{Chain, GuestRange, Head};
use super::config::Serial;
use super::dirty_log::DirtyLog;
use super::memory::GuestMemory;
use super::request::{Command, Failure, take_command};
use super::virtqueue::{QueueIndex, Virtqueue};
use crate::exports::counters::{Counters, Recorder};
use crate::exports::polling::{DataPath, Turn};

/// Requests in flight, and their segments. More wait in the guest's rings.
const DEPTH: usize = 1024;
const SEGMENTS: usize = 4095;

/// Requests that one virtqueue starts before the others get their turn.
const BATCH: usize = 32;

/// The user data of the export's own flush. No queue has such a number.
const OWN_FLUSH: u64 = u64::MAX;

/// Something that the main thread has a worker do.
pub type Order = Box<dyn FnOnce(&mut Worker) + Send>;

/// What the front end has settled for all queues.
#[derive(Clone, Copy)]
pub struct Settings {
    pub serial: Serial,
    /// The driver knows no flush, so it takes every completed write to be safe.
    pub is_write_through: bool,
}

/// What all workers share with the main thread.
pub struct Shared {
    pub counters: Arc<Counters>,
    /// Signals that a request is being held, or that the export's own flush has ended.
    pub attention: Waker,
    /// Whether a change that finds no room is set aside rather than failed, and whether any has been.
    pub waits_for_space: bool,
    pub has_postponed: AtomicBool,
}

/// Why a worker leaves requests in their rings.
#[derive(Clone, Copy, Default)]
pub struct Holds {
    pub for_claim: bool,
    /// QEMU sends the log only after it has started the queues.
    pub for_log: bool,
}

pub struct Worker {
    orders: Receiver<Order>,
    virtqueues: Vec<Virtqueue>,
    shared: Arc<Shared>,
    holds: Holds,
    /// The main thread has been told of a request that is held.
    has_told: bool,
    log: Option<DirtyLog>,
    own_flush: Option<Sender<Result<(), Error>>>,
    /// Which of them goes first, so that a full disk queue starves none.
    first: usize,
    memory: GuestMemory,
    settings: Option<Settings>,
    disk_queue: DiskQueue,
    poller: Poller,
    chain: Chain,
    segments: Vec<Segment>,
    completions: Vec<Completion>,
    recorder: Recorder,
    /// Requests that have been answered and not yet counted.
    uncounted: u64,
}

/// What the disk hands back with a request's completion.
#[derive(Clone, Copy, zerocopy::FromBytes, zerocopy::IntoBytes)]
#[repr(C)]
struct UserData {
    queue: u16,
    head: u16,
    /// Or [`FLUSH`].
    read_bytes: u32,
}

/// No read has this length, since each has whole sectors.
const FLUSH: u32 = 1;

impl DataPath for Worker {
    /// Its work is over once the main thread hangs up.
    fn turn(&mut self) -> anyhow::Result<Option<Turn>> {
        loop {
            match self.orders.try_recv() {
                Ok(order) => order(self),
                Err(TryRecvError::Disconnected) => return Ok(None),
                Err(TryRecvError::Empty) => break,
            }
        }
        let (started, completed) = (self.start_requests(), self.finish_requests());
        let (has_worked, in_flight) = (started + completed > 0, self.disk_queue.in_flight());
        Ok(Some(Turn { has_worked, completed, in_flight, may_linger: true }))
    }

    fn sleep(&mut self) {
        self.disk_queue.arm();
        if self.disk_queue.in_flight() == DEPTH
            || self.has_told
            || self.virtqueues.iter().all(Virtqueue::arm)
        {
            self.poller.collect(true, drop);
        }
        self.virtqueues.iter().for_each(|virtqueue| virtqueue.vring.suppress_kicks());
    }
}

impl Worker {
    /// `waker` signals that there are orders.
    pub fn new(
        disk: &Disk,
        orders: Receiver<Order>,
        waker: &Waker,
        shared: Arc<Shared>,
    ) -> anyhow::Result<Self> {
        let (mut disk_queue, poller) =
            (disk.open_queue_for_segments(DEPTH, SEGMENTS)?, Poller::new()?);
        poller.watch(waker.event(), 0)?;
        poller.watch(Event::input(&disk_queue.descriptor()?), 0)?;
        Ok(Self {
            orders,
            virtqueues: Vec::new(),
            first: 0,
            memory: GuestMemory::default(),
            settings: None,
            disk_queue,
            poller,
            chain: Chain::default(),
            segments: Vec::new(),
            completions: Vec::with_capacity(DEPTH),
            recorder: Recorder::new(shared.counters.clone()),
            shared,
            holds: Holds::default(),
            has_told: false,
            log: None,
            own_flush: None,
            uncounted: 0,
        })
    }

    /// Returns how many it has taken.
    fn start_requests(&mut self) -> usize {
        if self.holds.for_claim || self.holds.for_log {
            if !self.has_told && self.has_request() {
                self.has_told = true;
                self.shared.attention.wake();
            }
            return 0;
        }
        let (mut count, queues) = (0, self.virtqueues.len());
        self.first = if self.first + 1 < queues { self.first + 1 } else { 0 };
        for position in (self.first..queues).chain(0..self.first) {
            for _ in 0..BATCH.min(DEPTH - self.disk_queue.in_flight()) {
                let virtqueue = &mut self.virtqueues[position];
                let (index, Some(head)) =
                    (virtqueue.index, virtqueue.take(&mut self.chain, &self.memory))
                else {
                    break;
                };
                if let Some(outcome) = self.start(index, head).transpose() {
                    self.answer(position, head, outcome);
                }
                count += 1;
            }
        }
        count
    }

    /// Gives the request in `chain` to the disk, or carries it out and says how many bytes that has
    /// put into its buffers.
    #[inline]
    fn start(
        &mut self,
        QueueIndex(queue): QueueIndex,
        Head(head): Head,
    ) -> Result<Option<u32>, Failure> {
        let Self { chain, memory, segments, disk_queue, .. } = self;
        let Settings { serial, is_write_through } =
            self.settings.as_ref().expect("they come with a virtqueue");
        let user_data = |read_bytes| zerocopy::transmute!(UserData { queue, head, read_bytes });
        let command = take_command(chain, memory)?;
        let request = match command {
            Command::Read { offset, length } => {
                let request =
                    SegmentRequest::read(offset, translate(&chain.writable, memory, segments)?);
                disk_queue.submit_segments(request.user_data(user_data(length)))?;
                return Ok(None);
            }
            Command::Write { offset } => {
                let request =
                    SegmentRequest::write(offset, translate(&chain.readable, memory, segments)?);
                let request = if *is_write_through { request.force_unit_access() } else { request };
                disk_queue.submit_segments(request.user_data(user_data(0)))?;
                return Ok(None);
            }
            Command::GetSerial => return store(&serial.0, &chain.writable, memory).map(Some),
            Command::Flush => Request::flush(),
            Command::Discard { offset, length } => Request::discard(offset, length),
            Command::WriteZeroes { offset, length, may_unmap: true } => {
                Request::write_zeroes(offset, length)
            }
            Command::WriteZeroes { offset, length, .. } => {
                Request::write_zeroes(offset, length).keep_allocated()
            }
        };
        let request = if *is_write_through { request.force_unit_access() } else { request };
        let kind = if command == Command::Flush { FLUSH } else { 0 };
        disk_queue.submit(request.user_data(user_data(kind))).map_err(|rejected| rejected.error)?;
        Ok(None)
    }

    /// Returns how many the disk has completed.
    fn finish_requests(&mut self) -> usize {
        let mut completions = std::mem::take(&mut self.completions);
        let count = self.disk_queue.poll(&mut completions);
        for Completion { user_data, result, .. } in completions.drain(..) {
            let UserData { queue, head, read_bytes } = zerocopy::transmute!(user_data);
            let Some(position) = self.position(QueueIndex(queue)) else {
                self.end_own_flush(result);
                continue;
            };
            match result {
                Ok(()) => self.answer(position, Head(head), Ok(read_bytes & !FLUSH)),
                Err(error) => self.on_error(position, Head(head), error, read_bytes == FLUSH),
            }
        }
        self.completions = completions;
        if self.uncounted > 0 {
            self.recorder.note_answers(std::mem::take(&mut self.uncounted));
            self.recorder.note_copies(self.disk_queue.copied());
            self.virtqueues.iter_mut().for_each(Virtqueue::publish);
        }
        count
    }

    #[cold]
    fn on_error(&mut self, position: usize, head: Head, error: Error, is_flush: bool) {
        let Self { virtqueues, chain, memory, shared, .. } = self;
        let virtqueue = &mut virtqueues[position];
        // The target does not let a flush that has failed succeed later.
        let may_wait = shared.waits_for_space && error.cause() == Cause::NoSpace && !is_flush;
        if virtqueue.is_tracked() && (may_wait || error == Error::Cancelled) {
            shared.has_postponed.fetch_or(may_wait, Relaxed);
            virtqueue.log_buffers(head, chain, memory);
            virtqueue.set_aside(head);
        } else {
            self.answer(position, head, Err(Failure::Disk(error)));
        }
    }

    #[cold]
    fn end_own_flush(&mut self, result: Result<(), Error>) {
        if let Some(outcome) = self.own_flush.take() {
            // The export may be stopping.
            let _ = outcome.send(result);
            self.shared.attention.wake();
        }
    }

    #[inline]
    fn answer(&mut self, position: usize, head: Head, outcome: Result<u32, Failure>) {
        self.virtqueues[position].log_buffers(head, &mut self.chain, &self.memory);
        if let Err(failure) = &outcome {
            self.recorder.note_failure(failure);
        }
        self.virtqueues[position].answer(head, &outcome, &self.memory);
        self.uncounted += 1;
    }

    #[inline]
    fn position(&self, index: QueueIndex) -> Option<usize> {
        self.virtqueues.iter().position(|it| it.index == index)
    }
}

/// The main thread's orders.
impl Worker {
    pub fn add(&mut self, mut virtqueue: Virtqueue, settings: Settings) -> std::io::Result<()> {
        self.poller.watch(virtqueue.kick(), 0)?;
        virtqueue.set_log(self.log.clone());
        self.virtqueues.push(virtqueue);
        (self.settings, self.recorder.has_warned, self.has_told) = (Some(settings), false, false);
        Ok(())
    }

    pub fn change_holds(&mut self, change: impl FnOnce(&mut Holds)) {
        change(&mut self.holds);
        self.has_told = false;
    }

    pub fn has_request(&self) -> bool {
        self.virtqueues.iter().any(Virtqueue::has_request)
    }

    pub fn set_log(&mut self, log: Option<DirtyLog>) {
        self.virtqueues.iter_mut().for_each(|virtqueue| virtqueue.set_log(log.clone()));
        self.log = log;
    }

    /// Returns whether there was any.
    pub fn retry_postponed(&mut self) -> bool {
        self.virtqueues.iter_mut().fold(false, |any, virtqueue| virtqueue.retry() | any)
    }

    pub fn flush(&mut self, outcome: Sender<Result<(), Error>>) {
        self.own_flush = Some(outcome);
        if let Err(rejected) = self.disk_queue.submit(Request::flush().user_data(OWN_FLUSH)) {
            self.end_own_flush(Err(rejected.error));
        }
    }

    pub fn virtqueue(&mut self, index: QueueIndex) -> Option<&mut Virtqueue> {
        self.position(index).map(|it| &mut self.virtqueues[it])
    }

    /// Sends no more of a virtqueue's requests.
    pub fn cancel(&mut self, index: QueueIndex) {
        self.disk_queue.cancel(|user_data| {
            let UserData { queue, .. } = zerocopy::transmute!(user_data);
            queue == index.0
        });
    }

    /// Takes a virtqueue away, unless it has requests in flight, or more that it can take.
    pub fn remove_if_idle(&mut self, index: QueueIndex) -> Option<Virtqueue> {
        let (position, Holds { for_claim, for_log }) = (self.position(index)?, self.holds);
        let virtqueue = &self.virtqueues[position];
        if virtqueue.in_flight() > 0 || (virtqueue.has_request() && !for_claim && !for_log) {
            return None;
        }
        let virtqueue = self.virtqueues.swap_remove(position);
        self.poller.forget(virtqueue.kick());
        Some(virtqueue)
    }

    pub fn set_memory(&mut self, memory: GuestMemory) {
        self.virtqueues.iter_mut().for_each(|it| it.vring.remap(&memory));
        self.memory = memory;
    }
}

#[inline]
fn translate<'a>(
    ranges: &[GuestRange],
    memory: &GuestMemory,
    segments: &'a mut Vec<Segment>,
) -> Result<std::vec::Drain<'a, Segment>, Failure> {
    let added = ranges.iter().try_for_each(|&it| memory.add_segments(it, segments));
    added.and(Some(segments.drain(..))).ok_or(Failure::OutsideMemory)
}

/// Stores as much of `data` as fits, and returns how much.
fn store(data: &[u8], ranges: &[GuestRange], memory: &GuestMemory) -> Result<u32, Failure> {
    let mut done = 0;
    for range in ranges {
        let end = data.len().min(done + range.length as usize);
        memory.write(range.address, &data[done..end]).ok_or(Failure::OutsideMemory)?;
        done = end;
    }
    Ok(done as u32)
}
