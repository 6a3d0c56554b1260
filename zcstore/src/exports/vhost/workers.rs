//! The main thread's handle on the workers. Each call waits until the worker has carried it out.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use zcstore_client::{Disk, DiskStatus};
use zcstore_os::{Pacer, Waker, host, spawn_thread};
use zcstore_worker::Stop;

use super::memory::GuestMemory;
use super::virtqueue::{QueueIndex, Virtqueue};
use super::vring::RingIndex;
use super::worker::{Order, Settings, Worker};
use crate::exports::counters::Counters;
use crate::exports::polling;

/// How long a queue that is stopped waits for the target to answer its requests.
const DRAIN_TIME: Duration = Duration::from_millis(500);

/// How much longer an export that is shutting down waits for its memory. Its successor goes on
/// waiting.
const EXIT_TIME: Duration = Duration::from_millis(500);

pub struct Workers {
    handles: Vec<Handle>,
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
        counters: Arc<Counters>,
    ) -> anyhow::Result<Self> {
        let ((orders, inbox), (tell_started, started), waker) =
            (mpsc::channel(), mpsc::channel(), Waker::new()?);
        let its_waker = waker.clone();
        let build = move || {
            cpu.map_or(Ok(()), host::pin_thread)?;
            Worker::new(&disk, inbox, &its_waker, counters)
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
        counters: &Arc<Counters>,
        stop: Stop,
    ) -> anyhow::Result<Self> {
        let start =
            |index| Handle::start(index, cpus.get(index).copied(), disk.clone(), counters.clone());
        let handles = (0..cpus.len().max(1)).map(start).collect::<anyhow::Result<_>>();
        Ok(Self { handles: handles.context("cannot start a worker")?, disk: disk.clone(), stop })
    }

    pub fn set_memory(&self, memory: &GuestMemory) {
        for (handle, memory) in self.handles.iter().zip(std::iter::repeat(memory.clone())) {
            handle.call(|worker| worker.set_memory(memory));
        }
    }

    pub fn add(&self, virtqueue: Virtqueue, settings: Settings) -> std::io::Result<()> {
        self.of(virtqueue.index).call(move |worker| worker.add(virtqueue, settings))
    }

    /// Changes a virtqueue, if it is running.
    pub fn change(&self, index: QueueIndex, change: impl FnOnce(&mut Virtqueue) + Send + 'static) {
        self.of(index).call(move |worker| worker.virtqueue(index).map(change));
    }

    /// Stops a running virtqueue, and returns where a later run goes on. By then, nothing can touch
    /// the memory of its requests. Those that were not answered in time stay marked as in flight.
    pub fn stop(&self, index: QueueIndex) -> anyhow::Result<RingIndex> {
        let (handle, start, mut cancelled_at) = (self.of(index), Instant::now(), None);
        self.change(index, |it| it.is_enabled = false);
        loop {
            if let Some(virtqueue) = handle.call(move |worker| worker.remove_if_idle(index)) {
                virtqueue.arm();
                return Ok(virtqueue.base());
            }
            let is_overdue = start.elapsed() >= DRAIN_TIME;
            if cancelled_at.is_none() && (is_overdue || self.disk.status() != DiskStatus::Connected)
            {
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
