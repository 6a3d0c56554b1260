//! The data path: a thread that polls one queue of the device and one of the disk.

use std::fs::File;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Context;
use zcstore_client::{Completion, Disk, DiskQueue, Error, LentFile};
use zcstore_os::{Event, Poller, host, spawn_thread, wait_for_any};
use zcstore_ublk::{Device, DeviceId, Queue, QueueRing, Tag};

use super::request;
use crate::exports::counters::{Counters, Recorder};
use crate::exports::polling::{self, DataPath, Turn};

/// When to submit again after the kernel was short of memory.
const RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// The main thread's handle on the workers.
pub struct Workers(Vec<Handle>);

struct Handle {
    device_file: Sender<Arc<File>>,
    /// Says that the worker has taken its next step of set-up.
    progress: Receiver<()>,
    thread: JoinHandle<anyhow::Result<()>>,
}

impl Workers {
    /// Starts them and opens their queues of the disk. This can take long, so it does not touch the device.
    pub fn prepare(
        disk: &Disk,
        device: &Device,
        buffers: &LentFile,
        cpus: &[usize],
        counters: &Arc<Counters>,
    ) -> anyhow::Result<Self> {
        let start = |index: u16| {
            let ((device_file, opened), (report, progress)) = (mpsc::channel(), mpsc::channel());
            let (disk, device, buffers, counters) =
                (disk.clone(), *device, buffers.clone(), counters.clone());
            let cpu = cpus.iter().copied().cycle().nth(index.into());
            let run = move || {
                cpu.map_or(Ok(()), host::pin_thread)?;
                let depth = device.depth.into();
                let (mut disk_queue, poller) =
                    (disk.open_queue_for_segments(depth, depth)?, Poller::new()?);
                poller.watch(Event::input(&disk_queue.descriptor()?), 0)?;
                let ring = QueueRing::new(&device)?;
                report.send(())?;
                let queue =
                    Queue::new(ring, &device, opened.recv()?, index, buffers.mapping().0.clone())?;
                report.send(())?;
                let completions = Vec::with_capacity(depth);
                polling::run(&mut Worker {
                    queue,
                    disk_queue,
                    poller,
                    buffers,
                    completions,
                    recorder: Recorder::new(counters),
                })
            };
            let thread = spawn_thread(format!("worker-{index}"), run)?;
            anyhow::Ok(Handle { device_file, progress, thread })
        };
        let mut workers = Self((0..device.queues).map(start).collect::<Result<_, _>>()?);
        workers.wait_for_step().map(|()| workers)
    }

    /// Has each fetch requests from its queue of the device.
    pub fn serve(&mut self, id: DeviceId) -> anyhow::Result<()> {
        let file = Arc::new(id.open().context("cannot open the device's /dev/ublkc")?);
        self.0.iter().try_for_each(|it| it.device_file.send(file.clone()))?;
        self.wait_for_step()
    }

    fn wait_for_step(&mut self) -> anyhow::Result<()> {
        let failed = self.0.iter().position(|it| it.progress.recv().is_err());
        failed.map_or(Ok(()), |it| self.0.swap_remove(it).join()).context("cannot start a worker")
    }

    /// Whether any has.
    pub fn have_ended(&self) -> bool {
        self.0.iter().any(|it| it.thread.is_finished())
    }

    /// Waits for all, unless one has failed.
    pub fn join(mut self) -> anyhow::Result<()> {
        self.0.sort_by_cached_key(|it| !it.thread.is_finished());
        self.0.into_iter().try_for_each(Handle::join)
    }
}

impl Handle {
    fn join(self) -> anyhow::Result<()> {
        self.thread.join().expect("a worker has panicked")
    }
}

struct Worker {
    queue: Queue,
    disk_queue: DiskQueue,
    /// Has the disk queue's descriptor.
    poller: Poller,
    buffers: LentFile,
    completions: Vec<Completion>,
    recorder: Recorder,
}

impl DataPath for Worker {
    /// Its work is over once the device has been stopped.
    fn turn(&mut self) -> anyhow::Result<Option<Turn>> {
        let (started, completed) = (self.start_requests()?, self.finish_requests());
        let (has_worked, in_flight) = (started + completed > 0, self.disk_queue.in_flight());
        let goes_on = !self.queue.has_ended() || in_flight > 0;
        Ok(goes_on.then_some(Turn { has_worked, completed, in_flight, may_linger: true }))
    }

    fn sleep(&mut self) {
        self.poller.collect(false, drop);
        self.disk_queue.arm();
        let timeout = self.queue.is_backed_up().then_some(RETRY_INTERVAL);
        wait_for_any([self.queue.event(), self.poller.event()], timeout);
    }
}

impl Worker {
    /// Returns how many it has taken.
    fn start_requests(&mut self) -> anyhow::Result<usize> {
        self.queue.submit();
        let mut count = 0;
        while let Some(io) = self.queue.next_request()? {
            if let Err(error) = request::submit(io, &self.buffers, &mut self.disk_queue) {
                self.recorder.note_answers(1);
                self.fail(io.tag, &error);
            }
            count += 1;
        }
        Ok(count)
    }

    /// Returns how many the disk has completed.
    fn finish_requests(&mut self) -> usize {
        let mut completions = std::mem::take(&mut self.completions);
        let count = self.disk_queue.poll(&mut completions);
        for Completion { user_data, result, .. } in completions.drain(..) {
            let (tag, moved_bytes) = request::identify(user_data);
            match result {
                Ok(()) => self.queue.complete(tag, Ok(moved_bytes)),
                Err(error) => self.fail(tag, &error),
            }
        }
        self.completions = completions;
        self.recorder.note_answers(count as u64);
        self.recorder.note_copies(self.disk_queue.copied());
        count
    }

    #[cold]
    fn fail(&mut self, tag: Tag, error: &Error) {
        self.recorder.note_failure(error);
        self.queue.complete(tag, Err(request::errno(error)));
    }
}
