//! How far a long job has come, and whether anybody still wants it.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// The job's thread and whoever waits for it share one.
#[derive(Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
    is_cancelled: AtomicBool,
    is_wanted: Option<Box<dyn Fn() -> bool + Send + Sync>>,
}

impl Progress {
    /// For a job whose client can be asked whether it still waits.
    pub fn asking(is_wanted: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { is_wanted: Some(Box::new(is_wanted)), ..Self::default() }
    }

    /// Call just before a change, once what it applies to has been found and locked. A target that was
    /// frozen must not carry out a command that its client has since repeated elsewhere.
    pub fn confirm(&self) -> io::Result<()> {
        if self.is_wanted.as_ref().is_none_or(|is_wanted| is_wanted()) {
            Ok(())
        } else {
            Err(gone())
        }
    }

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
        if self.is_cancelled.load(Relaxed) { Err(gone()) } else { Ok(()) }
    }
}

fn gone() -> io::Error {
    io::Error::other("its client has gone")
}
