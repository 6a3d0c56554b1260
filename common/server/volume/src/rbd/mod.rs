//! A volume that is an image on Ceph.
//!
//! Each has a RADOS client of its own, since Ceph blocklists a client as a whole, and a thread of its
//! own for whatever waits for the cluster (`session.rs`, `steps.rs`). `fitness.rs` decides whether it
//! may get a client. While it has connections, its queues (`queue.rs`) share its open `handles.rs`,
//! and `guard.rs` notices if it is deleted. `fencing.rs` moves its lock between targets, with the list
//! of holders that `records.rs` keeps.

mod fencing;
mod fitness;
mod guard;
mod handles;
mod identity;
mod pool;
mod pooled;
mod queue;
mod records;
mod request;
mod rollback;
mod session;
mod sleepers;
mod snapshot;
mod status;
mod steps;
mod users;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use zcstore_os::spawn_thread;
use zcstore_protocol::control::{Allocation, Lineage};
use zcstore_protocol::{Depth, Geometry};

use self::handles::Handles;
pub use self::pool::CephPool;
use self::queue::RbdQueue;
pub use self::request::RbdRequest;
use self::session::{Command, Session};
use self::snapshot::RbdSnapshot;
use self::status::Status;
use crate::custody::{MultiTarget, Problem, StepDone, StorageEvent, StorageStep};
use crate::seam::{Buffers, Identity, QueueBuilder, Snapshot, Volume};

const SECTOR_BYTES: u32 = 512;
/// The size of one of an image's objects, unless it was created with another.
const MAX_TRANSFER: u32 = 4 << 20;
const MAX_DISCARD: u32 = 1 << 30;
/// The most that one map covers, since it asks about each object.
const MAPPED_BYTES: u64 = 256 << 20;
/// A cluster needs far more in flight than a disk to be busy.
const STAGING_PER_REQUEST: usize = 1 << 20;
const MAX_STAGING: usize = 32 << 20;

/// An image, or a snapshot of one.
pub struct RbdVolume {
    request: RbdRequest,
    status: Arc<Status>,
    commands: Sender<Command>,
}

impl RbdVolume {
    /// Starts to look for the image, and keeps doing so until it is found. This does not wait.
    pub fn start(request: RbdRequest) -> io::Result<Self> {
        Self::start_for(request, None)
    }

    /// The same for a pool's volume, if it has a `user`.
    fn start_for(request: RbdRequest, user: Option<String>) -> io::Result<Self> {
        let (status, (commands, waiting)) = (Arc::new(Status::new(&request.name)), mpsc::channel());
        let session = Session::new(request.clone(), user, status.clone(), commands.clone());
        spawn_thread("rbd", move || session.run(&waiting))?;
        Ok(Self { request, status, commands })
    }

    /// Waits until it has been found, or the first look has failed. It is then ready for queues that
    /// read if `with_queues`.
    pub fn wait(&self, with_queues: bool, timeout: Duration) -> anyhow::Result<()> {
        self.prepare(with_queues, timeout).map_err(|problem| anyhow::anyhow!(problem.why))
    }

    fn prepare(&self, with_queues: bool, timeout: Duration) -> Result<(), Problem> {
        let (tell, told) = mpsc::channel();
        self.send(Command::Prepare(with_queues, tell));
        let problem = told.recv_timeout(timeout).or(Err(zcstore_rbd::Error::NoAnswer(timeout)))?;
        problem.map_or(Ok(()), Err)
    }

    fn send(&self, command: Command) {
        self.commands.send(command).expect("the thread outlives its volume");
    }
}

impl Drop for RbdVolume {
    fn drop(&mut self) {
        self.send(Command::Stop);
    }
}

impl Volume for RbdVolume {
    fn geometry(&self) -> Geometry {
        let bytes = self.status.state().image.as_ref().map_or(0, |image| image.bytes);
        Geometry {
            capacity: bytes - bytes % u64::from(SECTOR_BYTES),
            block_size: self.request.block_size,
            io_alignment: SECTOR_BYTES,
            buffer_alignment: SECTOR_BYTES,
            max_transfer: MAX_TRANSFER,
            max_discard: MAX_DISCARD,
            read_only: self.request.name.snapshot.is_some(),
        }
    }

    fn identity(&self) -> Identity {
        let id = self.status.state().image.as_ref().map(|image| image.id).unwrap_or_default();
        // No target has a cache of it, so moving to another loses nothing.
        Identity { id, lineage: Lineage::new(id.0, true) }
    }

    fn staging_bytes(&self, depth: Depth) -> usize {
        (depth.get() * STAGING_PER_REQUEST).clamp(MAX_TRANSFER as usize, MAX_STAGING)
    }

    fn plan_queue(&self, depth: Depth, buffers: Buffers) -> io::Result<QueueBuilder> {
        let handles: Option<Arc<Handles>> = self.status.state().handles.clone();
        // Such a failure ends the connection, as the loss of the handles is about to.
        let queue =
            RbdQueue::new(handles.ok_or(io::ErrorKind::ConnectionReset)?, depth, buffers.memories)?;
        Ok(Box::new(|| Box::new(queue)))
    }

    fn map(&self, range: Range<u64>) -> io::Result<Allocation> {
        let handles = self.status.state().handles.clone().ok_or(io::ErrorKind::ConnectionReset)?;
        let range = range.start..range.end.min(range.start + MAPPED_BYTES);
        let data = handles.image().data_ranges(range.clone());
        // What has been deleted looks like holes.
        if !handles.confirm() {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        let mut data = data.map_err(io::Error::other)?.into_iter();
        Allocation::of_data(range, |_| Ok(data.next()))
    }

    fn multi_target(&self) -> Option<&dyn MultiTarget> {
        Some(self)
    }

    fn start(&self, step: StorageStep, done: StepDone) {
        self.send(Command::Step(step, done));
    }

    fn prepare_snapshot(&self, name: &str) -> anyhow::Result<Box<dyn Snapshot>> {
        let identity = self.status.state().image.as_ref().map(|image| image.identity.clone());
        Ok(Box::new(RbdSnapshot::prepare(&self.request, identity.as_deref(), name)?))
    }
}

impl MultiTarget for RbdVolume {
    fn subscribe(&self, on_event: Box<dyn Fn(StorageEvent) + Send + Sync>) {
        self.status.state().on_event = Some(on_event);
        // So that it hears of the claim at once.
        self.send(Command::Refresh);
    }

    fn is_known(&self) -> bool {
        self.status.state().image.is_some()
    }

    fn problem(&self) -> Option<Problem> {
        self.status.state().problem.clone()
    }
}
