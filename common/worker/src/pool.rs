//! The control thread's handle on the workers.

use std::collections::HashMap;
use std::io;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use zcstore_os::{Doing, Event, Poller, Waker, host};

use crate::worker::{MAIL_TOKEN, Mail, Outbox, Wiring, Worker};
use crate::{Task, WorkerStats};

/// Names a task. A pool never uses one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TaskId(u64);

/// News of a task.
#[derive(Debug)]
pub enum Notice<R> {
    /// It has something to say.
    Report(R),
    /// It has been dropped, with all that it held. Always the last notice.
    Gone,
}

struct Member<T: Task> {
    mail: Sender<Mail<T>>,
    waker: Waker,
    thread: JoinHandle<WorkerStats>,
    tasks: usize,
}

impl<T: Task> Member<T> {
    fn send(&self, mail: Mail<T>) {
        self.mail.send(mail).unwrap_or_else(|_| panic!("a worker has panicked"));
        self.waker.wake();
    }
}

/// Worker threads, and which `Owner` each of their tasks belongs to.
pub struct Pool<T: Task, Owner> {
    members: Vec<Member<T>>,
    placed: HashMap<TaskId, (usize, Owner)>,
    next_id: u64,
    notices: Receiver<(TaskId, Notice<T::Report>)>,
    waker: Waker,
}

impl<T: Task, Owner: Copy> Pool<T, Owner> {
    /// Starts a worker on each of `cpus`, or one that is not pinned if there are none.
    pub fn start(cpus: &[usize]) -> io::Result<Self> {
        let (outbox, notices) = mpsc::channel();
        let waker = Waker::new()?;
        let mut pool =
            Self { members: Vec::new(), placed: HashMap::new(), next_id: 0, notices, waker };
        for index in 0..cpus.len().max(1) {
            pool.add_worker(cpus.get(index).copied(), Outbox(outbox.clone(), pool.waker.clone()))?;
        }
        Ok(pool)
    }

    fn add_worker(&mut self, cpu: Option<usize>, notices: Outbox<T::Report>) -> io::Result<()> {
        let (mail, inbox) = mpsc::channel();
        let (poller, waker) = (Poller::new()?, Waker::new()?);
        poller.watch(waker.event(), MAIL_TOKEN)?;
        let wiring = Wiring::<T> { poller, mail: inbox, notices };
        let (tell_pinned, pinned) = mpsc::channel();
        let thread = thread::Builder::new()
            .name(format!("worker-{}", self.members.len()))
            .spawn(move || {
                let _ = tell_pinned.send(cpu.map_or(Ok(()), host::pin_thread));
                Worker::new(wiring, Instant::now()).run()
            })
            .doing("start a worker")?;
        self.members.push(Member { mail, waker, thread, tasks: 0 });
        pinned.recv().map_err(io::Error::other)?
    }

    /// Has the worker with the fewest tasks build one more.
    pub fn place(&mut self, owner: Owner, plan: T::Plan) -> TaskId {
        let id = TaskId(self.next_id);
        self.next_id += 1;
        let index = (0..self.members.len()).min_by_key(|&index| self.members[index].tasks);
        let index = index.unwrap_or_default();
        self.members[index].tasks += 1;
        self.members[index].send(Mail::Build(id, plan));
        self.placed.insert(id, (index, owner));
        id
    }

    /// Sends an order to a task, unless it is gone.
    pub fn order(&self, id: TaskId, order: T::Order) {
        if let Some(&(index, _)) = self.placed.get(&id) {
            self.members[index].send(Mail::Order(id, order));
        }
    }

    /// The next notice from any task.
    pub fn next_notice(&mut self) -> Option<(Owner, TaskId, Notice<T::Report>)> {
        let (id, notice) = self.notices.try_recv().ok()?;
        let &(index, owner) = self.placed.get(&id)?;
        if matches!(notice, Notice::Gone) {
            self.placed.remove(&id);
            self.members[index].tasks -= 1;
        }
        Some((owner, id, notice))
    }

    /// Signals when there are notices.
    pub fn event(&self) -> Event<'_> {
        self.waker.event()
    }
}

impl<T: Task, Owner> Pool<T, Owner> {
    /// Ends the workers, dropping whatever tasks they still have.
    pub fn dismiss(&mut self) -> Vec<WorkerStats> {
        let dismiss = |Member { mail, waker, thread, .. }| {
            drop(mail);
            waker.wake();
            thread.join().ok()
        };
        self.placed.clear();
        self.members.drain(..).filter_map(dismiss).collect()
    }
}

impl<T: Task, Owner> Drop for Pool<T, Owner> {
    fn drop(&mut self) {
        self.dismiss();
    }
}
