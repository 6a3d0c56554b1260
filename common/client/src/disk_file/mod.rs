//! Blocking calls on a disk.

mod worker;

use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};

use zcstore_protocol::control::Cause;

use self::worker::Worker;
use crate::blocking::{BUFFER_BYTES, Copier, DEPTH};
use crate::{Disk, Error, Request};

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
    copier: Copier<Worker>,
    position: u64,
    disk: Disk,
}

impl DiskFile {
    /// A handle at the start of the volume.
    pub fn new(disk: &Disk) -> Result<Self, Error> {
        let mut idle = disk.lend(DEPTH, BUFFER_BYTES)?;
        let worker =
            Worker::start(disk.clone(), DEPTH).inspect_err(|_| drop(disk.reclaim(&mut idle)))?;
        Ok(Self { copier: Copier { queue: worker, idle }, position: 0, disk: disk.clone() })
    }

    /// Fills `data` from `offset`, and leaves the position alone.
    pub fn read_at(&mut self, data: &mut [u8], offset: u64) -> Result<(), Error> {
        self.copier.read_at(&self.disk.geometry(), data, offset)
    }

    /// Stores `data` at `offset`, and leaves the position alone. After an error, any part of it
    /// may have been stored. With shared access, it must be whole blocks.
    pub fn write_at(&mut self, data: &[u8], offset: u64) -> Result<(), Error> {
        let geometry = self.disk.geometry();
        self.disk.options().check_write(&geometry, offset, data.len() as u64)?;
        self.copier.write_at(&geometry, data, offset)
    }

    /// Makes every change to the disk so far survive a loss of power.
    pub fn sync(&mut self) -> Result<(), Error> {
        self.copier.run_one(Request::flush())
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
        self.copier.queue.stop();
        // If a buffer has been lost, the others stay lent for as long as the disk lasts.
        let _ = self.disk.reclaim(&mut self.copier.idle);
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
