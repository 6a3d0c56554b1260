//! One worker's loop: keep the queue full, and account for what comes back.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use zcstore_client::{Buffer, Completion, Error, Queue, Request};
use zcstore_os::host;
use zcstore_worker::Stop;

use crate::checker::Checker;
use crate::expected::Expected;
use crate::flags::Mix;
use crate::history::WriteHistory;
use crate::pattern::{Access, Direction, Pattern};
use crate::progress::Counter;
use crate::schedule::{Schedule, Turn};
use crate::tally::Tally;
use crate::workload::Workload;

/// The longest that a worker goes without looking whether it should stop.
const LOOK_UP_INTERVAL: Duration = Duration::from_millis(50);

/// How long requests in flight get after Ctrl-C.
const DRAIN_TIME: Duration = Duration::from_secs(1);

/// A sleep ends about this late, so the last part of a wait for a due time is spent yielding.
const SLEEP_SLACK: Duration = Duration::from_micros(150);

/// What the workers of a run share.
pub struct SharedRun<'a> {
    pub workload: &'a Workload,
    /// Set for a validity strategy.
    pub expected: Option<&'a Expected>,
    pub interrupt: &'a Stop,
    /// A worker has met an error, which ends the run.
    pub failed: AtomicBool,
}

#[derive(Clone, Copy)]
struct Pending {
    access: Access,
    /// When its latency starts, if it is measured.
    since: Option<Instant>,
}

pub struct Driver<'a> {
    run_state: &'a SharedRun<'a>,
    queue: Queue,
    pattern: Pattern,
    checker: Checker<'a>,
    /// Each buffer keeps its index, which is its requests' user data.
    idle: VecDeque<(usize, Buffer)>,
    pending: Vec<Option<Pending>>,
    completions: Vec<Completion>,
    interrupted_at: Option<Instant>,
    tally: Tally,
}

impl<'a> Driver<'a> {
    pub fn new(
        run_state: &'a SharedRun<'a>,
        worker: usize,
        queue: Queue,
        buffers: Vec<Buffer>,
    ) -> Self {
        let workload = run_state.workload;
        let count = buffers.len();
        let mut idle: VecDeque<_> = buffers.into_iter().enumerate().collect();
        // Random bytes, so that nothing below can take a short cut over zeros.
        idle.iter_mut().for_each(|(_, buffer)| fastrand::fill(buffer));
        Self {
            run_state,
            queue,
            pattern: Pattern::new(workload, worker),
            checker: Checker::new(workload, run_state.expected, worker),
            idle,
            pending: vec![None; count],
            completions: Vec::with_capacity(workload.queue_depth),
            interrupted_at: None,
            tally: Tally::default(),
        }
    }

    pub fn run(mut self, mut schedule: Schedule, progress: &Counter) -> Tally {
        let mut cpu_at_start = None;
        let mut now = Instant::now();
        loop {
            if now >= schedule.measure_from() && cpu_at_start.is_none() {
                cpu_at_start = Some(host::thread_cpu_time());
                schedule.end_warm_up();
                (self.tally.hits, self.tally.misses) = (0, 0);
            }
            let turn =
                if self.must_stop(now) { Turn::Finished } else { self.issue(&mut schedule, now) };
            match (turn, self.queue.in_flight()) {
                (Turn::Finished, 0) => break,
                (Turn::NotBefore(due), 0) => pause(due - now),
                (Turn::NotBefore(due), _) => self.collect(LOOK_UP_INTERVAL.min(due - now)),
                _ if self.gives_up(now) => break,
                _ => self.collect(LOOK_UP_INTERVAL),
            }
            progress.set(self.tally.reads.count() + self.tally.writes.count());
            now = Instant::now();
        }
        self.tally.elapsed = now.saturating_duration_since(schedule.measure_from());
        self.tally.cpu_time =
            cpu_at_start.map_or(Duration::ZERO, |it| host::thread_cpu_time() - it);
        self.read_back();
        self.tally
    }

    /// Submits all that the schedule and the buffers allow. Returns the first turn not taken.
    fn issue(&mut self, schedule: &mut Schedule, now: Instant) -> Turn {
        let mut unsent = 0;
        loop {
            let turn = schedule.turn(now);
            let Turn::Go { since, measured } = turn else { return turn };
            if !self.has_room() || self.checker.history().is_some_and(|it| !it.has_idle_block()) {
                return turn;
            }
            let wanted = self.pattern.next();
            let access = self.checker.history().map_or(wanted, |history| history.begin(wanted));
            self.submit(Pending { access, since: measured.then_some(since) });
            schedule.issued(measured);
            unsent += 1;
            if unsent == self.run_state.workload.batch_size {
                self.queue.send();
                unsent = 0;
            }
        }
    }

