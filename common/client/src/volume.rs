//! Blocking calls on plain slices.

use std::ops::Range;
use std::time::Duration;

use crate::{Access, Buffer, Connection, Error, Geometry, Options, Queue, Request};

/// A long call keeps this many requests of this size in flight.
const DEPTH: usize = 16;
const BUFFER_BYTES: usize = 128 << 10;

/// A volume that is used like a file: at any offset and length, one blocking call at a time.
///
/// It copies through buffers of its own, where a [`Queue`] copies nothing. Like a queue, it stays on
/// the thread that opened it.
///
/// To change part of a block it reads the block and writes it back, which could undo another
/// client's write. So it first [claims](Access::Exclusive) the volume, until it is closed. That call
/// fails with [`Cause::Claimed`](crate::Cause::Claimed) if there is another writer.
#[derive(Debug)]
pub struct Volume {
    queue: Queue,
    idle: Vec<Buffer>,
    buffer_bytes: usize,
    geometry: Geometry,
    connection: Connection,
}

impl Volume {
    /// Connects.
    pub fn open(options: &Options) -> Result<Self, Error> {
        Self::new(Connection::open(options)?)
    }

    /// Uses a connection that is open already.
    pub fn new(connection: Connection) -> Result<Self, Error> {
        let geometry = connection.geometry();
        let buffer_bytes = BUFFER_BYTES.clamp(geometry.io_alignment, geometry.max_transfer);
        let idle = connection.lend(DEPTH, buffer_bytes)?;
        Ok(Self { queue: connection.open_queue(DEPTH)?, idle, buffer_bytes, geometry, connection })
    }

    /// The volume's size and alignment.
    pub fn geometry(&self) -> Geometry {
        self.geometry
    }

    /// Fills `data` from `offset`.
    pub fn read_at(&mut self, data: &mut [u8], offset: u64) -> Result<(), Error> {
        let wanted = self.range(offset, data.len() as u64)?;
        let unit = self.geometry.io_alignment as u64;
        let blocks = wanted.start / unit * unit..wanted.end.next_multiple_of(unit);
        let read = |at, length, buffer| Request::read(at, buffer).length(length);
        self.run(blocks, read, |at, buffer| {
            let (start, end) = (at.max(offset), wanted.end.min(at + buffer.len() as u64));
            let part = &buffer[(start - at) as usize..(end - at) as usize];
            data[(start - offset) as usize..][..part.len()].copy_from_slice(part);
        })
    }

    /// Stores `data` at `offset`. After an error, any part of it may have been stored.
    pub fn write_at(&mut self, data: &[u8], offset: u64) -> Result<(), Error> {
        let part = |at: u64, length: usize| &data[(at - offset) as usize..][..length];
        let whole = self.patch_ends(offset, data.len() as u64, |at, it| {
            it.copy_from_slice(part(at, it.len()))
        })?;
        let write = |at, length, mut buffer: Buffer| {
            buffer[..length].copy_from_slice(part(at, length));
            Request::write(at, buffer).length(length)
        };
        self.run(whole, write, |_, _| ())
    }

    /// Makes a range read as zeros.
    pub fn write_zeroes(&mut self, offset: u64, length: u64) -> Result<(), Error> {
        let whole = self.patch_ends(offset, length, |_, part| part.fill(0))?;
        self.run_without_buffers(whole, Request::write_zeroes)
    }

    /// Lets the volume forget the whole blocks in a range.
    pub fn discard(&mut self, offset: u64, length: u64) -> Result<(), Error> {
        let whole = self.whole_blocks(&self.range(offset, length)?);
        self.run_without_buffers(whole, Request::discard)
    }

