//! The simulated volume. Its jobs land late and out of order, whether or not anyone still waits for
//! them. A file's jobs end with the target. A multi-target volume's outlive it, and land unless it
//! has been blocklisted.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::{Arc, Weak};

use zcstore_os::Memory;
use zcstore_protocol::control::Lineage;
use zcstore_protocol::{Depth, Geometry, Operation, Status, Ticket};
use zcstore_volume::{
    Buffers, Identity, MultiTarget, QueueBuilder, Records, StepDone, StorageStep, Volume, VolumeIo,
    VolumeQueue,
};

use crate::census::{self, events};
use crate::fabric::TargetSide;
use crate::faults::{self, Fault};
use crate::gateway::{Gateway, Login};
use crate::resources::{Counted, Kind};
use crate::storage::Storage;
use crate::timeline::{Time, at, ms, now, some_of, up_to};
use crate::wire::Notifier;

pub const BLOCK_BYTES: usize = 512;
pub const MAX_TRANSFER: usize = 2 * BLOCK_BYTES;
/// Four buffers, so that a deep queue has to wait for them.
const STAGING_BYTES: usize = 16 << 10;

events! {
    enum DeviceEvent {
        DeviceFailedDuringStore,
    }
}

/// A volume as one run of the target has it. What it has started on a file is dropped with it.
pub struct SimulatedVolume {
    target: usize,
    fabric: TargetSide,
    storage: Arc<Storage>,
    /// As it was named when the volume was opened.
    cache: [u8; 16],
    gateway: Option<Arc<Gateway>>,
}

impl SimulatedVolume {
    pub fn open(target: usize, storage: &Storage, fabric: TargetSide) -> Self {
        let gateway = storage.cluster.is_some().then(|| Gateway::start(target, storage));
        Self { target, fabric, storage: Arc::new(storage.clone()), cache: storage.cache(), gateway }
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
        Identity { id: self.storage.id(), lineage: Lineage::new(self.cache, true) }
    }

    fn staging_bytes(&self, _: Depth) -> usize {
        STAGING_BYTES
    }

    fn plan_queue(&self, _: Depth, buffers: Buffers) -> io::Result<QueueBuilder> {
        let staging = buffers.memories.get(0).unwrap().clone();
        let (storage, cache) = (Arc::downgrade(&self.storage), self.cache);
        let login = self.gateway.as_deref().map(Gateway::login);
        let build = move || {
            let (finished, _counted) = (RefCell::default(), Counted::new(Kind::VolumeQueue));
            let device = Rc::new(Device {
                storage,
                cache,
                login,
                staging,
                finished,
                notifier: Notifier::new(),
            });
            Box::new(JobQueue { device, _counted }) as _
        };
        Ok(Box::new(build))
    }

    fn multi_target(&self) -> Option<&dyn MultiTarget> {
        self.gateway.as_deref().map(|gateway| gateway as _)
    }

    fn records(&self) -> Records {
        self.storage.records()
    }

    fn start(&self, step: StorageStep, done: StepDone) {
        if matches!(step, StorageStep::StoreClaim(_))
            && faults::is_on(Fault::FailDevice(self.target))
        {
            census::record(DeviceEvent::DeviceFailedDuringStore);
            self.fabric.fail();
        }
        if let Some(gateway) = &self.gateway {
            return gateway.take_step(step, done);
        }
        let storage = Arc::downgrade(&self.storage);
        at(self.storage.draw_finish(), move || {
            if let Some(outcome) = storage.upgrade().map(|storage| storage.store(&step)) {
                at(now() + up_to(ms(4)), || done(outcome.map(|()| None)));
            }
        });
    }
}

struct Device {
    storage: Weak<Storage>,
    cache: [u8; 16],
    login: Option<Arc<Login>>,
    staging: Memory,
    finished: RefCell<Vec<(Ticket, Status)>>,
    notifier: Notifier,
}

impl Device {
    fn start(self: Rc<Self>, job: VolumeIo) {
        let submitted = now();
        match self.login.clone() {
            Some(login) => {
                login.clone().send_job(job.operation, move |is_let_in| match is_let_in {
                    true => self.carry_out(&login.storage, job, submitted),
                    false => self.finish(job, Status::IO_ERROR),
                })
            }
            None => at(self.storage.upgrade().unwrap().draw_finish(), move || {
                if let Some(storage) = self.storage.upgrade() {
                    self.carry_out(&storage, job, submitted);
                }
            }),
        }
    }

    fn carry_out(&self, storage: &Storage, job: VolumeIo, submitted: Time) {
        if job.operation == Operation::Flush {
            if storage.cache() != self.cache {
                return self.finish(job, Status::IO_ERROR);
            }
            storage.contents.sync(submitted);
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
        let count = some_of(jobs.len());
        jobs[..count].iter().for_each(|&job| self.device.clone().start(job));
        count
    }

    fn reap(&mut self, finished: &mut [(Ticket, Status)]) -> usize {
        let ready = self.device.finished.take();
        finished[..ready.len()].copy_from_slice(&ready);
        ready.len()
    }

    fn is_lost(&self) -> bool {
        self.device.login.as_deref().is_some_and(Login::is_lost)
    }

    fn set_memory(&mut self, _: usize, _: Option<Memory>) {
        unreachable!("the simulated fabric maps no regions");
    }
}
