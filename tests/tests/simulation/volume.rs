//! The simulated volume. Its jobs land late and out of order, whether or not anyone still waits for
//! them, for as long as the target lives. Its data and its claim outlive the target. The jobs of a
//! shared volume outlive it too, and land unless it has been blocklisted.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::{Arc, Mutex, Weak};

use zcstore_os::Memory;
use zcstore_protocol::control::{Lineage, VolumeId};
use zcstore_protocol::{Depth, Geometry, Operation, Status, Ticket};
use zcstore_volume::{
    Buffers, Identity, MultiTarget, QueueBuilder, Records, StepDone, StorageStep, StoredClaim,
    Volume, VolumeIo, VolumeQueue,
};

use crate::faults::{self, Fault};
use crate::resources::{Counted, Kind};
use crate::shared::{Client, Gateway, Lock};
use crate::timeline::{Time, at, ms, now, one_in, some_of, up_to};
use crate::wire::Notifier;

pub const BLOCK_BYTES: usize = 512;
pub const MAX_TRANSFER: usize = 2 * BLOCK_BYTES;
/// Four buffers, so that a deep queue has to wait for them.
const STAGING_BYTES: usize = 16 << 10;

/// A volume's data. A scenario's model keeps it, and so sees every block that lands.
pub trait Contents: Send + Sync {
    fn blocks(&self) -> usize;

    fn read(&self, block: usize) -> Vec<u8>;

    /// The volume was given the job at `submitted`.
    fn write(&self, block: usize, bytes: &[u8], submitted: Time);
}

/// The part of a volume that outlives the target.
#[derive(Clone)]
pub struct Storage {
    pub index: usize,
    contents: Arc<dyn Contents>,
    pub claim: Arc<Mutex<StoredClaim>>,
    /// If targets share it.
    pub lock: Option<Arc<Mutex<Lock>>>,
}

impl Storage {
    pub fn new(index: usize, contents: impl Contents + 'static) -> Self {
        Self {
            index,
            contents: Arc::new(contents),
            claim: Arc::new(StoredClaim::None.into()),
            lock: None,
        }
    }

    pub fn records(&self) -> Records {
        Records { claim: self.claim.lock().unwrap().clone(), ..Records::default() }
    }

    /// When something that starts now finishes.
    pub fn draw_finish(&self) -> Time {
        let delay = up_to(if one_in(20) { ms(150) } else { ms(5) });
        faults::release(Fault::Stall(self.index)) + delay
    }
}

/// A volume as one run of the target has it. What it has started is dropped with it.
pub struct SimulatedVolume {
    storage: Arc<Storage>,
    gateway: Option<Gateway>,
}

impl SimulatedVolume {
    pub fn open(target: usize, storage: &Storage) -> Self {
        Self { storage: Arc::new(storage.clone()), gateway: Gateway::new(target, storage) }
    }
}

impl Volume for SimulatedVolume {
    fn geometry(&self) -> Geometry {
        Geometry {
            capacity: (self.storage.contents.blocks() * BLOCK_BYTES) as u64,
            block_size: BLOCK_BYTES as u32,
            io_alignment: BLOCK_BYTES as u32,
            buffer_alignment: BLOCK_BYTES as u32,
            max_transfer: MAX_TRANSFER as u32,
            max_discard: MAX_TRANSFER as u32,
            read_only: false,
        }
    }

    fn identity(&self) -> Identity {
        let volume = [self.storage.index as u8; 16];
        let lineage = Lineage::new([0; 16], true);
        Identity { id: VolumeId(volume), lineage }
    }

    fn staging_bytes(&self, _: Depth) -> usize {
        STAGING_BYTES
    }

    fn plan_queue(&self, _: Depth, buffers: Buffers) -> io::Result<QueueBuilder> {
        let staging = buffers.memories.get(0).unwrap().clone();
        let storage = Arc::downgrade(&self.storage);
        let client = self.gateway.as_ref().map(Gateway::client);
        let build = || {
            let (finished, _counted) = (RefCell::default(), Counted::new(Kind::VolumeQueue));
            let device =
                Rc::new(Device { storage, client, staging, finished, notifier: Notifier::new() });
            Box::new(JobQueue { device, _counted }) as _
        };
        Ok(Box::new(build))
    }

    fn multi_target(&self) -> Option<&dyn MultiTarget> {
        self.gateway.as_ref().map(|it| it as _)
    }

    fn records(&self) -> Records {
        self.storage.records()
    }

    fn start(&self, step: StorageStep, done: StepDone) {
        if let Some(gateway) = &self.gateway {
            return gateway.start(step, done);
        }
        let StorageStep::StoreClaim(claim) = step else { panic!("{step:?}") };
        let storage = Arc::downgrade(&self.storage);
        at(self.storage.draw_finish(), move || {
            if let Some(storage) = storage.upgrade() {
                *storage.claim.lock().unwrap() = StoredClaim::Some(claim);
                done(Ok(None));
            }
        });
    }
}

struct Device {
    storage: Weak<Storage>,
    client: Option<Arc<Client>>,
    staging: Memory,
    finished: RefCell<Vec<(Ticket, Status)>>,
    notifier: Notifier,
}

impl Device {
    fn carry_out(&self, job: VolumeIo, submitted: Time) {
        let shared = self.client.as_ref().map(|it| it.storage());
        let Some(storage) = self.storage.upgrade().or(shared) else { return };
        if self.client.as_ref().is_some_and(|it| it.is_turned_away()) {
            return self.finish(job, Status::IO_ERROR);
        }
        for within in (0..u64::from(job.bytes)).step_by(BLOCK_BYTES) {
            let pages = || self.staging.span(job.memory_offset + within, BLOCK_BYTES).unwrap();
            let block = (job.offset.0 + within) as usize / BLOCK_BYTES;
            if job.operation == Operation::Read {
                pages().write(&storage.contents.read(block));
                continue;
            }
            // A discard leaves zeros too.
            let mut bytes = [0; BLOCK_BYTES];
            if job.operation == Operation::Write {
                pages().read(&mut bytes);
            }
            storage.contents.write(block, &bytes, submitted);
        }
        self.finish(job, Status::OK);
    }

    fn finish(&self, job: VolumeIo, status: Status) {
        self.finished.borrow_mut().push((job.ticket, status));
        self.notifier.notify();
    }
}

struct JobQueue {
    device: Rc<Device>,
    _counted: Counted,
}

impl VolumeQueue for JobQueue {
    fn submit(&mut self, jobs: &[VolumeIo]) -> usize {
        let (count, storage) = (some_of(jobs.len()), self.device.storage.upgrade().unwrap());
        for &job in &jobs[..count] {
            let (device, submitted) = (self.device.clone(), now());
            let due = device
                .client
                .as_ref()
                .map_or_else(|| storage.draw_finish(), |it| it.send(job.operation));
            at(due, move || device.carry_out(job, submitted));
        }
        count
    }

    fn reap(&mut self, finished: &mut [(Ticket, Status)]) -> usize {
        let ready = self.device.finished.take();
        finished[..ready.len()].copy_from_slice(&ready);
        ready.len()
    }

    fn is_lost(&self) -> bool {
        self.device.client.as_ref().is_some_and(|it| it.is_lost())
    }

    fn set_memory(&mut self, _: usize, _: Option<Memory>) {
        unreachable!("the simulated fabric maps no regions");
    }
}