    fn has_room(&self) -> bool {
        !self.idle.is_empty() && self.queue.in_flight() < self.run_state.workload.queue_depth
    }

    fn submit(&mut self, pending: Pending) {
        // The warmest buffer, unless the load is meant to go through a larger region.
        let Workload { buffers_per_worker, queue_depth, .. } = *self.run_state.workload;
        let in_turn = buffers_per_worker > queue_depth;
        let next = if in_turn { self.idle.pop_front() } else { self.idle.pop_back() };
        if let Some((index, buffer)) = next {
            self.submit_in(index, buffer, pending);
        }
    }

    fn submit_in(&mut self, index: usize, mut buffer: Buffer, pending: Pending) {
        let access = pending.access;
        let offset = self.run_state.workload.offset_of(access.block);
        self.checker.prepare(access, offset, &mut buffer);
        let request = match access.direction {
            Direction::Read => Request::read(offset, buffer),
            Direction::Write => Request::write(offset, buffer),
        };
        match self.queue.submit(request.user_data(index as u64)) {
            Ok(()) => self.pending[index] = Some(pending),
            Err(rejected) => self.fail(access, &rejected.error),
        }
    }

    fn collect(&mut self, timeout: Duration) {
        let mut completions = std::mem::take(&mut self.completions);
        let before = self.queue.empty_polls();
        self.tally.hits += u64::from(self.queue.wait(&mut completions, timeout) > 0);
        self.tally.misses += self.queue.empty_polls() - before;
        let now = Instant::now();
        completions.drain(..).for_each(|completion| self.complete(completion, now));
        self.completions = completions;
    }

    fn complete(&mut self, Completion { user_data, result, buffer, .. }: Completion, now: Instant) {
        let index = user_data as usize;
        let Pending { access, since } = self.pending[index].take().expect("one completion each");
        if let Err(error) = &result {
            self.fail(access, error);
        }
        let Some(buffer) = buffer else { return };
        if result.is_ok() {
            let compares = self.run_state.expected.is_some();
            if compares && access.direction == Direction::Write {
                // A validity strategy's write and its read-back are one operation.
                let access = Access { direction: Direction::Read, ..access };
                return self.submit_in(index, buffer, Pending { access, since });
            }
            let was_write = compares && self.run_state.workload.operation == Mix::Write;
            match (since, was_write || access.direction == Direction::Write) {
                (None, _) => {}
                (Some(since), false) => self.tally.reads.record(now - since),
                (Some(since), true) => self.tally.writes.record(now - since),
            }
            self.check(access, &buffer);
        }
        self.idle.push_back((index, buffer));
    }

    fn check(&mut self, access: Access, buffer: &Buffer) {
        let offset = self.run_state.workload.offset_of(access.block);
        let outcome = self.checker.finish(access, offset, buffer);
        self.tally.blocks_checked += u64::from(outcome != Ok(false));
        if let Err(mismatch) = outcome {
            self.tally.fail(1, || mismatch);
            self.run_state.failed.store(true, Ordering::Relaxed);
        }
    }

    /// Reads back, unmeasured, the writes that the load itself did not.
    fn read_back(&mut self) {
        loop {
            let now = Instant::now();
            while !self.must_stop(now)
                && self.has_room()
                && let Some(access) = self.checker.history().and_then(WriteHistory::begin_read_back)
            {
                self.submit(Pending { access, since: None });
            }
            if self.queue.in_flight() == 0 || self.gives_up(now) {
                return;
            }
            self.collect(LOOK_UP_INTERVAL);
        }
    }

    fn fail(&mut self, access: Access, error: &Error) {
        let offset = self.run_state.workload.offset_of(access.block);
        let verb = if access.direction == Direction::Read { "read" } else { "write" };
        self.tally.fail(1, || format!("{verb} at offset {offset}: {error}"));
        self.run_state.failed.store(true, Ordering::Relaxed);
    }

    fn must_stop(&mut self, now: Instant) -> bool {
        if self.run_state.interrupt.is_requested() {
            self.interrupted_at.get_or_insert(now);
        }
        self.interrupted_at.is_some() || self.run_state.failed.load(Ordering::Relaxed)
    }

    /// Whether an interrupted run has waited long enough for its last requests.
    fn gives_up(&mut self, now: Instant) -> bool {
        let late = self.interrupted_at.is_some_and(|at| now - at >= DRAIN_TIME);
        if late {
            let count = self.pending.iter_mut().filter_map(Option::take).count() as u64;
            self.tally.fail(count, || {
                format!("{count} requests were still in flight; the outcome of writes among them is unknown")
            });
        }
        late
    }
}

fn pause(until_due: Duration) {
    match until_due.checked_sub(SLEEP_SLACK) {
        Some(sleep) => thread::sleep(sleep.min(LOOK_UP_INTERVAL)),
        None => thread::yield_now(),
    }
}
