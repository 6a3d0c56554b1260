//! Blocking calls on a disk.

mod worker;

use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use zcstore_protocol::Refusal;
use zcstore_protocol::control::Cause;

use self::worker::Worker;
use crate::{Buffer, Disk, Error, Request};

/// A long call keeps this many requests of this size in flight.
const DEPTH: usize = 16;
const BUFFER_BYTES: usize = 128 << 10;

/// A [`Disk`] that is used like a file, through [`Read`], [`Write`] and [`Seek`]. It can move
/// between threads, and a disk can have several, each with its own position.
///
/// It copies through buffers of its own. A write has reached the volume when it returns, and
/// [`flush`](Write::flush) makes it survive a loss of power. An [`io::Error`] from it holds an
/// [`Error`].
///
/// ```no_run
/// use std::io::{Seek, SeekFrom, Write};
/// use zcstore_client::{Disk, DiskFile, DiskOptions};
///
/// let mut file = DiskFile::new(&Disk::open(&DiskOptions::default())?)?;
/// file.seek(SeekFrom::Start(1000))?;
/// file.write_all(b"hello")?;
/// file.flush()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct DiskFile {
    worker: Worker,
    idle: Vec<Buffer>,
    position: u64,
    disk: Disk,
}

impl DiskFile {
    /// A handle at the start of the volume.
    pub fn new(disk: &Disk) -> Result<Self, Error> {
        let mut idle = disk.lend(DEPTH, BUFFER_BYTES)?;
        let worker =
            Worker::start(disk.clone(), DEPTH).inspect_err(|_| drop(disk.reclaim(&mut idle)))?;
        Ok(Self { worker, idle, position: 0, disk: disk.clone() })
    }

    /// Fills `data` from `offset`, and leaves the position alone.
    pub fn read_at(&mut self, data: &mut [u8], offset: u64) -> Result<(), Error> {
        self.run(
            offset,
            data.len(),
            |at, part, buffer| Request::read(at, buffer).length(part.len()),
            |part, buffer| data[part.clone()].copy_from_slice(&buffer[..part.len()]),
        )
    }

    /// Stores `data` at `offset`, and leaves the position alone. After an error, any part of it
    /// may have been stored. With shared access, it must be whole blocks.
    pub fn write_at(&mut self, data: &[u8], offset: u64) -> Result<(), Error> {
        let geometry = self.disk.geometry();
        let is_shared = self.disk.core.options.is_shared() && !geometry.read_only;
        if is_shared && !geometry.is_whole_blocks(offset, data.len() as u64) {
            return Err(Error::partial_block(geometry.io_alignment));
        }
        let write = |at, part: Range<usize>, mut buffer: Buffer| {
            buffer[..part.len()].copy_from_slice(&data[part.clone()]);
            Request::write(at, buffer).length(part.len())
        };
        self.run(offset, data.len(), write, |_, _| ())
    }

    /// Makes every change to the disk so far survive a loss of power.
    pub fn sync(&mut self) -> Result<(), Error> {
        self.worker.submit(Request::flush());
        self.worker.next_completion()?.result
    }

    /// Covers `length` bytes with requests. After a failure it starts no more.
    fn run(
        &mut self,
        offset: u64,
        length: usize,
        make: impl Fn(u64, Range<usize>, Buffer) -> Request,
        mut done: impl FnMut(Range<usize>, &[u8]),
    ) -> Result<(), Error> {
        let geometry = self.disk.geometry();
        let size = geometry.capacity;
        if offset.checked_add(length as u64).is_none_or(|end| end > size) {
            let length = length as u64;
            return Err(Error::refused(Refusal::Outside { what: "volume", offset, length, size }));
        }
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
                self.worker.submit(request.user_data(next as u64));
                (next, in_flight) = (part.end, in_flight + 1);
            }
            if in_flight == 0 {
                let shortage = || Error::Resources("the disk file has lost its buffers".into());
                return outcome.and_then(|()| (next == length).then_some(()).ok_or_else(shortage));
            }
            let completion = self.worker.next_completion()?;
            in_flight -= 1;
            if let (Ok(()), Some(buffer)) = (&completion.result, &completion.buffer) {
                done(part_at(completion.user_data as usize), buffer);
            }
            outcome = outcome.and(completion.result);
            self.idle.extend(completion.buffer);
        }
    }

    /// How many of `wanted` bytes lie between the position and the end of the volume.
    fn room(&self, wanted: usize) -> usize {
        self.disk.geometry().capacity.saturating_sub(self.position).min(wanted as u64) as usize
    }
}

impl Read for DiskFile {
    fn read(&mut self, data: &mut [u8]) -> io::Result<usize> {
        let count = self.room(data.len());
        if count > 0 {
            self.read_at(&mut data[..count], self.position).map_err(io_error)?;
            self.position += count as u64;
        }
        Ok(count)
    }
}

impl Write for DiskFile {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let count = self.room(data.len());
        if count > 0 {
            self.write_at(&data[..count], self.position).map_err(io_error)?;
            self.position += count as u64;
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sync().map_err(io_error)
    }
}

impl Seek for DiskFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(offset) => self.disk.geometry().capacity.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        let outside =
            || io_error(Error::invalid("cannot seek to a negative or overflowing offset"));
        self.position = position.ok_or_else(outside)?;
        Ok(self.position)
    }
}

impl Drop for DiskFile {
    fn drop(&mut self) {
        self.worker.stop();
        // If a buffer has been lost, the others stay lent for as long as the disk lasts.
        let _ = self.disk.reclaim(&mut self.idle);
    }
}

impl std::fmt::Debug for DiskFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DiskFile").field("position", &self.position).finish_non_exhaustive()
    }
}

fn io_error(error: Error) -> io::Error {
    let kind = match error.cause() {
        Cause::Invalid => ErrorKind::InvalidInput,
        Cause::NoSpace => ErrorKind::StorageFull,
        Cause::ReadOnly => ErrorKind::ReadOnlyFilesystem,
        Cause::TimedOut => ErrorKind::TimedOut,
        Cause::Unsupported => ErrorKind::Unsupported,
        _ => ErrorKind::Other,
    };
    io::Error::new(kind, error)
}
