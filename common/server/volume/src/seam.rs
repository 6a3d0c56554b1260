//! The traits that every kind of volume implements.

use std::io;
use std::ops::Range;

use zcstore_os::{Event, Memory};
use zcstore_protocol::control::{Allocation, Lineage, VolumeId};
use zcstore_protocol::{
    Checked, Depth, Geometry, IdTable, Operation, Request, Status, Ticket, VolumeOffset,
};

use crate::custody::{MultiTarget, Problem, Records, StepDone, StorageStep};
use crate::progress::Progress;

/// A queue's staging memory: this much for each request, between one longest request and a limit.
const STAGING_PER_REQUEST: usize = 128 << 10;
const MAX_STAGING: usize = 4 << 20;

/// A volume, as the target's control plane sees it. Only the methods that say so wait for the
/// storage, and no control thread calls those.
pub trait Volume: Send + Sync {
    /// Its size and alignment now. Only the size may change, and only upwards.
    fn geometry(&self) -> Geometry;

    /// What tells it from other volumes, and from itself after it has lost data.
    fn identity(&self) -> Identity;

    /// Why it cannot be used now, as far as that is known.
    fn problem(&self) -> Option<Problem> {
        self.multi_target()?.problem()
    }

    /// Whether it is only for load generators.
    fn is_scratch(&self) -> bool {
        false
    }

    /// Its own pages, if it is in memory. Payload is then moved to and from them in place, and the
    /// volume's reads and writes have nothing left to do.
    fn pages(&self) -> Option<&Memory> {
        None
    }

    /// Whether it must never get a buffer that may change during a transfer, as a guest's can.
    fn needs_steady_buffers(&self) -> bool {
        false
    }

    /// How much memory a queue should have for payload, if it cannot use the initiator's.
    fn staging_bytes(&self, depth: Depth) -> usize {
        let longest = self.geometry().max_transfer as usize;
        (depth.get() * STAGING_PER_REQUEST).min(MAX_STAGING).max(longest)
    }

    /// Prepares one queue's access to it. This may pin memory, so no control thread calls it.
    fn plan_queue(&self, depth: Depth, buffers: Buffers) -> io::Result<QueueBuilder>;

    /// Where a range that is inside it has holes. The result may cover only the range's start. This waits.
    fn map(&self, range: Range<u64>) -> io::Result<Allocation> {
        Ok(Allocation::all_data(&range))
    }

    /// What it has besides, if other targets can serve it too.
    fn multi_target(&self) -> Option<&dyn MultiTarget> {
        None
    }

    /// Its records, as they were when it was opened.
    fn records(&self) -> Records {
        Records::default()
    }

    /// Starts a step for its admissions. There is one at a time. A volume that does not outlive the
    /// target has nothing to store.
    fn start(&self, _step: StorageStep, done: StepDone) {
        done(Ok(None));
    }

    /// Starts a snapshot with this name. This waits.
    fn prepare_snapshot(&self, _name: &str) -> anyhow::Result<Box<dyn Snapshot>> {
        anyhow::bail!("it is not in a file; stop its writers, and copy it with `zcstore get`")
    }
}

/// A snapshot that is being made. Dropping it leaves nothing behind.
pub trait Snapshot {
    /// Whether the target has to hold the volume's writes for [`Self::capture`].
    fn needs_hold(&self) -> bool {
        true
    }

    /// Fixes its content.
    fn capture(&mut self) -> anyhow::Result<()>;

    /// Completes it while the volume is in use again, and returns where it is.
    fn finish(self: Box<Self>, progress: &Progress) -> anyhow::Result<String>;
}

/// Which volume it is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Identity {
    /// A client resumes only on the same one.
    pub id: VolumeId,
    /// Whether it has kept its unflushed writes.
    pub lineage: Lineage,
}

/// The memories that a queue's jobs have their buffers in.
#[derive(Clone, Debug, Default)]
pub struct Buffers {
    /// By the index that a job gives.
    pub memories: IdTable<Memory>,
    /// Whether their pages are allocated only when they are first used.
    pub are_sparse: bool,
}

/// Runs on the worker that will use the queue.
pub type QueueBuilder = Box<dyn FnOnce() -> Box<dyn VolumeQueue> + Send>;

/// One operation on a volume. It lies inside the volume, and inside its memory.
#[derive(Clone, Copy, Debug)]
pub struct VolumeIo {
    /// Comes back when it is done.
    pub ticket: Ticket,
    /// What to do.
    pub operation: Operation,
    /// Finish only once the change would survive a loss of power.
    pub is_forced: bool,
    /// Write zeroes without giving up the range's space.
    pub keeps_allocated: bool,
    /// Fail as unsupported rather than write zeroes slowly.
    pub must_be_fast: bool,
    /// Where the range starts.
    pub offset: VolumeOffset,
    /// Its length.
    pub bytes: u32,
    /// For a read or a write: the index of its memory.
    pub memory: u16,
    /// Where its buffer starts in that.
    pub memory_offset: u64,
    /// The next job has the same ticket, and is only a further segment of this read or write. A
    /// volume takes them together, and finishes them as one.
    pub has_more: bool,
}

impl VolumeIo {
    /// The job for a request whose buffer, if it has one, is at this place.
    #[inline]
    pub fn new(ticket: Ticket, request: &Checked, memory: u16, memory_offset: u64) -> Self {
        Self {
            ticket,
            operation: request.operation(),
            is_forced: request.has_flag(Request::FORCE_UNIT_ACCESS),
            keeps_allocated: request.has_flag(Request::KEEP_ALLOCATED),
            must_be_fast: request.has_flag(Request::FAST_ZERO),
            offset: request.volume_offset,
            bytes: request.length,
            memory,
            memory_offset,
            has_more: false,
        }
    }

    /// Cuts jobs into operations, each with all its segments.
    #[inline]
    pub fn operations(jobs: &[Self]) -> impl Iterator<Item = &[Self]> {
        jobs.chunk_by(|job, _| job.has_more)
    }
}

/// One queue's access to a volume. No method blocks.
pub trait VolumeQueue {
    /// Starts the first of `jobs`, and returns how many. The rest are offered again.
    fn submit(&mut self, jobs: &[VolumeIo]) -> usize;

    /// Hands over the jobs that have finished, in any order.
    fn reap(&mut self, finished: &mut [(Ticket, Status)]) -> usize;

    /// Fills or empties a place among its memories. No job in flight uses that place.
    fn set_memory(&mut self, index: usize, memory: Option<Memory>);

    /// Whether its target has lost its hold on the volume: an image's lock, or a file's place. The jobs
    /// that have failed then say nothing about the volume's data, and must not be answered.
    fn is_lost(&self) -> bool {
        false
    }

    /// Whether one of its events will signal when a job finishes. If not, it has to be polled.
    fn can_sleep(&self) -> bool {
        false
    }

    /// They stay the same for its whole life.
    fn events(&self) -> [Option<Event<'_>>; 2] {
        [None, None]
    }
}
