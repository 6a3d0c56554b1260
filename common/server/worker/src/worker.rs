//! One worker thread: it polls its active tasks in rounds and sleeps when all are parked.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use slab::Slab;
use zcstore_os::{Linger, Pacer, Poller, Waker};

use crate::run_queue::RunQueue;
use crate::timers::Timers;
use crate::{Park, Polled, Task, TaskEvent, TaskId};

/// How often a busy worker looks for parked tasks that have been rung. It bounds their added
/// latency, and costs the busy ones a system call.
const CHECK_PARKED: Duration = Duration::from_micros(50);

/// How often it looks when only the control thread can be ringing.
const CHECK_MAIL: Duration = Duration::from_millis(1);

/// Among many busy tasks, a round outlasts any linger, and each would sleep between its own turns.
/// So it stays for a number of polls too, up to about the cost of sleeping and being woken.
const POLLS_WORTH_A_SLEEP: usize = 256;

pub const MAIL_TOKEN: u64 = u64::MAX;

/// What a worker did in its life.
#[derive(Clone, Copy, Debug, Default)]
pub struct WorkerStats {
    /// Requests completed.
    pub operations: u64,
    /// Rounds that found work.
    pub hits: u64,
    /// Rounds that found none.
    pub misses: u64,
}

pub enum Mail<T: Task> {
    Build(TaskId, T::Plan),
    Order(TaskId, T::Order),
}

/// A worker's connections to the control thread.
pub struct Channels<T: Task> {
    /// Already watches the mail's waker as [`MAIL_TOKEN`].
    pub poller: Poller,
    pub mail: Receiver<Mail<T>>,
    pub events: Outbox<T::Report>,
}

pub struct Outbox<R>(pub Sender<(TaskId, TaskEvent<R>)>, pub Waker);

impl<R> Outbox<R> {
    fn send(&self, id: TaskId, event: TaskEvent<R>) {
        // Nobody listens once the pool is being dropped.
        let _ = self.0.send((id, event));
        self.1.wake();
    }
}

struct Entry<T> {
    id: TaskId,
    task: T,
    last_work: Instant,
    linger: Linger,
    idle_polls: usize,
    active: bool,
    watched: bool,
}

pub struct Worker<T: Task> {
    channels: Channels<T>,
    tasks: Slab<Entry<T>>,
    keys: HashMap<TaskId, usize>,
    active: RunQueue,
    timers: Timers,
    /// How long an idle task is usually polled for.
    linger: Duration,
    next_check: Instant,
    may_linger: bool,
    is_stopping: bool,
    stats: WorkerStats,
}

impl<T: Task> Worker<T> {
    pub fn new(channels: Channels<T>, linger: Duration, now: Instant) -> Self {
        Self {
            channels,
            tasks: Slab::new(),
            keys: HashMap::new(),
            active: RunQueue::default(),
            timers: Timers::default(),
            linger,
            next_check: now,
            may_linger: true,
            is_stopping: false,
            stats: WorkerStats::default(),
        }
    }

    /// Runs on the machine's clock until the pool hangs up.
    pub fn run(mut self) -> WorkerStats {
        let mut pacer = Pacer::default();
        while !self.is_stopping {
            if self.active.len() == 0 {
                self.sleep();
            }
            self.may_linger = pacer.may_poll();
            let (now, before) = (Instant::now(), self.stats.operations);
            if self.round(now) {
                self.stats.hits += 1;
                pacer.worked();
                if self.active.has_urgent() {
                    // An urgent queue's peer may be waiting for this core.
                    pacer.yield_now_and_then(now);
                } else {
                    pacer.hand_over((self.stats.operations - before) as usize, now);
                }
            } else if self.active.len() > 0 {
                self.stats.misses += 1;
                pacer.idle();
            }
        }
        self.stats
    }

    fn sleep(&mut self) {
        let deadline = self.timers.earliest();
        if let Some(deadline) = deadline {
            let timeout = deadline.saturating_duration_since(Instant::now());
            self.channels.poller.event().wait(Some(timeout));
        }
        self.collect_events(deadline.is_none(), Instant::now);
    }

    /// Polls the urgent tasks, and then a batch of the others. Returns whether any had work.
    pub fn round(&mut self, now: Instant) -> bool {
        if now >= self.next_check {
            self.collect_events(false, || now);
        }
        let Self { timers, tasks, active, .. } = self;
        timers.expire(now, |key| activate(tasks, active, key));

        let mut worked = 0;
        let mut position = 0;
        while let Some(&key) = self.active.urgent.get(position) {
            match self.poll(key, now, &mut worked) {
                true => position += 1,
                false => drop(self.active.urgent.swap_remove(position)),
            }
        }
        let enough = worked.saturating_add(self.active.batch_size());
        for _ in 0..self.active.ordinary.len() {
            let RunQueue { ordinary, cursor, .. } = &self.active;
            let position = if *cursor < ordinary.len() { *cursor } else { 0 };
            let stays = self.poll(ordinary[position], now, &mut worked);
            if !stays {
                self.active.ordinary.swap_remove(position);
            }
            self.active.cursor = position + usize::from(stays);
            if worked == enough {
                break;
            }
        }
        worked > 0
    }

