//! The main thread's handle on the workers. Each call waits until the worker has carried it out.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use zcstore_client::{Disk, DiskStatus, Error};
use zcstore_os::{Event, Pacer, Waker, host, spawn_thread};
use zcstore_worker::Stop;

use super::dirty_log::DirtyLog;
use super::memory::GuestMemory;
use super::virtqueue::{QueueIndex, Virtqueue};
use super::worker::{Order, Settings, Shared, Worker};
use crate::exports::polling;

/// How long a queue that is stopped waits for the target to answer its requests.
const DRAIN_TIME: Duration = Duration::from_millis(500);

/// How much longer an export that is shutting down waits for its memory. Its successor goes on
/// waiting.
const EXIT_TIME: Duration = Duration::from_millis(500);

pub struct Workers {
    handles: Vec<Handle>,
    shared: Arc<Shared>,
    disk: Disk,
    stop: Stop,
}

struct Handle {
    orders: Sender<Order>,
    waker: Waker,
    thread: JoinHandle<()>,
}

impl Handle {
    fn start(
        index: usize,
        cpu: Option<usize>,
        disk: Disk,
        shared: Arc<Shared>,
    ) -> anyhow::Result<Self> {
        let ((orders, inbox), (tell_started, started), waker) =
            (mpsc::channel(), mpsc::channel(), Waker::new()?);
        let its_waker = waker.clone();
        let build = move || {
            cpu.map_or(Ok(()), host::pin_thread)?;
            Worker::new(&disk, inbox, &its_waker, shared)
        };
        let run = move || match build() {
            Ok(mut worker) if tell_started.send(Ok(())).is_ok() => {
                polling::run(&mut worker).expect("no turn of a worker fails");
            }
            built => drop(tell_started.send(built.map(drop))),
        };
        let thread = spawn_thread(format!("worker-{index}"), run)?;
        started.recv()?.map(|()| Self { orders, waker, thread })
    }

    fn call<T: Send + 'static>(&self, act: impl FnOnce(&mut Worker) -> T + Send + 'static) -> T {
        let (reply, result) = mpsc::channel();
        // If either end has gone, the receiver says so.
        let _ = self.orders.send(Box::new(move |worker| drop(reply.send(act(worker)))));
        self.waker.wake();
        result.recv().expect("a worker has panicked")
    }
}

impl Workers {
    /// One pinned to each of `cpus`, or one that is not pinned.
    pub fn start(
        disk: &Disk,
        cpus: &[usize],
        shared: Arc<Shared>,
        stop: Stop,
    ) -> anyhow::Result<Self> {
        let start =
            |index| Handle::start(index, cpus.get(index).copied(), disk.clone(), shared.clone());
        let handles = (0..cpus.len().max(1)).map(start).collect::<anyhow::Result<_>>();
        Ok(Self {
            handles: handles.context("cannot start a worker")?,
            disk: disk.clone(),
            stop,
            shared,
        })
    }

    /// Has each worker act. Returns whether that gave true for any.
    fn each(&self, act: impl FnOnce(&mut Worker) -> bool + Clone + Send + 'static) -> bool {
        self.handles.iter().fold(false, |any, handle| handle.call(act.clone()) | any)
    }

    fn tell_each(&self, act: impl FnOnce(&mut Worker) + Clone + Send + 'static) {
        self.handles.iter().for_each(|handle| handle.call(act.clone()));
    }

    pub fn set_memory(&self, memory: GuestMemory) {
        self.tell_each(|worker| worker.set_memory(memory));
    }

    /// If the front end `wants_log`, no request is taken without one.
    pub fn set_log(&self, log: Option<DirtyLog>, wants_log: bool) {
        self.tell_each(move |worker| {
            worker.change_holds(|holds| holds.for_log = wants_log && log.is_none());
            worker.set_log(log);
        });
    }

    pub fn hold_for_claim(&self, is_held: bool) {
        self.tell_each(move |worker| worker.change_holds(|holds| holds.for_claim = is_held));
    }

    /// Signals when a worker has news for the hand-over, until [`Self::acknowledge`].
    pub fn attention(&self) -> Event<'_> {
        self.shared.attention.event()
    }

    pub fn acknowledge(&self) {
        // It fails only if there was no signal.
        let _ = rustix::io::read(&self.shared.attention, &mut [0; 8]);
    }

    pub fn has_request(&self) -> bool {
        self.each(|worker| worker.has_request())
    }

    /// Sends the changes again that have found no room. Returns whether there were any.
    pub fn retry_postponed(&self) -> bool {
        self.shared.has_postponed.swap(false, Relaxed) && self.each(Worker::retry_postponed)
    }

    /// Starts a flush. There is one at a time.
    pub fn flush(&self) -> Receiver<Result<(), Error>> {
        let (sender, outcome) = mpsc::channel();
        self.handles[0].call(|worker| worker.flush(sender));
        outcome
    }

    pub fn is_stopping(&self) -> bool {
        self.stop.is_requested()
    }

    pub fn add(&self, virtqueue: Virtqueue, settings: Settings) -> std::io::Result<()> {
        self.of(virtqueue.index).call(move |worker| worker.add(virtqueue, settings))
    }

    /// Changes a virtqueue, if it is running.
    pub fn change(&self, index: QueueIndex, change: impl FnOnce(&mut Virtqueue) + Send + 'static) {
        self.of(index).call(move |worker| worker.virtqueue(index).map(change));
    }

    /// Stops a running virtqueue, which first `finishes` what is in its ring if so. On return, nothing
    /// can touch the memory of its requests. Those that were not answered in time stay marked as in
    /// flight, and the result says whether it came to that.
    pub fn stop(&self, index: QueueIndex, finishes: bool) -> anyhow::Result<(Virtqueue, bool)> {
        let (handle, start, mut cancelled_at) = (self.of(index), Instant::now(), None);
        let disable = |virtqueue: &mut Virtqueue| virtqueue.is_enabled = false;
        self.change(index, if finishes { Virtqueue::finish } else { disable });
        loop {
            if let Some(virtqueue) = handle.call(move |worker| worker.remove_if_idle(index)) {
                virtqueue.arm();
                return Ok((virtqueue, cancelled_at.is_some()));
            }
            let is_overdue = start.elapsed() >= DRAIN_TIME;
            if cancelled_at.is_none() && (is_overdue || self.disk.status() != DiskStatus::Connected)
            {
                self.change(index, disable);
                handle.call(move |worker| worker.cancel(index));
                self.disk.reconnect();
                cancelled_at = Some(Instant::now());
            }
            let has_time =
                !self.stop.is_requested() || cancelled_at.is_none_or(|it| it.elapsed() < EXIT_TIME);
            ensure!(
                has_time,
                "a relay or target that does not answer can still reach the guest's memory"
            );
            thread::sleep(Pacer::back_off(start.elapsed()));
        }
    }

    fn of(&self, index: QueueIndex) -> &Handle {
        &self.handles[usize::from(index.0) % self.handles.len()]
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        for Handle { orders, waker, thread } in self.handles.drain(..) {
            drop(orders);
            waker.wake();
            // A panic there has been printed already.
            let _ = thread.join();
        }
    }
}
