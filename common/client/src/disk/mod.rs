//! A client's lasting hold on one volume.
//!
//! The logic has no I/O and no clock: `split` cuts requests, `scheduler` orders them, `exclusion`
//! guards partial blocks, `durability` tracks flushes, and `identity`, `applicant` and `retry` judge
//! connections. `connector` and `queue` apply it to real ones, and meet in `core`.

mod applicant;
mod connector;
mod core;
mod durability;
mod exclusion;
mod file;
pub(crate) mod identity;
mod lent_file;
mod options;
mod outages;
mod queue;
mod retry;
mod scheduler;
mod segments;
mod session;
mod split;
mod state;
pub mod stepped;

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use zcstore_os::SystemClock;
use zcstore_protocol::control::{Cause, Fault, Role};

use self::applicant::Applicant;
use self::connector::{Connector, ConnectorThread};
use self::core::{Core, Phase};
pub use self::file::DiskFile;
pub use self::lent_file::{LentFile, Segment};
pub use self::options::DiskOptions;
pub use self::outages::DiskOutages;
pub use self::queue::DiskQueue;
pub use self::segments::SegmentRequest;
use self::session::{PoolSize, Session};
use self::state::State;
pub use self::state::StateFile;
use crate::dial::Dialer;
use crate::host::{new_client_id, this_host};
use crate::polling::{block_on, lock};
use crate::{Buffer, Error, Extent, Geometry};

/// A hold on one volume that outlives its connections. Clone it, and give each thread its own
/// [`DiskQueue`].
///
/// While the relay or the target is lost, requests are held, and a thread of the disk connects
/// again. They go on only if the volume is still the same and nothing that was acknowledged can be
/// missing from it. Requests may have any offset and length.
///
/// ```no_run
/// use std::time::Duration;
/// use zcstore_client::{Disk, DiskOptions, Request};
///
/// let disk = Disk::open(&DiskOptions::default())?;
/// let mut buffer = disk.lend(1, 4096)?.remove(0);
/// let mut queue = disk.open_queue(8)?;
///
/// buffer[..5].copy_from_slice(b"hello");
/// queue.submit(Request::write(1000, buffer).length(5).force_unit_access())?;
/// let mut completions = Vec::new();
/// queue.wait(&mut completions, Duration::MAX);
/// completions.remove(0).result?;
/// disk.close()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Disk {
    core: Arc<Core>,
    owner: Arc<Owner>,
}

/// Whether a disk's requests go to the volume, wait or fail.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DiskStatus {
    /// They go to the volume.
    Connected,
    /// They are held until there is a connection.
    Connecting,
    /// The reconnect timeout has passed. They fail until there is a connection.
    Unavailable(Error),
    /// The disk has given its volume up, or has been closed. They fail for good.
    Ended(Error),
}

/// Stops the connector when the last handle or queue is dropped.
struct Owner {
    core: Arc<Core>,
    thread: Mutex<Option<ConnectorThread>>,
}

impl Owner {
    /// Returns the connection that was open, or the error with which the disk had ended.
    fn stop(&self) -> Result<Option<Arc<Session>>, Error> {
        let mut thread = lock(&self.thread);
        *thread = None;
        if let Phase::Ended(error) = self.core.phase() {
            return Err(error);
        }
        let closed = Error::ended(&Fault::new(Role::Initiator, Cause::Closed, "closed the disk"));
        match self.core.set_phase(Phase::Ended(closed)) {
            Phase::Connected(session) => Ok(Some(session)),
            _ => Ok(None),
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // Dropping the connection closes it.
        let _ = self.stop();
    }
}

impl Disk {
    /// Connects as a new client. It waits for the relay as [`Connection::open`] does, and for a
    /// moment for a writer that has just died.
    ///
    /// [`Connection::open`]: crate::Connection::open
    pub fn open(options: &DiskOptions) -> Result<Self, Error> {
        Self::start(options, State::in_memory()?)
    }

    /// Connects as the client in `state`, or as a new one if the file is new.
    pub fn open_with_state(options: &DiskOptions, state: StateFile) -> Result<Self, Error> {
        Self::start(options, state.0)
    }

    fn start(options: &DiskOptions, state: State) -> Result<Self, Error> {
        let forget_unused = |_: &Error| {
            if state.identity() == Ok(None) {
                state.remove_file();
            }
        };
        let core = Core::new(options, Arc::new(SystemClock), state.clone());
        let core = Arc::new(core.inspect_err(forget_unused)?);
        let dialer = Dialer::new(&options.connection).inspect_err(forget_unused)?;
        let applicant = Applicant::new(state, options, new_client_id()?, this_host())?;
        let thread = ConnectorThread::start(Connector::new(core.clone(), dialer, applicant, true))?;
        Ok(Self::new(core, Some(thread)))
    }

    fn new(core: Arc<Core>, thread: Option<ConnectorThread>) -> Self {
        Self { owner: Arc::new(Owner { core: core.clone(), thread: Mutex::new(thread) }), core }
    }

