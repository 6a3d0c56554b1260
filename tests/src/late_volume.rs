//! A volume that behaves like a disk on a bad day: it has little staging memory, says "again",
//! finishes late and out of order, and can be told to stall, fail or damage data.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use zcstore_os::Memory;
use zcstore_protocol::control::Allocation;
use zcstore_protocol::{Depth, Geometry, IdTable, Operation, Status, Ticket};
use zcstore_volume::{Buffers, Identity, QueueBuilder, Volume, VolumeIo, VolumeQueue};

const SECTOR: usize = 512;
/// Also all the staging memory that a queue has, so that requests have to wait for it.
const MAX_TRANSFER: usize = 1 << 20;

/// What goes wrong with requests that start at one offset.
#[derive(Clone, Copy, Debug)]
pub enum InjectedFault {
    /// They fail.
    Fail,
    /// Writes are acknowledged and dropped.
    Lose,
    /// The same, except for the first.
    KeepOld,
    /// Only the first half of a write lands.
    Tear,
    /// Reads are served from the next block.
    Misplace,
}

/// A sparse volume of 1 TiB. Clones are handles on the same one.
#[derive(Clone, Default)]
pub struct LateVolume(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    sectors: HashMap<u64, [u8; SECTOR]>,
    inject_fault: Option<(u64, InjectedFault)>,
    stalled: bool,
    jobs: usize,
    jobs_ever: usize,
    growth: u64,
}

impl LateVolume {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Spoils the requests at `offset` from now on.
    pub fn inject_fault(&self, offset: u64, how: InjectedFault) {
        self.state().inject_fault = Some((offset, how));
    }

    /// While stalled, it starts jobs and finishes none.
    pub fn set_stalled(&self, stalled: bool) {
        self.state().stalled = stalled;
    }

    /// Makes it larger.
    pub fn grow(&self, bytes: u64) {
        self.state().growth += bytes;
    }

    /// How many jobs it has started.
    pub fn jobs_ever(&self) -> usize {
        self.state().jobs_ever
    }

    /// How many jobs it has started and not finished.
    pub fn jobs(&self) -> usize {
        self.state().jobs
    }
}

impl Volume for LateVolume {
    fn geometry(&self) -> Geometry {
        Geometry {
            capacity: (1 << 40) + self.state().growth,
            block_size: 4096,
            io_alignment: SECTOR as u32,
            buffer_alignment: SECTOR as u32,
            max_transfer: MAX_TRANSFER as u32,
            max_discard: MAX_TRANSFER as u32,
            read_only: false,
        }
    }

    fn identity(&self) -> Identity {
        Identity::default()
    }

    /// It can tell only that it has never been written.
    fn map(&self, range: Range<u64>) -> io::Result<Allocation> {
        crate::wait_for("the volume to go on", || (!self.state().stalled).then_some(()));
        let mut allocation = Allocation::default();
        match self.state().sectors.is_empty() && allocation.push(range.end - range.start, true) {
            true => Ok(allocation),
            false => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    fn staging_bytes(&self, _: Depth) -> usize {
        MAX_TRANSFER
    }

    fn plan_queue(&self, _: Depth, Buffers { memories, .. }: Buffers) -> io::Result<QueueBuilder> {
        let rng = fastrand::Rng::with_seed(7420);
        let queue = LateQueue { volume: self.clone(), memories, jobs: Vec::new(), rng };
        Ok(Box::new(|| Box::new(queue)))
    }
}

struct LateQueue {
    volume: LateVolume,
    memories: IdTable<Memory>,
    /// Each with all its segments.
    jobs: Vec<Vec<VolumeIo>>,
    rng: fastrand::Rng,
}

impl VolumeQueue for LateQueue {
    fn submit(&mut self, jobs: &[VolumeIo]) -> usize {
        let operations = self.rng.usize(..=VolumeIo::operations(jobs).count());
        let taken = || VolumeIo::operations(jobs).take(operations);
        self.jobs.extend(taken().map(Vec::from));
        let mut state = self.volume.state();
        (state.jobs, state.jobs_ever) = (state.jobs + operations, state.jobs_ever + operations);
        taken().map(<[VolumeIo]>::len).sum()
    }

    fn reap(&mut self, finished: &mut [(Ticket, Status)]) -> usize {
        let mut state = self.volume.state();
        if state.stalled || self.rng.bool() {
            return 0;
        }
        let count = self.rng.usize(..=self.jobs.len());
        for result in &mut finished[..count] {
            let segments = self.jobs.swap_remove(self.rng.usize(..self.jobs.len()));
            let failure = segments
                .iter()
                .map(|it| state.carry_out(it, &self.memories))
                .find(|&it| it != Status::OK);
            *result = (segments[0].ticket, failure.unwrap_or(Status::OK));
        }
        state.jobs -= count;
        count
    }

    fn set_memory(&mut self, index: usize, memory: Option<Memory>) {
        let uses_it =
            |job: &VolumeIo| job.operation.has_payload() && usize::from(job.memory) == index;
        assert!(!self.jobs.iter().flatten().any(uses_it), "a memory was changed under a job");
        self.memories.set(index, memory);
    }
}

impl State {
    fn carry_out(&mut self, job: &VolumeIo, memories: &IdTable<Memory>) -> Status {
        let (mut offset, mut length) = (job.offset.0, job.bytes as u64);
        let operation = job.operation;
        match (self.inject_fault.filter(|it| it.0 == offset).map(|it| it.1), operation) {
            (Some(InjectedFault::Fail), _) => return Status::IO_ERROR,
            (Some(InjectedFault::Lose), Operation::Write) => length = 0,
            (Some(InjectedFault::KeepOld), Operation::Write)
                if self.sectors.contains_key(&offset) =>
            {
                length = 0;
            }
            (Some(InjectedFault::Tear), Operation::Write) => length /= 2,
            (Some(InjectedFault::Misplace), Operation::Read) => offset += length,
            _ => {}
        }
        for within in (0..length).step_by(SECTOR) {
            let memory = || memories.get(job.memory.into()).unwrap();
            let span = || memory().span(job.memory_offset + within, SECTOR).unwrap();
            let at = offset + within;
            match operation {
                Operation::Read => span().write(self.sectors.get(&at).unwrap_or(&[0; SECTOR])),
                Operation::Write => span().read(self.sectors.entry(at).or_insert([0; SECTOR])),
                _ => drop(self.sectors.remove(&at)),
            }
        }
        Status::OK
    }
}
