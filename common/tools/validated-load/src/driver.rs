//! The load's thread.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use zcstore_client::{Buffer, Disk, DiskQueue, Request};

use crate::{DEPTH, Latencies};

const BLOCK: usize = 4096;
/// Longer than a Disk waits for a lost target.
const TIMEOUT: Duration = Duration::from_secs(300);

pub struct Driver {
    queue: DiskQueue,
    idle: Vec<Buffer>,
    /// What the volume holds once the writes in flight have completed.
    content: Vec<[u8; BLOCK]>,
    /// By serial number.
    in_flight: BTreeMap<u64, Submitted>,
    submitted: u64,
    latencies: Latencies,
    rng: fastrand::Rng,
}

struct Submitted {
    block: usize,
    at: Instant,
}

impl Driver {
    pub fn new(disk: &Disk, bytes: usize, seed: u64) -> Result<Self> {
        ensure!(bytes / BLOCK > DEPTH, "the load needs more than {DEPTH} blocks");
        Ok(Self {
            idle: disk.lend(DEPTH, BLOCK)?,
            queue: disk.open_queue(DEPTH)?,
            content: vec![[0; BLOCK]; bytes / BLOCK],
            in_flight: BTreeMap::new(),
            submitted: 0,
            latencies: Latencies::default(),
            rng: fastrand::Rng::with_seed(seed),
        })
    }

    /// Runs until nobody can ask any more.
    pub fn run(mut self, asked: &Receiver<Sender<Latencies>>) -> Result<Vec<u8>> {
        loop {
            match asked.try_recv() {
                Ok(tell) => {
                    let goal = self.submitted + 8 * DEPTH as u64;
                    while self.in_flight.keys().next().unwrap_or(&self.submitted) < &goal {
                        self.submit_random()?;
                    }
                    let _ = tell.send(std::mem::take(&mut self.latencies));
                }
                Err(TryRecvError::Empty) => self.submit_random()?,
                Err(TryRecvError::Disconnected) => break,
            }
        }
        self.drain()?;
        (0..self.content.len()).try_for_each(|block| self.submit(block, false))?;
        self.drain()?;
        Ok(self.content.into_flattened())
    }

    fn submit_random(&mut self) -> Result<()> {
        let (block, is_write) = (self.rng.usize(..self.content.len()), self.rng.bool());
        // Requests in flight are unordered.
        if self.in_flight.values().any(|it| it.block == block) {
            return Ok(());
        }
        self.submit(block, is_write)
    }

    fn submit(&mut self, block: usize, is_write: bool) -> Result<()> {
        let mut buffer = loop {
            match self.idle.pop() {
                Some(buffer) => break buffer,
                None => self.complete()?,
            }
        };
        // Before a read too, so that one that moves nothing is noticed.
        self.rng.fill(&mut buffer);
        let offset = (block * BLOCK) as u64;
        let request = if is_write {
            self.content[block].copy_from_slice(&buffer);
            Request::write(offset, buffer)
        } else {
            Request::read(offset, buffer)
        };
        self.queue.submit(request.user_data(self.submitted)).map_err(|it| it.error)?;
        self.in_flight.insert(self.submitted, Submitted { block, at: Instant::now() });
        self.submitted += 1;
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        while !self.in_flight.is_empty() {
            self.complete()?;
        }
        Ok(())
    }

    fn complete(&mut self) -> Result<()> {
        let mut completions = Vec::new();
        ensure!(
            self.queue.wait(&mut completions, TIMEOUT) > 0,
            "no request has completed in {TIMEOUT:?}"
        );
        for completion in completions {
            let Submitted { block, at } = self
                .in_flight
                .remove(&completion.user_data)
                .context("a request has completed twice")?;
            completion.result.with_context(|| format!("a request for block {block} has failed"))?;
            let (buffer, time) =
                (completion.buffer.context("a buffer was not returned")?, at.elapsed());
            ensure!(
                *buffer == self.content[block],
                "block {block} is not what was last written to it"
            );
            self.idle.push(buffer);
            self.latencies.requests += 1;
            self.latencies.total += time;
            self.latencies.longest = self.latencies.longest.max(time);
        }
        Ok(())
    }
}
