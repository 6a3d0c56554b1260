//! A client's lasting hold on one volume.
//!
//! The logic has no I/O and no clock: `split` cuts requests, `dispatcher` orders them, `exclusion`
//! guards partial blocks, `durability` tracks flushes, and `identity`, `applicant` and `retry` judge
//! connections. The `connector` owns the channel. It takes each `command` from the `runner`, and
//! publishes a `session` in `core`, on which each `queue` opens its own data path.

mod applicant;
mod command;
mod connector;
mod core;
mod dispatcher;
mod durability;
mod exclusion;
mod health;
pub(crate) mod identity;
mod lent_file;
mod options;
mod outages;
mod queue;
mod retry;
mod runner;
mod segments;
mod session;
mod split;
mod state;

use std::os::fd::AsFd;
use std::sync::Arc;

use zcstore_os::{Clock, SystemClock};
use zcstore_protocol::VolumeOffset;
use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{Allocation, ClientId, Host, Run, Transport};

use self::applicant::Applicant;
pub use self::command::HandOver;
pub(crate) use self::command::{Command, Outcome, Parting};
use self::core::{Core, Phase};
pub use self::lent_file::{LentFile, Segment};
pub use self::options::DiskOptions;
pub(crate) use self::options::Purpose;
pub use self::outages::DiskOutages;
pub use self::queue::DiskQueue;
pub(crate) use self::runner::{Runner, poll_outcome};
pub use self::segments::SegmentRequest;
pub(crate) use self::session::Session;
pub use self::state::{Memo, State, StateFile};
use crate::dial::Dialer;
use crate::host::{new_client_id, this_host};
use crate::request::PoolSize;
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
    pub(crate) runner: Arc<Runner>,
}

/// Whether a disk's requests go to the volume, wait or fail.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DiskStatus {
    /// They go to the volume.
    Connected,
    /// They are held until there is a connection.
    Connecting,
    /// They are held, since the disk has been told to do without the claim.
    #[doc(hidden)]
    StandingBy,
    /// The reconnect timeout has passed. They fail until there is a connection.
    Unavailable(Error),
    /// The disk has given its volume up, or has been closed. They fail for good.
    Ended(Error),
}

impl Disk {
    /// Connects as a new client. It waits for the relay as [`Connection::open`] does, and for a
    /// moment for a writer that has just died.
    ///
    /// [`Connection::open`]: crate::Connection::open
    pub fn open(options: &DiskOptions) -> Result<Self, Error> {
        Self::open_with_state(options, StateFile(State::in_memory()?))
    }

    /// Connects as the client in `state`, or as a new one if the file is new.
    pub fn open_with_state(options: &DiskOptions, state: StateFile) -> Result<Self, Error> {
        let checked = options.check().and_then(|()| Dialer::new(&options.connection));
        if checked.is_err() && state.0.identity() == Ok(None) {
            state.0.remove_file();
        }
        Self::start(options, state.0, checked?)
    }

    pub(crate) fn start(
        options: &DiskOptions,
        state: State,
        dialer: Dialer,
    ) -> Result<Self, Error> {
        let core = Arc::new(Core::new(options, Arc::new(SystemClock), state.clone())?);
        let applicant = Applicant::new(state, options, new_client_id()?, this_host())?;
        Ok(Self { runner: Arc::new(Runner::start(core, dialer, applicant)?) })
    }

    /// One that connects only as it is stepped.
    pub(crate) fn stepped(
        options: &DiskOptions,
        state: State,
        dialer: Dialer,
        clock: Arc<dyn Clock>,
        (id, host): (ClientId, Host),
    ) -> Result<Self, Error> {
        let core = Arc::new(Core::new(options, clock, state.clone())?);
        let applicant = Applicant::new(state, options, id, host)?;
        Ok(Self {
            runner: Arc::new(Runner::stepped(core, dialer, applicant, !options.reconnects())),
        })
    }

    pub(crate) fn options(&self) -> &DiskOptions {
        &self.runner.core.options
    }

