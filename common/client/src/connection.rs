//! A disk that has one connection, and ends with it.

use std::sync::Arc;

use zcstore_protocol::control::{Cause, Fault, Role};
use zcstore_transport::InitiatorChannel;

use crate::dial::Dialer;
use crate::disk::{Disk, DiskOptions, Purpose, Session, State};
use crate::queue::Queue;
use crate::{Access, Buffer, Error, Extent, Geometry, Options};

/// An attachment to one volume. Share it between threads and give each its own [`Queue`].
///
/// It is closed when it and all its queues have been dropped.
pub struct Connection {
    pub(crate) disk: Disk,
    pub(crate) session: Arc<Session>,
}

impl Connection {
    /// Connects, waiting up to [`Options::control_timeout`] for the relay or the target to appear.
    pub fn open(options: &Options) -> Result<Self, Error> {
        Self::start(options, Purpose::Connection, Dialer::new(options)?)
    }

    /// Connects over any channel. For zcstore's own tests; not a stable interface.
    #[doc(hidden)]
    pub fn open_on(channel: Box<dyn InitiatorChannel>, options: &Options) -> Result<Self, Error> {
        Self::start(options, Purpose::Connection, Dialer::once(options, channel))
    }

    pub(crate) fn start(
        options: &Options,
        purpose: Purpose,
        dialer: Dialer,
    ) -> Result<Self, Error> {
        Self::of(Disk::start(&DiskOptions::of(options, purpose), State::in_memory()?, dialer)?)
    }

    pub(crate) fn of(disk: Disk) -> Result<Self, Error> {
        Ok(Self { session: disk.session()?, disk })
    }

    /// Another connection to the same volume, which must have lost nothing meanwhile.
    pub(crate) fn open_again(&self, access: Access) -> Result<Self, Error> {
        let new = Self::open(&Options { access, ..self.disk.options().connection.clone() })?;
        let (was, is) = (self.session.negotiated, new.session.negotiated);
        if (was.admission.volume, was.lineage) != (is.admission.volume, is.lineage) {
            let fault = Fault::new(Role::Target, Cause::OtherVolume, "now has another volume");
            return Err(Error::ended(&fault));
        }
        Ok(new)
    }

    /// The volume's size and alignment. The size rises if the volume grows.
    pub fn geometry(&self) -> Geometry {
        self.session.geometry()
    }

    /// The name of the transport to the target, such as `shm`.
    pub fn transport(&self) -> &str {
        self.session.negotiated.transport.name()
    }

    /// Lends a new region and returns it as `count` zeroed buffers of `size` bytes.
    ///
    /// They can be used on any queue. A region stays lent until it is [reclaimed](Self::reclaim)
    /// or the connection closes, and a connection has at most 64.
    pub fn lend(&self, count: usize, size: usize) -> Result<Vec<Buffer>, Error> {
        self.disk.lend(count, size)
    }

    /// Takes back the region of one call of [`lend`](Self::lend), and returns once target and
    /// relay have let go of it. Other regions and all queues go on meanwhile.
    ///
    /// `buffers` must hold all of the region's buffers that have not been dropped, and no others.
    /// It is emptied if the call succeeds, and left as it is if not.
    pub fn reclaim(&self, buffers: &mut Vec<Buffer>) -> Result<(), Error> {
        self.disk.reclaim(buffers)
    }

    /// As [`Disk::extents`].
    pub fn extents(&self, offset: u64, length: u64) -> Result<Vec<Extent>, Error> {
        self.disk.extents(offset, length)
    }

    /// Opens a queue for this thread, with up to `depth` requests in flight. It returns once a
    /// probe has been through the new data path.
    pub fn open_queue(&self, depth: usize) -> Result<Queue, Error> {
        Ok(Queue::new(self.disk.open_queue(depth)?, self.session.clone()))
    }

    /// Closes the connection, and waits until target and relay have let go of its regions.
    /// Requests still in flight fail.
    pub fn close(self) -> Result<(), Error> {
        self.disk.close()
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Connection")
            .field("geometry", &self.geometry())
            .field("transport", &self.transport())
            .finish_non_exhaustive()
    }
}
