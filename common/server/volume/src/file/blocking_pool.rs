//! One volume's threads for blocking calls: flushes, discards, zeroing, and reads and writes where
//! there is no io_uring.

use std::io;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};

use zcstore_os::spawn_thread;
use zcstore_protocol::{Operation, Status};

use super::handoff::Handoff;
use super::storage::Storage;

/// A handle on the threads, which end with the last of these.
#[derive(Clone)]
pub struct BlockingPool {
    jobs: Sender<Handoff>,
    flushes: Sender<Handoff>,
}

impl BlockingPool {
    pub fn start(storage: &Arc<Storage>, threads: usize) -> io::Result<Self> {
        let ((jobs, waiting), (flushes, unflushed)) = (mpsc::channel(), mpsc::channel());
        let waiting = Arc::new(Mutex::new(waiting));
        for _ in 0..threads {
            let (storage, waiting, flushes) = (storage.clone(), waiting.clone(), flushes.clone());
            spawn_thread("disk", move || work(&storage, &waiting, &flushes))?;
        }
        let storage = storage.clone();
        spawn_thread("flusher", move || flush(&storage, &unflushed))?;
        Ok(Self { jobs, flushes })
    }

    pub fn run(&self, handoff: Handoff) {
        let is_flush = handoff.operation.job.operation == Operation::Flush;
        let sent = if is_flush { &self.flushes } else { &self.jobs }.send(handoff);
        sent.expect("the threads outlive their handles");
    }
}

fn work(storage: &Storage, waiting: &Mutex<Receiver<Handoff>>, flushes: &Sender<Handoff>) {
    let next = || waiting.lock().unwrap_or_else(PoisonError::into_inner).recv().ok();
    while let Some(handoff) = next() {
        match storage.carry_out(&handoff.operation, handoff.memory.as_ref()) {
            Ok(())
                if handoff.operation.job.is_forced
                    && handoff.operation.job.operation.modifies() =>
            {
                flushes.send(handoff).expect("the flusher outlives its senders");
            }
            Ok(()) => handoff.finish(Status::OK),
            Err(error) => {
                let status = storage.failure(&handoff.operation.job, &error);
                handoff.finish(status);
            }
        }
    }
}

/// One sync answers all who were waiting when it began, and nobody who came later.
fn flush(storage: &Storage, unflushed: &Receiver<Handoff>) {
    while let Ok(first) = unflushed.recv() {
        let batch: Vec<_> = [first].into_iter().chain(unflushed.try_iter()).collect();
        let status = storage.flush();
        batch.into_iter().for_each(|handoff| handoff.finish(status));
    }
}