    /// The present connection, for which it waits as a request would.
    pub(crate) fn session(&self) -> Result<Arc<Session>, Error> {
        loop {
            match self.runner.core.phase() {
                Phase::Connected(session) => return Ok(session),
                _ => self.runner.ask(Command::AwaitConnection)?,
            }
        }
    }

    /// Makes a call that changes nothing.
    pub(crate) fn ask(&self, call: Call) -> Result<Answer, Error> {
        self.runner.ask(|reply| Command::Ask(call, reply))
    }

    /// Lets a disk that does not reconnect take requests that are not aligned, as others always do.
    pub(crate) fn lend_scratch(&self) -> Result<(), Error> {
        let session = self.session()?;
        let PoolSize { count, buffer_bytes } = split::scratch_pool(&session.negotiated.geometry);
        self.lend(count, buffer_bytes).map(|scratch| session.exclusion.add_scratch(scratch))
    }

    /// The volume's size and alignment, as last known. The size can rise, and a new connection can
    /// bring other alignments. A request that keeps to them is never copied.
    pub fn geometry(&self) -> Geometry {
        self.runner.core.geometry().expect("a disk is handed out only once it has had a connection")
    }

    /// Whether requests go to the volume, wait or fail.
    pub fn status(&self) -> DiskStatus {
        match self.runner.core.phase() {
            Phase::Connecting(_) => DiskStatus::Connecting,
            Phase::Connected(_) => DiskStatus::Connected,
            Phase::StandingBy(..) => DiskStatus::StandingBy,
            Phase::Unavailable(error) => DiskStatus::Unavailable(error),
            Phase::Ended(error) => DiskStatus::Ended(error),
        }
    }

    /// How often it has reconnected, and how long it has been without a connection.
    pub fn outages(&self) -> DiskOutages {
        self.runner.core.outages()
    }

    /// Whether every change that has completed, on any queue, would survive a loss of power.
    pub fn is_flushed(&self) -> bool {
        self.runner.core.state.durability().is_clean()
    }

    /// Says where the `length` bytes at `offset` have holes. The extents follow each other from
    /// `offset`, and may end early: ask again for the rest. There is at least one unless `length` is
    /// zero. It waits for a connection as a request would.
    ///
    /// They show every change that had completed before the call. If the volume cannot tell,
    /// everything is data.
    pub fn extents(&self, mut offset: u64, length: u64) -> Result<Vec<Extent>, Error> {
        self.session()?.geometry().check_range(offset, length)?;
        if length == 0 {
            return Ok(Vec::new());
        }
        let allocation = match self.ask(Call::Map { offset: VolumeOffset(offset), length }) {
            Ok(Answer::Allocation(found)) => found,
            Err(error) if !retry::is_loss(&error) => return Err(error),
            // Asking again could end one connection after another, and this answer is never wrong.
            _ => self.session().map(|_| Allocation::all_data(&(offset..offset + length)))?,
        };
        let extent = |&Run { length, is_hole }: &Run| {
            offset += length;
            Extent { offset: offset - length, length, is_hole }
        };
        Ok(allocation.runs().iter().map(extent).collect())
    }

    /// Returns `count` zeroed buffers of `size` bytes, which any of this disk's queues can use for
    /// as long as it lasts. It waits for a connection as a request would. A disk can have 575 such
    /// sets.
    ///
    /// After a reconnect a buffer is copied to new memory when it is next submitted, so its address
    /// can differ when it comes back.
    pub fn lend(&self, count: usize, size: usize) -> Result<Vec<Buffer>, Error> {
        self.runner.ask(|reply| Command::Lend(PoolSize { count, buffer_bytes: size }, reply))
    }

