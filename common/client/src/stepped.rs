//! A disk that starts no thread, never waits and draws no random numbers, for zcstore's simulator.
//! Not a stable interface.
//!
//! Call [`SteppedDisk::step`] in place of the disk's own thread. Of its queues, use `submit`,
//! `poll`, `cancel` and `order_before_later`. Dropping everything is as a kill, except that the
//! channel is sent `Close` first.

use std::sync::Arc;
use std::task::Poll;

use zcstore_os::Clock;
use zcstore_protocol::control::{ClientId, Host};
use zcstore_transport::InitiatorChannel;

use crate::dial::Dialer;
pub use crate::disk::State;
use crate::disk::{Command, Outcome, Parting, Purpose, Runner, poll_outcome};
use crate::request::PoolSize;
use crate::{
    Buffer, Connection, Disk, DiskOptions, DiskQueue, DiskStatus, Error, Geometry, HandOver,
    Options,
};

/// A connection that starts no thread. Its blocking calls let time pass on `clock`.
pub fn connect(
    channel: Box<dyn InitiatorChannel>,
    clock: Arc<dyn Clock>,
    options: &Options,
) -> Result<Connection, Error> {
    let (dialer, client) =
        (Dialer::once(options, channel), (crate::host::new_client_id()?, Host::default()));
    let options = DiskOptions::of(options, Purpose::Connection);
    Connection::of(Disk::stepped(&options, State::in_memory()?, dialer, clock, client)?)
}

/// A call that is under way.
pub struct Call<T>(Outcome<T>, Arc<Runner>);

impl<T> Call<T> {
    /// It steps the disk too. It must not be called again once it is ready.
    pub fn poll(&mut self) -> Poll<Result<T, Error>> {
        self.1.step();
        poll_outcome(&self.0).map(|outcome| outcome.unwrap_or_else(|| Err(self.1.core.closed())))
    }
}

/// A [`Disk`], and the work of its thread.
pub struct SteppedDisk {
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
        let dialer = Dialer::with(&options.connection, Box::new(move |_| Ok(dial())));
        Ok(Self { disk: Disk::stepped(options, state, dialer, clock, (client, host))? })
    }

    /// Connects, reconnects and takes in notices, as far as that is possible now.
    pub fn step(&mut self) {
        self.disk.runner.step();
    }

    /// A disk that cannot be opened goes from `Connecting` to `Ended`.
    pub fn status(&self) -> DiskStatus {
        self.disk.status()
    }

    /// `None` until the first connection.
    pub fn geometry(&self) -> Option<Geometry> {
        self.disk.runner.core.geometry()
    }

    /// As [`Disk::is_flushed`].
    pub fn is_flushed(&self) -> bool {
        self.disk.is_flushed()
    }

    /// As [`Disk::hand_over`].
    pub fn hand_over(&self, step: HandOver) {
        self.disk.hand_over(step);
    }

    /// As [`Disk::lend`].
    pub fn lend(&self, count: usize, size: usize) -> Call<Vec<Buffer>> {
        let (runner, size) = (&self.disk.runner, PoolSize { count, buffer_bytes: size });
        Call(runner.send(|reply| Command::Lend(size, reply)), runner.clone())
    }

    /// A queue that opens as it is polled. The disk must have had a connection.
    pub fn open_queue(&self, depth: usize) -> Result<DiskQueue, Error> {
        DiskQueue::new(self.disk.runner.clone(), depth, 0)
    }

    /// As [`Disk::close`].
    pub fn close(self) -> Call<()> {
        let runner = self.disk.runner;
        Call(runner.send(|reply| Command::Close { parting: Parting::Nothing, reply }), runner)
    }
}
