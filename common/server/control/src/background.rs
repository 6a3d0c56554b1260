//! Threads for what a control thread must not do: mapping, pinning and freeing memory, and making
//! or destroying a device's queues.
//!
//! One thread always waits for jobs, and more are started while it is busy. Each tenant has a group
//! in which only a few jobs run at a time, so its slow jobs delay no other tenant's.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use zcstore_os::spawn_thread;
use zcstore_worker::Workers;

use crate::Sender;

const JOBS_PER_GROUP: usize = 4;

/// How long the end of a server waits for jobs that are still running.
const EXIT_TIMEOUT: Duration = Duration::from_millis(500);

/// Whose jobs they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobGroup(pub u64);

type Job = Box<dyn FnOnce() + Send>;

/// Runs jobs, and sends each one's result to the control thread.
pub struct Background<Done> {
    scheduler: Arc<Scheduler>,
    results: Sender<Done>,
    is_stepped: bool,
}

#[derive(Default)]
struct Scheduler {
    jobs: Mutex<Jobs>,
    changed: Condvar,
}

#[derive(Default)]
struct Jobs {
    /// Those that may start.
    runnable: VecDeque<(JobGroup, Job)>,
    /// The groups that have any job.
    groups: BTreeMap<JobGroup, GroupJobs>,
    /// Threads that will take a runnable job without being started.
    free_threads: usize,
    is_closed: bool,
}

#[derive(Default)]
struct GroupJobs {
    /// How many are runnable or running.
    admitted: usize,
    waiting: VecDeque<Job>,
}

impl<Done: Send + 'static> Background<Done> {
    /// Starts its first thread, unless the `workers` are stepped.
    pub fn start(workers: &Workers, results: Sender<Done>) -> io::Result<Self> {
        let is_stepped = matches!(workers, Workers::Stepped(_));
        let background = Self { scheduler: Arc::default(), results, is_stepped };
        if !is_stepped {
            background.spawn(&mut background.scheduler.jobs(), true)?;
        }
        Ok(background)
    }

    /// Runs `job`. Whatever it has captured is dropped before its result is sent.
    pub fn run(&self, group: JobGroup, job: impl FnOnce() -> Done + Send + 'static) {
        let results = self.results.clone();
        self.push(group, Box::new(move || results.send(job())));
    }

    /// Drops `value`, and tells nobody.
    pub fn discard(&self, group: JobGroup, value: impl Send + 'static) {
        self.push(group, Box::new(|| drop(value)));
    }

    fn push(&self, group: JobGroup, job: Job) {
        let mut jobs = self.scheduler.jobs();
        let of_group = jobs.groups.entry(group).or_default();
        if of_group.admitted == JOBS_PER_GROUP {
            return of_group.waiting.push_back(job);
        }
        of_group.admitted += 1;
        jobs.runnable.push_back((group, job));
        if jobs.runnable.len() > jobs.free_threads && !self.is_stepped {
            // Without a new thread, the job waits for one that is busy.
            let _ = self.spawn(&mut jobs, false);
        }
        self.scheduler.changed.notify_all();
    }

    fn spawn(&self, jobs: &mut Jobs, is_permanent: bool) -> io::Result<()> {
        let scheduler = self.scheduler.clone();
        spawn_thread("background", move || scheduler.work(is_permanent))?;
        jobs.free_threads += 1;
        Ok(())
    }

    /// Runs the oldest job of a stepped server.
    pub fn step(&self) {
        let next = self.scheduler.jobs().runnable.pop_front();
        if let Some((group, job)) = next {
            job();
            self.scheduler.jobs().finish(group);
        }
    }
}

impl<Done> Drop for Background<Done> {
    fn drop(&mut self) {
        let mut jobs = self.scheduler.jobs();
        jobs.is_closed = true;
        self.scheduler.changed.notify_all();
        let is_busy = |jobs: &mut Jobs| !self.is_stepped && !jobs.groups.is_empty();
        drop(self.scheduler.changed.wait_timeout_while(jobs, EXIT_TIMEOUT, is_busy));
    }
}

impl Scheduler {
    fn jobs(&self) -> MutexGuard<'_, Jobs> {
        self.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self, is_permanent: bool) {
        let mut jobs = self.jobs();
        loop {
            if let Some((group, job)) = jobs.runnable.pop_front() {
                jobs.free_threads -= 1;
                drop(jobs);
                job();
                jobs = self.jobs();
                jobs.free_threads += 1;
                jobs.finish(group);
                self.changed.notify_all();
            } else if is_permanent && !jobs.is_closed {
                jobs = self.changed.wait(jobs).unwrap_or_else(PoisonError::into_inner);
            } else {
                jobs.free_threads -= 1;
                return;
            }
        }
    }
}

impl Jobs {
    fn finish(&mut self, group: JobGroup) {
        let Some(of_group) = self.groups.get_mut(&group) else { return };
        match of_group.waiting.pop_front() {
            Some(job) => self.runnable.push_back((group, job)),
            None if of_group.admitted > 1 => of_group.admitted -= 1,
            None => drop(self.groups.remove(&group)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::RwLock;
    use std::sync::mpsc::channel;

    use super::*;
    use crate::Mailbox;

    #[test]
    fn a_lane_that_is_stuck_holds_few_threads_and_delays_no_other() {
        let mailbox = Mailbox::new().unwrap();
        let background =
            Background::start(&Workers::Threads(Vec::new()), mailbox.sender()).unwrap();
        let (gate, (tell, told)) = (Arc::new(RwLock::new(())), channel());
        let next = || told.recv_timeout(Duration::from_secs(60)).unwrap();
        let closed = gate.write().unwrap();
        for _ in 0..100 {
            let (gate, tell) = (gate.clone(), tell.clone());
            background.run(JobGroup(0), move || {
                tell.send("stuck").unwrap();
                drop(gate.read());
            });
        }
        assert_eq!([(); JOBS_PER_GROUP].map(|()| next()), ["stuck"; JOBS_PER_GROUP]);
        background.run(JobGroup(1), move || tell.send("other").unwrap());
        assert_eq!(next(), "other");
        drop(closed);
        assert!((JOBS_PER_GROUP..100).all(|_| next() == "stuck"));
    }
}