    /// Makes every change so far survive a loss of power.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.run_one(Request::flush())
    }

    /// Closes the connection. It does not flush.
    pub fn close(self) -> Result<(), Error> {
        drop(self.queue);
        self.connection.close()
    }

    /// If the claim is refused, it shares the volume again.
    fn claim(&mut self) -> Result<(), Error> {
        let control = &self.connection.control;
        crate::polling::block_on(&*control.clock, control.close())?;
        let (connection, outcome) = match self.connection.open_again(Access::Exclusive) {
            Ok(connection) => (connection, Ok(())),
            Err(refusal) => (self.connection.open_again(Access::ReadWrite)?, Err(refusal)),
        };
        *self = Self::new(connection)?;
        outcome
    }

    fn range(&self, offset: u64, length: u64) -> Result<Range<u64>, Error> {
        let capacity = self.geometry.capacity;
        match offset.checked_add(length) {
            Some(end) if end <= capacity => Ok(offset..end),
            _ => Err(Error::Invalid(format!(
                "{length} bytes at offset {offset} reach outside the volume, which spans 0 to {capacity}"
            ))),
        }
    }

    /// The middle of `range`; what is left on either side lies within one block.
    fn whole_blocks(&self, range: &Range<u64>) -> Range<u64> {
        let unit = self.geometry.io_alignment as u64;
        let start = range.start.next_multiple_of(unit).min(range.end);
        start..(range.end / unit * unit).max(start)
    }

    /// Has `change` fill the parts of blocks at a range's ends, and returns the rest.
    fn patch_ends(
        &mut self,
        offset: u64,
        length: u64,
        change: impl Fn(u64, &mut [u8]),
    ) -> Result<Range<u64>, Error> {
        let range = self.range(offset, length)?;
        if self.whole_blocks(&range) != range
            && self.connection.options.access == Access::ReadWrite
            && !self.geometry.read_only
        {
            self.claim()?;
        }
        let (whole, unit) = (self.whole_blocks(&range), self.geometry.io_alignment);
        for end in [range.start..whole.start, whole.end..range.end] {
            if !end.is_empty() {
                let (mut block, within) = (vec![0; unit], end.start % unit as u64);
                self.read_at(&mut block, end.start - within)?;
                change(end.start, &mut block[within as usize..][..(end.end - end.start) as usize]);
                self.write_at(&block, end.start - within)?;
            }
        }
        Ok(whole)
    }

    /// Covers `range` with reads or writes. After a failure it starts no more.
    fn run(
        &mut self,
        range: Range<u64>,
        make: impl Fn(u64, usize, Buffer) -> Request,
        mut done: impl FnMut(u64, &[u8]),
    ) -> Result<(), Error> {
        let (mut next, mut outcome, mut completions) =
            (range.start, self.queue.status(), Vec::new());
        loop {
            while outcome.is_ok()
                && next < range.end
                && let Some(buffer) = self.idle.pop()
            {
                let length = (range.end - next).min(self.buffer_bytes as u64);
                if let Err(rejected) =
                    self.queue.submit(make(next, length as usize, buffer).user_data(next))
                {
                    self.idle.extend(rejected.buffer);
                    outcome = Err(rejected.error);
                }
                next += length;
            }
            if self.queue.wait(&mut completions, Duration::MAX) == 0 {
                return outcome;
            }
            for completion in completions.drain(..) {
                if let (Ok(()), Some(buffer)) = (&completion.result, &completion.buffer) {
                    done(completion.user_data, buffer);
                }
                outcome = outcome.and(completion.result);
                self.idle.extend(completion.buffer);
            }
        }
    }

    fn run_without_buffers(
        &mut self,
        range: Range<u64>,
        make: fn(u64, usize) -> Request,
    ) -> Result<(), Error> {
        let (step, end) = (self.geometry.max_discard, range.end);
        range
            .step_by(step)
            .try_for_each(|at| self.run_one(make(at, (end - at).min(step as u64) as usize)))
    }

    fn run_one(&mut self, request: Request) -> Result<(), Error> {
        self.queue.submit(request).map_err(|rejected| rejected.error)?;
        let mut completions = Vec::new();
        self.queue.wait(&mut completions, Duration::MAX);
        completions.into_iter().try_for_each(|completion| completion.result)
    }
}
