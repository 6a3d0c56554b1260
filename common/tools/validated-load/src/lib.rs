//! Random 4 KiB writes and reads on a Disk, in the background, while something is made to fail.
//! Every read must return the last write that was acknowledged.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod driver;

use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use zcstore_client::Disk;
use zcstore_os::spawn_thread;

use self::driver::Driver;

/// How many requests it keeps in flight.
pub const DEPTH: usize = 16;

/// The requests that completed in some stretch of time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Latencies {
    /// How many.
    pub requests: u32,
    /// The sum of their times.
    pub total: Duration,
    /// The time of the slowest.
    pub longest: Duration,
}

impl Latencies {
    /// Their average time.
    pub fn mean(&self) -> Duration {
        self.total / self.requests.max(1)
    }
}

/// A running load. If it is dropped, it finishes by itself.
pub struct ValidatedLoad {
    questions: Sender<Sender<Latencies>>,
    thread: Option<JoinHandle<Result<Vec<u8>>>>,
}

impl ValidatedLoad {
    /// Uses the first `bytes` of the volume, which must be zeros.
    pub fn start(disk: Disk, bytes: usize, seed: u64) -> Result<Self> {
        let (questions, asked) = mpsc::channel();
        let thread = spawn_thread("load", move || {
            let content = Driver::new(&disk, bytes, seed)?.run(&asked)?;
            disk.close()?;
            Ok(content)
        })?;
        Ok(Self { questions, thread: Some(thread) })
    }

    /// Waits until the requests that are in flight have completed, and several times as many after
    /// them. Returns the latencies since the last call, or why the load has failed.
    pub fn checkpoint(&mut self) -> Result<Latencies> {
        let (tell, told) = mpsc::channel();
        // If it has failed, `tell` is dropped unanswered.
        drop(self.questions.send(tell));
        told.recv().or_else(|_| join(self.thread.take()).and(Err(anyhow!("the load has ended"))))
    }

    /// Stops, checks every block, and closes the Disk. Returns what the volume must begin with.
    pub fn finish(self) -> Result<Vec<u8>> {
        drop(self.questions);
        join(self.thread)
    }
}

fn join(thread: Option<JoinHandle<Result<Vec<u8>>>>) -> Result<Vec<u8>> {
    thread.context("the load has failed")?.join().ok().context("the load has panicked")?
}
