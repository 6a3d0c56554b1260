//! Many tenants' loads from one thread, through the client library.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use zcstore_client::{Buffer, Completion, Connection, Queue, Request};
use zcstore_harness::Deployment;
use zcstore_os::Pacer;

use crate::rig::Rig;

/// One tenant's random reads, a fixed number at a time.
pub struct Reader {
    queue: Queue,
    /// They are used in turn.
    idle: VecDeque<Buffer>,
    depth: usize,
    capacity: u64,
}

impl Reader {
    pub fn connect(channel: &str, depth: usize, bytes: usize) -> Result<Self> {
        Self::new(channel, depth, depth, bytes)
    }

    pub fn new(channel: &str, depth: usize, buffers: usize, bytes: usize) -> Result<Self> {
        let connection = Connection::open(&Deployment::options(channel))?;
        let (idle, capacity) = (connection.lend(buffers, bytes)?, connection.geometry().capacity);
        Ok(Self { queue: connection.open_queue(depth)?, idle: idle.into(), depth, capacity })
    }

    fn submit(&mut self, rng: &mut fastrand::Rng) -> Result<()> {
        while self.queue.in_flight() < self.depth
            && let Some(buffer) = self.idle.pop_front()
        {
            let bytes = buffer.len() as u64;
            self.queue.submit(Request::read(rng.u64(..self.capacity / bytes) * bytes, buffer))?;
        }
        self.queue.send();
        Ok(())
    }

    fn take(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        for completion in completions.drain(..) {
            completion.result?;
            self.idle.push_back(completion.buffer.context("a read lost its buffer")?);
        }
        Ok(())
    }

    /// Waits for what is in flight.
    fn drain(&mut self) -> Result<()> {
        let mut completions = Vec::new();
        while self.queue.wait(&mut completions, Duration::MAX) > 0 {}
        self.take(&mut completions)
    }

    /// One with a single buffer, which it has used, so that it is idle and not just new.
    pub fn idle(channel: &str, depth: usize, bytes: usize) -> Result<Self> {
        let mut reader = Self::new(channel, depth, 1, bytes)?;
        for _ in 0..2 {
            reader.submit(&mut fastrand::Rng::new())?;
            reader.drain()?;
        }
        Ok(reader)
    }
}

/// Runs all of `readers` on the host's core, and returns each one's IOPS.
pub fn drive(rig: &Rig, readers: &mut [Reader]) -> Result<Vec<f64>> {
    let (mut rng, mut pacer, mut completions) =
        (fastrand::Rng::new(), Pacer::default(), Vec::new());
    let mut run = |duration| -> Result<Vec<f64>> {
        let (start, mut counts) = (Instant::now(), vec![0; readers.len()]);
        while let now = Instant::now()
            && now - start < duration
        {
            let (mut has_worked, mut completed) = (false, 0);
            for (reader, count) in readers.iter_mut().zip(&mut counts) {
                *count += reader.queue.poll(&mut completions);
                completed += completions.len();
                reader.take(&mut completions)?;
                has_worked |= reader.queue.in_flight() < reader.depth;
                reader.submit(&mut rng)?;
            }
            if has_worked {
                pacer.worked()
            } else {
                pacer.idle()
            }
            pacer.hand_over(completed, now);
        }
        let seconds = start.elapsed().as_secs_f64();
        Ok(counts.into_iter().map(|count| count as f64 / seconds).collect())
    };
    run(rig.warmup())?;
    let rates = run(rig.duration)?;
    readers.iter_mut().try_for_each(Reader::drain)?;
    Ok(rates)
}
