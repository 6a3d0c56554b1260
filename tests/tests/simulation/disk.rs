//! The simulated volume. Its jobs land late and out of order, whether or not anyone still waits for
//! them, for as long as the target lives. Its data is the model's, and so outlives the target.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::{Arc, Weak};

use zcstore_os::Memory;
use zcstore_protocol::{Depth, Geometry, Operation, Status, Ticket};
use zcstore_volume::{Buffers, Identity, Job, QueueBuilder, Volume, VolumeQueue};

use crate::census::{Counted, Kind};
use crate::faults::{self, Fault};
use crate::model::{BLOCK_BYTES, BLOCKS, MODEL};
use crate::timeline::{at, ms, one_in, some_of, up_to};
use crate::wire::Bell;

pub const MAX_TRANSFER: usize = 2 * BLOCK_BYTES;
/// Four buffers, so that a deep queue has to wait for them.
const STAGING_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Disk {
    target_lives: Arc<()>,
}

impl Volume for Disk {
    fn geometry(&self) -> Geometry {
        Geometry {
            capacity: (BLOCKS * BLOCK_BYTES) as u64,
            block_size: BLOCK_BYTES as u32,
            io_alignment: BLOCK_BYTES as u32,
            buffer_alignment: BLOCK_BYTES as u32,
            max_transfer: MAX_TRANSFER as u32,
            max_discard: MAX_TRANSFER as u32,
            read_only: false,
        }
    }

    fn identity(&self) -> Identity {
        Identity::default()
    }

    fn staging_bytes(&self, _: Depth) -> usize {
        STAGING_BYTES
    }

    fn plan_queue(&self, _: Depth, buffers: Buffers) -> io::Result<QueueBuilder> {
        let staging = buffers.memories.get(0).unwrap().clone();
        let target_lives = Arc::downgrade(&self.target_lives);
        let build = || {
            let (finished, _counted) = (RefCell::default(), Counted::new(Kind::VolumeQueue));
            let device = Rc::new(Device { target_lives, staging, finished, bell: Bell::new() });
            Box::new(DiskQueue { device, _counted }) as _
        };
        Ok(Box::new(build))
    }
}

struct Device {
    target_lives: Weak<()>,
    staging: Memory,
    finished: RefCell<Vec<(Ticket, Status)>>,
    bell: Bell,
}

impl Device {
    fn carry_out(&self, Job { ticket, operation, offset, bytes, memory_offset, .. }: Job) {
        if self.target_lives.strong_count() == 0 {
            return;
        }
        for within in (0..u64::from(bytes)).step_by(BLOCK_BYTES) {
            let pages = self.staging.span(memory_offset + within, BLOCK_BYTES).unwrap();
            let block = (offset.0 + within) as usize / BLOCK_BYTES;
            match operation {
                Operation::Read => pages.write(&MODEL.with_borrow(|it| it.stored(block)).bytes()),
                _ => {
                    let mut bytes = [0; BLOCK_BYTES];
                    pages.read(&mut bytes);
                    MODEL.with_borrow_mut(|model| model.land(block, &bytes));
                }
            }
        }
        self.finished.borrow_mut().push((ticket, Status::OK));
        self.bell.ring();
    }
}

struct DiskQueue {
    device: Rc<Device>,
    _counted: Counted,
}

impl VolumeQueue for DiskQueue {
    fn submit(&mut self, jobs: &[Job]) -> usize {
        let count = some_of(jobs.len());
        for &job in &jobs[..count] {
            let device = self.device.clone();
            let delay = up_to(if one_in(20) { ms(150) } else { ms(5) });
            at(faults::release(Fault::Stall) + delay, move || device.carry_out(job));
        }
        count
    }

    fn reap(&mut self, finished: &mut [(Ticket, Status)]) -> usize {
        let ready = self.device.finished.take();
        finished[..ready.len()].copy_from_slice(&ready);
        ready.len()
    }

    fn set_memory(&mut self, _: usize, _: Option<Memory>) {
        unreachable!("the simulated fabric maps no regions");
    }
}
