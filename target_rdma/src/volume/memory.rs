//! A volume in the target's memory. The fabric reads and writes its pages in place, which leaves
//! the volume itself nothing to do but zero them.

use std::io;

use zcstore_os::{Memory, host};
use zcstore_protocol::control::Lineage;
use zcstore_protocol::limits::MAX_TRANSFER;
use zcstore_protocol::{Depth, Geometry, Operation, Status};
use zcstore_transport::{Backlog, Ticket, Transfer};

use super::{Pages, Volume, VolumePlan, VolumeQueue};

/// Bytes zeroed before the worker turns to its other queues, unless one request has more.
const ZEROING_BYTES: usize = 256 << 10;

/// A volume that lasts as long as the process.
#[derive(Debug)]
pub struct MemoryVolume {
    memory: Memory,
    block_size: u32,
    id: [u8; 16],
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
        Ok(Self { memory, block_size, id: host::random()? })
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
            max_discard: MAX_TRANSFER,
            read_only: false,
        }
    }

    fn lineage(&self) -> Lineage {
        Lineage { volume: self.id, ..Lineage::default() }
    }

    fn pages(&self) -> Option<&Memory> {
        Some(&self.memory)
    }

    fn plan_queue(&self, depth: Depth, _: Option<&[Memory]>) -> io::Result<VolumePlan> {
        let queue =
            Immediate { memory: self.memory.clone(), finished: Backlog::new(depth.credits()) };
        let pages = Pages::Own(self.memory.clone());
        Ok(VolumePlan { pages, build: Box::new(|| Ok(Box::new(queue))) })
    }
}

struct Immediate {
    memory: Memory,
    finished: Backlog<(Ticket, Status)>,
}

impl VolumeQueue for Immediate {
    fn submit(&mut self, jobs: &[Transfer]) -> usize {
        let mut zeroed = 0;
        for (index, Transfer { ticket, request, .. }) in jobs.iter().enumerate() {
            if let Operation::Discard | Operation::WriteZeroes = request.operation() {
                if zeroed >= ZEROING_BYTES {
                    return index;
                }
                let pages = self.memory.span(request.volume_offset.0, request.length as usize);
                pages.expect("a checked request is in bounds").clear();
                zeroed += request.length as usize;
            }
            self.finished.push((*ticket, Status::OK));
        }
        jobs.len()
    }

    fn reap(&mut self, finished: &mut [(Ticket, Status)]) -> usize {
        self.finished.pop_into(finished)
    }
}
