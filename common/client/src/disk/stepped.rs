//! A disk that starts no thread, never waits and draws no random numbers, for zcstore's simulator.
//! Not a stable interface.
//!
//! Call [`SteppedDisk::step`] in place of the disk's own thread. Of its queues, use `submit`,
//! `poll`, `cancel` and `order_before_later`. Dropping everything is as a kill, except that the
//! channel is sent `Close` first.

use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use zcstore_os::Clock;
use zcstore_protocol::control::{ClientId, Host};
use zcstore_transport::InitiatorChannel;

use super::applicant::Applicant;
use super::connector::Connector;
use super::core::Core;
use super::session::PoolSize;
pub use super::state::State;
use super::{Disk, DiskOptions, DiskQueue, DiskStatus};
use crate::dial::Dialer;
use crate::polling::poll_once;
use crate::{Buffer, Error, Geometry};

/// A call that is under way.
pub struct Call<T>(Pin<Box<dyn Future<Output = Result<T, Error>>>>);

impl<T> Call<T> {
    /// Must not be called again once it is ready.
    pub fn poll(&mut self) -> Poll<Result<T, Error>> {
        poll_once(self.0.as_mut())
    }
}

/// A [`Disk`], and the work of its thread.
pub struct SteppedDisk {
    connector: Connector,
    disk: Disk,
}

impl SteppedDisk {
    /// Starts to open a disk. `dial` returns a channel, or `None` if there is no relay now.
    ///
    /// The disk resumes the client in `state`. It becomes `client` if the state is new, or if the
    /// saved id turns out to be another's. Whether it keeps its id follows from the state, and not
    /// from `host`. Give a handle on the state to a successor only after dropping this disk.
    pub fn new(
        options: &DiskOptions,
        mut dial: impl FnMut() -> Option<Box<dyn InitiatorChannel>> + Send + 'static,
        clock: Arc<dyn Clock>,
        client: ClientId,
        host: Host,
        state: State,
    ) -> Result<Self, Error> {
        let core = Arc::new(Core::new(options, clock, state.clone())?);
        let dialer = Dialer::with(&options.connection, Box::new(move |_| Ok(dial())));
        let applicant = Applicant::new(state, options, client, host)?;
        let connector = Connector::new(core.clone(), dialer, applicant, false);
        Ok(Self { connector, disk: Disk::new(core, None) })
    }

    /// Connects, reconnects and takes in notices, as far as that is possible now.
    pub fn step(&mut self) {
        self.connector.step();
    }

    /// A disk that cannot be opened goes from `Connecting` to `Ended`.
    pub fn status(&self) -> DiskStatus {
        self.disk.status()
    }

    /// `None` until the first connection.
    pub fn geometry(&self) -> Option<Geometry> {
        self.disk.core.geometry()
    }

    /// As [`Disk::is_flushed`].
    pub fn is_flushed(&self) -> bool {
        self.disk.is_flushed()
    }

    /// As [`Disk::lend`].
    pub fn lend(&self, count: usize, size: usize) -> Call<Vec<Buffer>> {
        let core = self.disk.core.clone();
        Call(Box::pin(async move { core.lend(PoolSize { count, buffer_bytes: size }).await }))
    }

    /// As [`Disk::reclaim`].
    pub fn reclaim(&self, mut buffers: Vec<Buffer>) -> Call<()> {
        let core = self.disk.core.clone();
        Call(Box::pin(async move { core.reclaim(&mut buffers).await }))
    }

    /// A queue that opens as it is polled. The disk must have had a connection.
    pub fn open_queue(&self, depth: usize) -> Result<DiskQueue, Error> {
        self.geometry().ok_or_else(|| Error::invalid("the disk has not had a connection yet"))?;
        DiskQueue::new(self.disk.clone(), depth, 0)
    }

    /// As [`Disk::close`].
    pub fn close(self) -> Call<()> {
        let Self { disk, .. } = self;
        Call(Box::pin(async move { disk.finish().await }))
    }
}
