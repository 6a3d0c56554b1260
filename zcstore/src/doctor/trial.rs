//! One check's hold on the volume, and its way of moving data and verifying it.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use zcstore_client::{Buffer, Completion, Disk, DiskFile, DiskOptions, DiskQueue, Request};

/// How long a wrong buffer is given to become right, which tells late payload from wrong payload.
const SETTLE_TIME: Duration = Duration::from_millis(200);
/// What follows a transfer in its buffer, and must stay as it is.
const GUARD: u8 = 0xA5;
const GUARD_BYTES: usize = 4096;

/// What the checks connect to, and what they may do there.
pub struct Scope {
    pub options: DiskOptions,
    pub area_bytes: usize,
    pub region_bytes: usize,
    pub writes: bool,
    pub may_overwrite: bool,
}

/// Returns a few words on what it tried.
pub type Check = fn(&mut Trial<'_>) -> Result<String>;

pub struct Trial<'a> {
    pub scope: &'a Scope,
    pub disk: Disk,
    /// What the start of the volume holds, wherever it is going to be read.
    pub expected: Vec<u8>,
    pub rng: fastrand::Rng,
    /// Those that the check itself has brought about.
    pub reconnects: u64,
}

impl<'a> Trial<'a> {
    pub fn run(scope: &'a Scope, check: Check) -> Result<String> {
        let disk = Disk::open(&scope.options)?;
        // A reload or a restart can have given the name to another volume.
        ensure!(
            !scope.writes || scope.may_overwrite || disk.geometry().scratch,
            "the volume is no longer a scratch volume, and is left alone"
        );
        let mut trial = Self {
            scope,
            disk,
            expected: vec![0; scope.area_bytes],
            rng: fastrand::Rng::new(),
            reconnects: 0,
        };
        if !scope.writes {
            DiskFile::new(&trial.disk)?.read_at(&mut trial.expected, 0)?;
        }
        let outcome = check(&mut trial).and_then(|what| trial.flush().map(|()| what));
        let losses = trial.disk.outages().reconnects.saturating_sub(trial.reconnects);
        let closed = trial.disk.close();
        let what = outcome?;
        ensure!(losses == 0, "the connection was lost {losses} times; the log says why");
        closed?;
        Ok(what)
    }

    /// A volume can take writes and return them, and yet be unable to keep them.
    fn flush(&self) -> Result<()> {
        if self.scope.writes {
            let mut queue = self.disk.open_queue(1)?;
            queue.submit(Request::flush())?;
            complete(&mut queue, |_| Ok(())).context("cannot flush")?;
        }
        Ok(())
    }

    /// The nearest length that a request can have without being copied, rounded down.
    pub fn fit(&self, bytes: usize) -> usize {
        let geometry = self.disk.geometry();
        let unit = geometry.io_alignment;
        (bytes.min(geometry.max_transfer).min(self.scope.area_bytes) / unit * unit).max(unit)
    }

    /// Up to `count` ranges of `bytes` that do not overlap, in no order.
    pub fn ranges(&mut self, count: usize, bytes: usize) -> Vec<Range<usize>> {
        let places = self.scope.area_bytes / bytes;
        let first = self.rng.usize(..=places.saturating_sub(count));
        let mut ranges: Vec<_> =
            (first..places).take(count).map(|it| it * bytes..(it + 1) * bytes).collect();
        self.rng.shuffle(&mut ranges);
        ranges
    }

    /// Fills the ranges with new data if writes are allowed. All are in flight at once.
    pub fn write(
        &mut self,
        queue: &mut DiskQueue,
        buffers: &mut Vec<Buffer>,
        ranges: &[Range<usize>],
    ) -> Result<()> {
        if !self.scope.writes {
            return Ok(());
        }
        for (range, mut buffer) in ranges.iter().zip(buffers.drain(..ranges.len())) {
            self.rng.fill(&mut self.expected[range.clone()]);
            buffer[..range.len()].copy_from_slice(&self.expected[range.clone()]);
            queue.submit(Request::write(range.start as u64, buffer).length(range.len()))?;
        }
        complete(queue, |completion| {
            buffers.extend(completion.buffer);
            Ok(())
        })
    }

    /// Submits a read of each range, into a buffer in which every byte is wrong.
    pub fn start_reads(
        &self,
        queue: &mut DiskQueue,
        buffers: &mut Vec<Buffer>,
        ranges: &[Range<usize>],
    ) -> Result<()> {
        for (index, (range, mut buffer)) in
            ranges.iter().zip(buffers.drain(..ranges.len())).enumerate()
        {
            let (data, rest) = buffer.split_at_mut(range.len());
            data.iter_mut()
                .zip(&self.expected[range.clone()])
                .for_each(|(byte, right)| *byte = !right);
            rest.iter_mut().take(GUARD_BYTES).for_each(|byte| *byte = GUARD);
            queue.submit(
                Request::read(range.start as u64, buffer)
                    .length(range.len())
                    .user_data(index as u64),
            )?;
        }
        Ok(())
    }

    /// Verifies each of those reads the moment that it completes.
    pub fn finish_reads(
        &self,
        queue: &mut DiskQueue,
        buffers: &mut Vec<Buffer>,
        ranges: &[Range<usize>],
    ) -> Result<()> {
        complete(queue, |Completion { user_data, buffer, .. }| {
            let (range, buffer) =
                (&ranges[user_data as usize], buffer.context("a buffer did not come back")?);
            let (bytes, offset, right) = (range.len(), range.start, &self.expected[range.clone()]);
            // The last byte first, since it is the last to arrive.
            let is_right = || {
                std::hint::black_box(&buffer)[bytes - 1] == right[bytes - 1]
                    && buffer[..bytes] == *right
            };
            if !is_right() {
                std::thread::sleep(SETTLE_TIME);
                let fault = if is_right() {
                    "completed before its data had arrived"
                } else {
                    "brought wrong data"
                };
                bail!("a read of {bytes} bytes at offset {offset} {fault}");
            }
            let is_guarded = buffer[bytes..].iter().take(GUARD_BYTES).all(|&byte| byte == GUARD);
            buffers.push(buffer);
            is_guarded
                .then_some(())
                .ok_or_else(|| anyhow!("a read of {bytes} bytes changed the memory after it"))
        })
    }

    /// Writes the ranges if that is allowed, reads them, and verifies them.
    pub fn round_trip(
        &mut self,
        queue: &mut DiskQueue,
        buffers: &mut Vec<Buffer>,
        ranges: &[Range<usize>],
    ) -> Result<()> {
        self.write(queue, buffers, ranges)?;
        self.start_reads(queue, buffers, ranges)?;
        self.finish_reads(queue, buffers, ranges)
    }
}

/// Passes on every completion until the queue is empty, or until one is an error.
pub fn complete(
    queue: &mut DiskQueue,
    mut each: impl FnMut(Completion) -> Result<()>,
) -> Result<()> {
    let mut completions = Vec::new();
    while queue.wait(&mut completions, Duration::MAX) > 0 {
        for completion in completions.drain(..) {
            completion.result.clone()?;
            each(completion)?;
        }
    }
    Ok(())
}
