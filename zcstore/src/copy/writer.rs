//! How `zcstore put` changes the volume.

use std::ops::Range;
use std::time::Duration;

use anyhow::Context;
use zcstore_client::{Buffer, Completion, Disk, DiskQueue, Request};

use super::{CHUNK_BYTES, DEPTH};

/// Zeros are gathered up to this many, so that a failure shows before the end of a long pipe.
const MAX_ZEROS: u64 = 1 << 30;

/// Keeps changes in flight. Each has its offset as its user data.
pub struct Writer {
    queue: DiskQueue,
    idle: Vec<Buffer>,
    /// Zeros that have yet to be sent. The volume may hold anything there, so none is ever skipped.
    zeros: Range<u64>,
    completions: Vec<Completion>,
}

impl Writer {
    pub fn new(disk: &Disk) -> anyhow::Result<Self> {
        let idle = disk.lend(DEPTH, CHUNK_BYTES)?;
        Ok(Self { queue: disk.open_queue(DEPTH)?, idle, zeros: 0..0, completions: Vec::new() })
    }

    pub fn take_buffer(&mut self) -> anyhow::Result<Buffer> {
        self.wait_until(|writer| !writer.idle.is_empty())?;
        self.idle.pop().context("there is no memory left for a buffer")
    }

    pub fn write(&mut self, range: Range<u64>, buffer: Buffer) -> anyhow::Result<()> {
        self.submit(
            range.start,
            Request::write(range.start, buffer).length((range.end - range.start) as usize),
        )
    }

    pub fn zero(&mut self, range: Range<u64>, unused: Buffer) -> anyhow::Result<()> {
        self.idle.push(unused);
        if self.zeros.end != range.start || self.zeros.end - self.zeros.start >= MAX_ZEROS {
            self.send_zeros()?;
            self.zeros.start = range.start;
        }
        self.zeros.end = range.end;
        Ok(())
    }

    pub fn skip(&mut self, unused: Buffer) {
        self.idle.push(unused);
    }

    fn send_zeros(&mut self) -> anyhow::Result<()> {
        let Range { start, end } = std::mem::take(&mut self.zeros);
        self.submit(start, Request::write_zeroes(start, (end - start) as usize))
    }

    fn submit(&mut self, offset: u64, request: Request) -> anyhow::Result<()> {
        self.wait_until(|writer| writer.queue.in_flight() < DEPTH)?;
        self.queue.submit(request.user_data(offset))?;
        // This sends it, before the next read of a pipe can block.
        self.collect(Duration::ZERO)
    }

    fn wait_until(&mut self, is_enough: impl Fn(&Self) -> bool) -> anyhow::Result<()> {
        while !is_enough(self) && self.queue.in_flight() > 0 {
            self.collect(Duration::MAX)?;
        }
        Ok(())
    }

    fn collect(&mut self, timeout: Duration) -> anyhow::Result<()> {
        self.queue.wait(&mut self.completions, timeout);
        for Completion { user_data, result, buffer, .. } in self.completions.drain(..) {
            result.with_context(|| format!("cannot write at offset {user_data}"))?;
            self.idle.extend(buffer);
        }
        Ok(())
    }

    pub fn finish(mut self) -> anyhow::Result<()> {
        self.send_zeros()?;
        self.wait_until(|_| false)?;
        self.queue.submit(Request::flush())?;
        self.queue.wait(&mut self.completions, Duration::MAX);
        self.completions
            .drain(..)
            .try_for_each(|flush| flush.result)
            .context("cannot flush the volume")
    }
}
