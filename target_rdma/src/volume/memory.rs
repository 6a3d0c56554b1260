//! A volume in the target's memory. The fabric reads and writes its pages in place, which leaves
//! the volume itself nothing to do.

use std::io;

use zcstore_os::{Event, Memory, host};
use zcstore_protocol::limits::MAX_TRANSFER;
use zcstore_protocol::{Depth, Geometry, Status};
use zcstore_transport::{Backlog, Ticket, Transfer};

use super::{Pages, Volume, VolumePlan, VolumeQueue};

/// A volume that lasts as long as the process.
#[derive(Debug)]
pub struct MemoryVolume {
    memory: Memory,
    block_size: u32,
}

impl MemoryVolume {
    /// What offsets, lengths and buffers must be multiples of: a cache line.
    pub const ALIGNMENT: u32 = 64;

    /// A volume of zeros. Its pages are allocated now: until written, they would all be the
    /// kernel's one zero page, and reading that would flatter a benchmark.
    pub fn new(capacity: u64, block_size: u32) -> io::Result<Self> {
        host::check_available_memory(capacity)?;
        let memory = Memory::private(capacity.try_into().map_err(io::Error::other)?)?;
        memory.fault_in()?;
        Ok(Self { memory, block_size })
    }

    /// Its pages.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }
}

impl Volume for MemoryVolume {
    fn geometry(&self) -> Geometry {
        Geometry {
            capacity: self.memory.bytes() as u64,
            block_size: self.block_size,
            io_alignment: Self::ALIGNMENT,
            buffer_alignment: Self::ALIGNMENT,
            max_transfer: MAX_TRANSFER,
        }
    }

    fn plan_queue(&self, depth: Depth) -> io::Result<VolumePlan> {
        let queue = Immediate(Backlog::new(depth.credits()));
        let pages = Pages::Own(self.memory.clone());
        Ok(VolumePlan { pages, build: Box::new(|| Ok(Box::new(queue))) })
    }
}

struct Immediate(Backlog<(Ticket, Status)>);

impl VolumeQueue for Immediate {
    fn submit(&mut self, jobs: &[Transfer]) -> usize {
        jobs.iter().for_each(|job| self.0.push((job.ticket, Status::OK)));
        jobs.len()
    }

    fn reap(&mut self, finished: &mut [(Ticket, Status)]) -> usize {
        self.0.pop_into(finished)
    }

    fn event(&self) -> Option<Event<'_>> {
        None
    }
}
