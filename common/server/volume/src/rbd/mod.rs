//! A volume that is an image on Ceph.
//!
//! Each has a RADOS client of its own, since Ceph blocklists a client as a whole, and a thread of its
//! own for whatever waits for the cluster (`session.rs`). While it has connections, its queues
//! (`queue.rs`) share its open `handles.rs`.

mod handles;
mod queue;
mod session;
mod status;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use anyhow::{Context, ensure};
use zcstore_os::spawn_thread;
use zcstore_protocol::control::{Allocation, Lineage, VolumeId};
use zcstore_protocol::{Depth, Geometry};
use zcstore_rbd::{Client, Image, ImageName, Login};

use self::handles::Handles;
use self::queue::RbdQueue;
use self::session::{Command, Session};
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

/// What a user has asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RbdRequest {
    /// Which image.
    pub name: ImageName,
    /// Of which cluster.
    pub login: Login,
    /// The preferred request size.
    pub block_size: u32,
}

impl RbdRequest {
    /// Finds the image, waiting for the cluster. Returns its size, and whether it can have writers.
    pub fn probe(&self) -> Result<(u64, bool), zcstore_rbd::Error> {
        let image = Image::open_unwatched(&Arc::new(Client::connect(&self.login, &self.name)?))?;
        image.check_settings()?;
        Ok((image.bytes()?, image.has_lock()?))
    }
}

/// An image, or a snapshot of one.
pub struct RbdVolume {
    request: RbdRequest,
    status: Arc<Status>,
    commands: Sender<Command>,
}

impl RbdVolume {
    /// Starts to look for the image, and keeps doing so until it is found. This does not wait.
    pub fn start(request: RbdRequest) -> io::Result<Self> {
        let (status, (commands, waiting)) = (Arc::new(Status::new(&request.name)), mpsc::channel());
        let session = Session::new(request.clone(), status.clone(), commands.clone());
        spawn_thread("rbd", move || session.run(&waiting))?;
        Ok(Self { request, status, commands })
    }

    /// Waits until it has been found, or the first look has failed. It is then ready for queues that
    /// read if `with_queues`.
    pub fn wait(&self, with_queues: bool, timeout: std::time::Duration) -> anyhow::Result<()> {
        let (tell, told) = mpsc::channel();
        self.send(Command::Prepare(with_queues, tell));
        let problem = told.recv_timeout(timeout).or(Err(zcstore_rbd::Error::NoAnswer(timeout)))?;
        problem.map_or(Ok(()), |it| Err(anyhow::anyhow!(it.why)))
    }

    fn send(&self, command: Command) {
        self.commands.send(command).expect("the thread outlives its volume");
    }

    /// One more handle of the image that is being served.
    fn open(
        &self,
        open: fn(&Arc<Client>) -> Result<Image, zcstore_rbd::Error>,
    ) -> anyhow::Result<Image> {
        let state = self.status.state();
        let (client, image) = state.client.clone().zip(state.image.clone()).with_context(|| {
            state.problem.as_ref().map_or("Ceph has not answered yet".into(), |it| it.why.clone())
        })?;
        drop(state);
        Ok(open(&client)?.checked_against(&image.identity)?)
    }
}

impl Drop for RbdVolume {
    fn drop(&mut self) {
        self.send(Command::Stop);
    }
}

impl Volume for RbdVolume {
    fn geometry(&self) -> Geometry {
        let bytes = self.status.state().image.as_ref().map_or(0, |it| it.bytes);
        Geometry {
            capacity: bytes - bytes % u64::from(self.request.block_size),
            block_size: self.request.block_size,
            io_alignment: SECTOR_BYTES,
            buffer_alignment: SECTOR_BYTES,
            max_transfer: MAX_TRANSFER,
            max_discard: MAX_DISCARD,
            read_only: self.request.name.snapshot.is_some(),
        }
    }

    fn identity(&self) -> Identity {
        let Some(image) = self.status.state().image.clone() else {
            return Identity { lineage: Lineage::new([0; 16], true), ..Identity::default() };
        };
        let VolumeId(id) = image.id();
        // No target has a cache of it, so moving to another loses nothing.
        Identity { id: VolumeId(id), lineage: Lineage::new(id, true) }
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
        let mut data = handles
            .reader()
            .image()
            .data_ranges(range.clone())
            .map_err(io::Error::other)?
            .into_iter();
        Allocation::of_data(range, |_| Ok(data.next()))
    }

    fn multi_target(&self) -> Option<&dyn MultiTarget> {
        Some(self)
    }

    fn start(&self, step: StorageStep, done: StepDone) {
        self.send(Command::Step(step, done));
    }

    fn prepare_snapshot(&self, name: &str) -> anyhow::Result<Box<dyn Snapshot>> {
        ensure!(self.request.name.snapshot.is_none(), "it is a snapshot itself");
        let whole: ImageName = format!("{}@{name}", self.request.name)
            .parse()
            .ok()
            .context("a snapshot's name is not empty, and has no / or @")?;
        Ok(Box::new(RbdSnapshot { image: self.open(Image::open)?, name: whole }))
    }
}

impl MultiTarget for RbdVolume {
    fn subscribe(&self, on_event: Box<dyn Fn(StorageEvent) + Send + Sync>) {
        self.status.state().on_event = Some(on_event);
    }

    fn is_known(&self) -> bool {
        self.status.state().image.is_some()
    }

    fn problem(&self) -> Option<Problem> {
        self.status.state().problem.clone()
    }
}

/// Its handle asks whichever target has the lock to make the snapshot.
struct RbdSnapshot {
    image: Image,
    name: ImageName,
}

impl Snapshot for RbdSnapshot {
    fn capture(&mut self) -> anyhow::Result<()> {
        Ok(self.image.create_snapshot(self.name.snapshot.as_deref().unwrap_or_default())?)
    }

    fn finish(self: Box<Self>) -> anyhow::Result<String> {
        Ok(self.name.to_string())
    }
}
