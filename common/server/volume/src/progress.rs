//! How far a long job has come, and whether anybody still wants it.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// The job's thread and whoever waits for it share one.
#[derive(Debug, Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
    is_cancelled: AtomicBool,
}

impl Progress {
    /// The bytes that are done, and those that there are.
    pub fn get(&self) -> (u64, u64) {
        (self.done.load(Relaxed), self.total.load(Relaxed))
    }

    /// Has the job fail at its next step.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    pub(crate) fn set(&self, done: u64, total: u64) -> io::Result<()> {
        self.done.store(done, Relaxed);
        self.total.store(total, Relaxed);
        if self.is_cancelled.load(Relaxed) {
            Err(io::Error::other("its client has gone"))
        } else {
            Ok(())
        }
    }
}