    /// The volume's size and alignment, as last known. The size can rise, and a new connection can
    /// bring other alignments. A request that keeps to them is never copied.
    pub fn geometry(&self) -> Geometry {
        self.core.geometry().expect("a disk is handed out only once it has had a connection")
    }

    /// Whether requests go to the volume, wait or fail.
    pub fn status(&self) -> DiskStatus {
        self.core.status()
    }

    /// How often it has reconnected, and how long it has been without a connection.
    pub fn outages(&self) -> DiskOutages {
        self.core.outages()
    }

    /// Whether every change that has completed, on any queue, would survive a loss of power.
    pub fn is_flushed(&self) -> bool {
        self.core.state.durability().is_clean()
    }

    /// As [`Connection::extents`](crate::Connection::extents). It waits for a connection as a request would.
    pub fn extents(&self, offset: u64, length: u64) -> Result<Vec<Extent>, Error> {
        block_on(&*self.core.clock, self.core.map(offset, length))
    }

    /// Returns `count` zeroed buffers of `size` bytes, which any of this disk's queues can use for
    /// as long as it lasts. It waits for a connection as a request would. A disk can have 63 such
    /// sets.
    ///
    /// After a reconnect a buffer is copied to new memory when it is next submitted, so its address
    /// can differ when it comes back.
    pub fn lend(&self, count: usize, size: usize) -> Result<Vec<Buffer>, Error> {
        block_on(&*self.core.clock, self.core.lend(PoolSize { count, buffer_bytes: size }))
    }

    /// Frees all the buffers of one call of [`lend`](Self::lend), and empties `buffers`.
    pub fn reclaim(&self, buffers: &mut Vec<Buffer>) -> Result<(), Error> {
        block_on(&*self.core.clock, self.core.reclaim(buffers))
    }

    /// Lends the `bytes` at `offset` of a memfd, or of a file on tmpfs or hugetlbfs, so that
    /// [requests](DiskQueue::submit_segments) can use them in place. The file need not be sealed.
    /// Only RDMA allocates and pins it. It counts as one of the disk's 63 sets of buffers.
    ///
    /// It returns once the relay and the target have taken the memory, or at once if there is no
    /// connection.
    pub fn lend_file(&self, file: impl AsFd, offset: u64, bytes: u64) -> Result<LentFile, Error> {
        block_on(&*self.core.clock, self.core.lend_file(file.as_fd(), offset, bytes))
    }

    /// Ends the present connection, and makes a new one. Requests that have been
    /// [cancelled](DiskQueue::cancel) then complete without an answer from the target, as soon as
    /// their memory is out of its reach. All others are sent again.
    pub fn reconnect(&self) {
        if let Phase::Connected(session) = self.core.phase() {
            session.connection.control.give_up("ended the connection to get its memory back");
            self.core.connector_waker.wake();
            self.core.queue_waker.wake();
        }
    }

    /// Moves a buffer to the present connection's memory now, rather than when it is next
    /// submitted. The memory of a lost connection is freed once its last buffer has moved, so a
    /// program that leaves buffers unused calls this when [`DiskQueue::connections`] rises.
    pub fn refresh(&self, buffer: &mut Buffer) {
        if let Phase::Connected(session) = self.core.phase() {
            session.adopt(buffer, 0);
        }
    }

    /// Opens a queue for this thread, with up to `depth` requests in flight. It does not wait for
    /// a lost connection.
    pub fn open_queue(&self, depth: usize) -> Result<DiskQueue, Error> {
        self.open_queue_for_segments(depth, 0)
    }

    /// As [`open_queue`](Self::open_queue), with room for this many [`Segment`]s in flight, up to
    /// [`MAX_DEPTH`](crate::MAX_DEPTH). A request that has more is sent in several parts.
    pub fn open_queue_for_segments(
        &self,
        depth: usize,
        segments: usize,
    ) -> Result<DiskQueue, Error> {
        let mut queue = DiskQueue::new(self.clone(), depth, segments)?;
        block_on(&*self.core.clock, std::future::poll_fn(|_| queue.poll_open()))?;
        Ok(queue)
    }

    /// Closes the disk for all its clones and queues, whose requests fail, and releases its claim.
    /// It does not flush. If nothing is unflushed and the target confirms the release and the close,
    /// it removes the state file.
    pub fn close(self) -> Result<(), Error> {
        block_on(&*self.core.clock, self.finish())
    }

    async fn finish(&self) -> Result<(), Error> {
        let Some(session) = self.owner.stop()? else {
            return match self.core.state.identity() {
                Ok(Some(identity)) if identity.may_hold_claim => Err(Error::State {
                    reason: format!(
                        "the claim stays with the client in {}, since the disk had no connection when it was closed",
                        self.core.state.name()
                    ),
                    cause: Cause::Unreachable,
                }),
                _ => Ok(()),
            };
        };
        session.connection.release_claim().await?;
        session.connection.control.close().await?;
        if self.is_flushed() {
            self.core.state.remove_file();
        }
        Ok(())
    }
}

impl std::fmt::Debug for Disk {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Disk").field("status", &self.status()).finish_non_exhaustive()
    }
}
