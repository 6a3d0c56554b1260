//! The control thread's handle on the workers.

use std::collections::HashMap;
use std::io;
use std::num::NonZeroUsize;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use zcstore_os::{Event, Linger, Poller, Waker, host, spawn_thread};

use crate::worker::{Channels, MAIL_TOKEN, Mail, Outbox, Worker};
use crate::{Task, WorkerStats};

/// How long a stepped worker polls an idle task. It is fixed, so that a seed repeats anywhere.
const STEPPED_LINGER: Duration = Duration::from_micros(200);

/// What runs a pool's workers.
#[derive(Clone, Debug)]
pub enum Workers {
    /// A thread pinned to each of these CPUs, or one that is not pinned if there are none.
    Threads(Vec<usize>),
    /// Nothing: there are this many, and a simulation calls [`WorkerPool::step`] for each.
    Stepped(NonZeroUsize),
}

impl Workers {
    /// How many there are.
    pub fn count(&self) -> usize {
        match self {
            Self::Threads(cpus) => cpus.len().max(1),
            Self::Stepped(count) => count.get(),
        }
    }
}

/// Names a task. A pool never uses one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(u64);

/// News of a task.
#[derive(Debug)]
pub enum TaskEvent<R> {
    /// It has something to say.
    Report(R),
    /// It has been dropped, with all that it held. Always the last event.
    Gone,
}

struct WorkerHandle<T: Task> {
    mail: Sender<Mail<T>>,
    waker: Waker,
    runner: Runner<T>,
    tasks: usize,
}

enum Runner<T: Task> {
    Thread(JoinHandle<WorkerStats>),
    Stepped(Box<Worker<T>>),
}

impl<T: Task> Runner<T> {
    fn spawn(channels: Channels<T>, index: usize, cpu: Option<usize>) -> io::Result<Self> {
        let (tell_pinned, pinned) = mpsc::channel();
        let thread = spawn_thread(format!("worker-{index}"), move || {
            let _ = tell_pinned.send(cpu.map_or(Ok(()), host::pin_thread));
            Worker::new(channels, Linger::usual(), Instant::now()).run()
        })?;
        pinned.recv().map_err(io::Error::other)?.map(|()| Self::Thread(thread))
    }
}

impl<T: Task> WorkerHandle<T> {
    fn send(&self, mail: Mail<T>) {
        self.mail.send(mail).unwrap_or_else(|_| panic!("a worker has panicked"));
        self.waker.wake();
    }
}

/// Worker threads, and which `Owner` each of their tasks belongs to.
pub struct WorkerPool<T: Task, Owner> {
    workers: Vec<WorkerHandle<T>>,
    placed: HashMap<TaskId, (usize, Owner)>,
    next_id: u64,
    events: Receiver<(TaskId, TaskEvent<T::Report>)>,
    waker: Waker,
}

impl<T: Task, Owner: Copy> WorkerPool<T, Owner> {
    /// Starts the workers.
    pub fn start(workers: &Workers, now: Instant) -> io::Result<Self> {
        let (outbox, events) = mpsc::channel();
        let waker = Waker::new()?;
        let mut pool =
            Self { workers: Vec::new(), placed: HashMap::new(), next_id: 0, events, waker };
        let count = match workers {
            Workers::Threads(cpus) => cpus.len().max(1),
            Workers::Stepped(count) => count.get(),
        };
        for index in 0..count {
            let (mail, inbox) = mpsc::channel();
            let (poller, waker) = (Poller::new()?, Waker::new()?);
            poller.watch(waker.event(), MAIL_TOKEN)?;
            let events = Outbox(outbox.clone(), pool.waker.clone());
            let channels = Channels { poller, mail: inbox, events };
            let runner = match workers {
                Workers::Threads(cpus) => Runner::spawn(channels, index, cpus.get(index).copied())?,
                Workers::Stepped(_) => {
                    Runner::Stepped(Box::new(Worker::new(channels, STEPPED_LINGER, now)))
                }
            };
            pool.workers.push(WorkerHandle { mail, waker, runner, tasks: 0 });
        }
        Ok(pool)
    }

    /// Runs one round of a [stepped](Workers::Stepped) worker. Returns whether it found work.
    pub fn step(&mut self, worker: usize, now: Instant) -> bool {
        match &mut self.workers[worker].runner {
            Runner::Stepped(worker) => worker.round(now),
            Runner::Thread(_) => false,
        }
    }

    /// Has the worker with the fewest tasks build one more.
    pub fn place(&mut self, owner: Owner, plan: T::Plan) -> TaskId {
        let id = TaskId(self.next_id);
        self.next_id += 1;
        let index = (0..self.workers.len()).min_by_key(|&index| self.workers[index].tasks);
        let index = index.unwrap_or_default();
        self.workers[index].tasks += 1;
        self.workers[index].send(Mail::Build(id, plan));
        self.placed.insert(id, (index, owner));
        id
    }

    /// Sends an order to a task, unless it is gone.
    pub fn order(&self, id: TaskId, order: T::Order) {
        if let Some(&(index, _)) = self.placed.get(&id) {
            self.workers[index].send(Mail::Order(id, order));
        }
    }

    /// The next event from any task.
    pub fn next_event(&mut self) -> Option<(Owner, TaskId, TaskEvent<T::Report>)> {
        let (id, event) = self.events.try_recv().ok()?;
        let &(index, owner) = self.placed.get(&id)?;
        if matches!(event, TaskEvent::Gone) {
            self.placed.remove(&id);
            self.workers[index].tasks -= 1;
        }
        Some((owner, id, event))
    }

    /// Signals when there are events.
    pub fn event(&self) -> Event<'_> {
        self.waker.event()
    }
}

impl<T: Task, Owner> WorkerPool<T, Owner> {
    /// Ends the workers, dropping whatever tasks they still have.
    pub fn join(&mut self) -> Vec<WorkerStats> {
        let join = |WorkerHandle { mail, waker, runner, .. }| {
            drop(mail);
            waker.wake();
            match runner {
                Runner::Thread(thread) => thread.join().ok(),
                Runner::Stepped(_) => None,
            }
        };
        self.placed.clear();
        self.workers.drain(..).filter_map(join).collect()
    }
}

impl<T: Task, Owner> Drop for WorkerPool<T, Owner> {
    fn drop(&mut self) {
        self.join();
    }
}
