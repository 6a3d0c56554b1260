//! Blocking calls on plain slices, which copy through buffers of their own.

use std::ops::Range;

use crate::{Buffer, Completion, Error, Geometry, Request};

/// A long call keeps this many requests of this size in flight.
pub const DEPTH: usize = 4;
pub const BUFFER_BYTES: usize = 512 << 10;

/// A disk's queue, on this thread or another.
pub trait BlockingQueue {
    /// A request that is rejected completes with that error.
    fn submit(&mut self, request: Request);

    fn next_completion(&mut self) -> Result<Completion, Error>;
}

pub struct Copier<Q> {
    pub queue: Q,
    pub idle: Vec<Buffer>,
}

impl<Q: BlockingQueue> Copier<Q> {
    pub fn read_at(
        &mut self,
        geometry: &Geometry,
        data: &mut [u8],
        offset: u64,
    ) -> Result<(), Error> {
        let read = |at, part: Range<usize>, buffer| Request::read(at, buffer).length(part.len());
        self.run(geometry, offset, data.len(), read, |part, buffer| {
            data[part.clone()].copy_from_slice(&buffer[..part.len()])
        })
    }

    pub fn write_at(&mut self, geometry: &Geometry, data: &[u8], offset: u64) -> Result<(), Error> {
        let write = |at, part: Range<usize>, mut buffer: Buffer| {
            buffer[..part.len()].copy_from_slice(&data[part.clone()]);
            Request::write(at, buffer).length(part.len())
        };
        self.run(geometry, offset, data.len(), write, |_, _| ())
    }

    /// For a request without a buffer.
    pub fn run_one(&mut self, request: Request) -> Result<(), Error> {
        self.queue.submit(request);
        self.queue.next_completion()?.result
    }

    /// Covers `length` bytes with requests. After a failure it starts no more.
    fn run(
        &mut self,
        geometry: &Geometry,
        offset: u64,
        length: usize,
        make: impl Fn(u64, Range<usize>, Buffer) -> Request,
        mut done: impl FnMut(Range<usize>, &[u8]),
    ) -> Result<(), Error> {
        geometry.check_range(offset, length as u64)?;
        // A first part that ends on a block boundary lets all the others go without a second copy.
        let unit = geometry.io_alignment.min(BUFFER_BYTES) as u64;
        let part_at = |start: usize| match (offset + start as u64) % unit {
            0 => start..length.min(start + BUFFER_BYTES),
            within => start..length.min(start + (unit - within) as usize),
        };
        let (mut next, mut in_flight, mut outcome) = (0, 0, Ok(()));
        loop {
            while outcome.is_ok()
                && next < length
                && let Some(buffer) = self.idle.pop()
            {
                let part = part_at(next);
                let request = make(offset + next as u64, part.clone(), buffer);
                self.queue.submit(request.user_data(next as u64));
                (next, in_flight) = (part.end, in_flight + 1);
            }
            if in_flight == 0 {
                let shortage = || Error::Resources("the handle has lost its buffers".into());
                return outcome.and_then(|()| (next == length).then_some(()).ok_or_else(shortage));
            }
            let completion = self.queue.next_completion()?;
            in_flight -= 1;
            if let (Ok(()), Some(buffer)) = (&completion.result, &completion.buffer) {
                done(part_at(completion.user_data as usize), buffer);
            }
            outcome = outcome.and(completion.result);
            self.idle.extend(completion.buffer);
        }
    }
}