    /// Returns whether the task stays active.
    #[inline]
    fn poll(&mut self, key: usize, now: Instant, worked: &mut usize) -> bool {
        let Entry { id, task, last_work, linger, idle_polls, .. } = &mut self.tasks[key];
        let report = |report| self.channels.events.send(*id, TaskEvent::Report(report));
        match task.poll(now, report) {
            Polled::Worked { completed } => {
                self.stats.operations += completed as u64;
                (*last_work, *idle_polls) = (now, 0);
                linger.note(completed);
                *worked += 1;
                true
            }
            Polled::Idle => {
                *idle_polls += 1;
                let least = if task.is_streaming() { self.linger } else { Duration::ZERO };
                (self.may_linger
                    && now < *last_work + linger.time(now, task.in_flight()).max(least))
                    || *idle_polls < self.active.len().min(POLLS_WORTH_A_SLEEP)
                    || !self.park(key, now)
            }
            Polled::Closed => {
                self.remove(key);
                false
            }
        }
    }

    /// Returns whether the task agreed to rest.
    fn park(&mut self, key: usize, now: Instant) -> bool {
        let Entry { id, task, last_work, active, watched, .. } = &mut self.tasks[key];
        let rest = task.park(|report| self.channels.events.send(*id, TaskEvent::Report(report)));
        if matches!(rest, Park::OnEvent(_) | Park::OnEventOrTimer) && !*watched {
            let poller = &self.channels.poller;
            *watched = task.events().all(|event| poller.watch(event, key as u64).is_ok());
            if !*watched {
                task.events().for_each(|event| poller.forget(event));
            }
        }
        match rest {
            Park::NotNow => return false,
            Park::UntilOrder => {}
            Park::OnEvent(None) if *watched => {}
            Park::OnEvent(Some(deadline)) if *watched => self.timers.set(key, deadline),
            _ => self.timers.set(key, now + Pacer::back_off(now - *last_work)),
        }
        *active = false;
        self.next_check = self.next_check.min(now + CHECK_PARKED);
        true
    }

    fn remove(&mut self, key: usize) {
        let Entry { id, task, .. } = self.tasks.remove(key);
        task.events().for_each(|event| self.channels.poller.forget(event));
        self.active.remove(task.is_urgent());
        drop(task);
        self.keys.remove(&id);
        self.channels.events.send(id, TaskEvent::Gone);
    }

    fn collect_events(&mut self, block: bool, now: impl Fn() -> Instant) {
        let Self { channels, tasks, active, timers, .. } = self;
        let mut has_mail = false;
        channels.poller.collect(block, |token| match token {
            MAIL_TOKEN => has_mail = true,
            key => {
                timers.cancel(key as usize);
                activate(tasks, active, key as usize);
            }
        });
        let now = now();
        if has_mail {
            self.read_mail(now);
        }
        let any_parked = self.active.len() < self.tasks.len();
        self.next_check = now + if any_parked { CHECK_PARKED } else { CHECK_MAIL };
    }

    fn read_mail(&mut self, now: Instant) {
        loop {
            match self.channels.mail.try_recv() {
                Ok(Mail::Build(id, plan)) => self.build(id, plan, now),
                Ok(Mail::Order(id, order)) => {
                    let Some(&key) = self.keys.get(&id) else { continue };
                    let Entry { task, last_work, .. } = &mut self.tasks[key];
                    let was_urgent = task.is_urgent();
                    task.handle_order(order);
                    *last_work = now;
                    if task.is_urgent() != was_urgent {
                        self.active.set_urgent(key, !was_urgent);
                    }
                    self.timers.cancel(key);
                    activate(&mut self.tasks, &mut self.active, key);
                }
                Err(end) => return self.is_stopping = end == TryRecvError::Disconnected,
            }
        }
    }

    fn build(&mut self, id: TaskId, plan: T::Plan, now: Instant) {
        match T::build(plan, now) {
            Ok(task) => {
                let is_urgent = task.is_urgent();
                let entry = Entry {
                    id,
                    task,
                    last_work: now,
                    linger: Linger::new(self.linger),
                    idle_polls: 0,
                    active: true,
                    watched: false,
                };
                let key = self.tasks.insert(entry);
                self.keys.insert(id, key);
                self.timers.make_room_for(key);
                self.active.add(key, is_urgent, self.tasks.len());
            }
            Err(report) => {
                self.channels.events.send(id, TaskEvent::Report(report));
                self.channels.events.send(id, TaskEvent::Gone);
            }
        }
    }
}

fn activate<T: Task>(tasks: &mut Slab<Entry<T>>, active: &mut RunQueue, key: usize) {
    if let Some(entry) = tasks.get_mut(key).filter(|entry| !entry.active) {
        entry.active = true;
        active.activate(key, entry.task.is_urgent());
    }
}
