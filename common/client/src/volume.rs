//! Blocking calls on one connection.

use std::time::Duration;

use crate::blocking::{BUFFER_BYTES, BlockingQueue, Copier, DEPTH};
use crate::connection::Connection;
use crate::disk::DiskQueue;
use crate::{Access, Completion, Error, Geometry, Options, Request};

/// A volume that is used like a file: at any offset and length, one blocking call at a time.
///
/// It copies through buffers of its own, where a [`Queue`](crate::Queue) copies nothing. Like a
/// queue, it stays on the thread that opened it.
///
/// To change part of a block it reads the block and writes it back, which could undo another
/// client's write. So it first [claims](Access::Exclusive) the volume, until it is closed. That call
/// fails with [`Cause::Claimed`](crate::Cause::Claimed) if there is another writer.
pub struct Volume {
    copier: Copier<OwnQueue>,
    connection: Connection,
}

struct OwnQueue(DiskQueue, Vec<Completion>);

impl BlockingQueue for OwnQueue {
    fn submit(&mut self, request: Request) {
        self.0.submit_or_complete(request, &mut self.1);
    }

    fn next_completion(&mut self) -> Result<Completion, Error> {
        if self.1.is_empty() {
            self.0.wait(&mut self.1, Duration::MAX);
        }
        self.1.pop().ok_or_else(|| Error::invalid("no request is in flight"))
    }
}

impl Volume {
    /// Connects.
    pub fn open(options: &Options) -> Result<Self, Error> {
        Self::new(Connection::open(options)?)
    }

    /// Uses a connection that is open already.
    pub fn new(connection: Connection) -> Result<Self, Error> {
        connection.disk.lend_scratch()?;
        let idle = connection.lend(DEPTH, BUFFER_BYTES)?;
        let queue = OwnQueue(connection.disk.open_queue(DEPTH)?, Vec::new());
        Ok(Self { copier: Copier { queue, idle }, connection })
    }

    /// The volume's size and alignment.
    pub fn geometry(&self) -> Geometry {
        self.connection.geometry()
    }

    /// Fills `data` from `offset`.
    pub fn read_at(&mut self, data: &mut [u8], offset: u64) -> Result<(), Error> {
        self.connection.session.health.status()?;
        self.copier.read_at(&self.geometry(), data, offset)
    }

    /// Stores `data` at `offset`. After an error, any part of it may have been stored.
    pub fn write_at(&mut self, data: &[u8], offset: u64) -> Result<(), Error> {
        self.prepare_to_write(offset, data.len() as u64)?;
        self.copier.write_at(&self.geometry(), data, offset)
    }

    /// Makes a range read as zeros.
    pub fn write_zeroes(&mut self, offset: u64, length: u64) -> Result<(), Error> {
        self.prepare_to_write(offset, length)?;
        self.copier.run_one(Request::write_zeroes(offset, length as usize))
    }

    /// Lets the volume forget the whole blocks in a range.
    pub fn discard(&mut self, offset: u64, length: u64) -> Result<(), Error> {
        self.copier.run_one(Request::discard(offset, length as usize))
    }

    /// Makes every change so far survive a loss of power.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.copier.run_one(Request::flush())
    }

    /// Closes the connection. It does not flush.
    pub fn close(self) -> Result<(), Error> {
        drop(self.copier);
        self.connection.close()
    }

    /// Claims the volume if the range has part of a block. If that is refused, it shares it again.
    fn prepare_to_write(&mut self, offset: u64, length: u64) -> Result<(), Error> {
        let (old, geometry) = (&self.connection, self.geometry());
        old.session.health.status()?;
        geometry.check_range(offset, length)?;
        if old.disk.options().check_write(&geometry, offset, length).is_ok() {
            return Ok(());
        }
        old.disk.clone().close()?;
        let (connection, outcome) = match old.open_again(Access::Exclusive) {
            Ok(connection) => (connection, Ok(())),
            Err(refusal) => (old.open_again(Access::ReadWrite)?, Err(refusal)),
        };
        *self = Self::new(connection)?;
        outcome
    }
}

impl std::fmt::Debug for Volume {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Volume").field("connection", &self.connection).finish_non_exhaustive()
    }
}
