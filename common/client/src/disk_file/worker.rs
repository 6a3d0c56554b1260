//! The thread that has a [`DiskFile`](super::DiskFile)'s queue, since a queue cannot change threads.

use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use zcstore_os::spawn_thread;

use crate::blocking::BlockingQueue;
use crate::sync::lock;
use crate::{Completion, Disk, DiskQueue, Error, Request};

pub struct Worker {
    requests: Option<Sender<Request>>,
    /// The lock only makes the handle `Sync`.
    completions: Mutex<Receiver<Completion>>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    pub fn start(disk: Disk, depth: usize) -> Result<Self, Error> {
        let ((requests, inbox), (outbox, completions)) = (mpsc::channel(), mpsc::channel());
        let (tell_opened, opened) = mpsc::channel();
        let run = move || match disk.open_queue(depth) {
            Ok(queue) if tell_opened.send(Ok(())).is_ok() => serve(queue, &inbox, &outbox),
            opened => drop(tell_opened.send(opened.map(drop))),
        };
        let thread = Some(spawn_thread("disk file", run).map_err(Error::resources)?);
        let worker = Self { requests: Some(requests), completions: completions.into(), thread };
        opened.recv().map_err(|_| has_died())?.map(|()| worker)
    }

    /// Closes the queue.
    pub fn stop(&mut self) {
        self.requests = None;
        // A panic there has been printed already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl BlockingQueue for Worker {
    fn submit(&mut self, request: Request) {
        // If the thread has died, `next_completion` says so.
        let _ = self.requests.as_ref().map(|requests| requests.send(request));
    }

    fn next_completion(&mut self) -> Result<Completion, Error> {
        lock(&self.completions).recv().map_err(|_| has_died())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}

fn has_died() -> Error {
    Error::Resources("the thread of a disk file has ended".into())
}

fn serve(mut queue: DiskQueue, inbox: &Receiver<Request>, outbox: &Sender<Completion>) {
    let mut completions = Vec::new();
    loop {
        let first = match queue.in_flight() {
            0 => inbox.recv().map(Some),
            _ => Ok(None),
        };
        let Ok(first) = first else { return };
        for request in first.into_iter().chain(inbox.try_iter()) {
            queue.submit_or_complete(request, &mut completions);
        }
        queue.wait(&mut completions, Duration::MAX);
        // The handle outlives this thread.
        completions.drain(..).for_each(|completion| drop(outbox.send(completion)));
    }
}