    /// Frees all the buffers of one call of [`lend`](Self::lend), and empties `buffers`.
    pub fn reclaim(&self, buffers: &mut Vec<Buffer>) -> Result<(), Error> {
        let pool = buffers.first().map(|buffer| buffer.place.pool);
        let pool = pool.filter(|&pool| buffers.iter().all(|buffer| buffer.place.pool == pool));
        let pool = pool
            .ok_or_else(|| Error::invalid("give the buffers of one call of lend, and no others"))?;
        self.runner.ask(|reply| Command::Reclaim { pool, held: buffers.len(), reply })?;
        buffers.clear();
        Ok(())
    }

    /// Lends the `bytes` at `offset` of a memfd, or of a file on tmpfs or hugetlbfs, so that
    /// [requests](DiskQueue::submit_segments) can use them in place. The file need not be sealed.
    /// Only RDMA allocates and pins it. It counts as one of the disk's 575 sets of buffers.
    ///
    /// It returns once the relay and the target have taken the memory, or at once if there is no
    /// connection.
    pub fn lend_file(&self, file: impl AsFd, offset: u64, bytes: u64) -> Result<LentFile, Error> {
        let file = self.runner.core.add_file(file.as_fd(), offset, bytes)?;
        self.runner.ask(|reply| Command::AwaitFile(file.0.clone(), reply)).map(|()| file)
    }

    /// Whether it has a connection that pins [lent files](Self::lend_file). A page that is then punched
    /// out of one is no longer the page that requests use.
    pub fn pins_lent_files(&self) -> bool {
        let negotiated = match self.runner.core.phase() {
            Phase::Connected(session) => session.negotiated,
            Phase::StandingBy(negotiated, _) => negotiated,
            _ => return false,
        };
        !matches!(negotiated.transport, Transport::Shm | Transport::Tcp)
    }

    /// Ends the present connection, and makes a new one. Requests that have been
    /// [cancelled](DiskQueue::cancel) then complete without an answer from the target, as soon as
    /// their memory is out of its reach. All others are sent again.
    pub fn reconnect(&self) {
        if let Phase::Connected(session) = self.runner.core.phase() {
            session.health.give_up("ended the connection to get its memory back");
            self.runner.core.queue_waker.wake();
        }
    }

    /// Starts a step of a hand-over, whose progress shows in the [status](Self::status). No request
    /// may be in flight. For zcstore's own exports; not a stable interface.
    #[doc(hidden)]
    pub fn hand_over(&self, step: HandOver) {
        // The status also says if the disk has ended.
        let _ = self.runner.ask(|reply| Command::HandOver(step, reply));
    }

    /// Whether it has a connection, or is changing that for a hand-over and has met no obstacle.
    #[doc(hidden)]
    pub fn is_unhindered(&self) -> bool {
        matches!(
            self.runner.core.phase(),
            Phase::Connected(_) | Phase::StandingBy(..) | Phase::Connecting(None)
        )
    }

    /// Moves a buffer to the present connection's memory now, rather than when it is next
    /// submitted. The memory of a lost connection is freed once its last buffer has moved, so a
    /// program that leaves buffers unused calls this when [`DiskQueue::connections`] rises.
    pub fn refresh(&self, buffer: &mut Buffer) {
        if let Phase::Connected(session) = self.runner.core.phase() {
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
        let mut queue = DiskQueue::new(self.runner.clone(), depth, segments)?;
        self.runner.poll_until(|| queue.poll_open())?;
        Ok(queue)
    }

    /// Closes the disk for all its clones and queues, whose requests fail, and releases its claim.
    /// It does not flush. If nothing is unflushed and the target confirms the release and the close,
    /// it removes the state file. Without a connection, it fails if it leaves a claim behind.
    pub fn close(self) -> Result<(), Error> {
        self.runner.ask(|reply| Command::Close { parting: Parting::Nothing, reply })
    }

    /// As [`close`](Self::close), but the state file stays. A successor then resumes only if this is
    /// still the same volume, and nobody else has claimed or shared it since.
    pub fn suspend(self) -> Result<(), Error> {
        self.runner.ask(|reply| Command::Close { parting: Parting::State, reply })
    }
}

impl std::fmt::Debug for Disk {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Disk").field("status", &self.status()).finish_non_exhaustive()
    }
}
