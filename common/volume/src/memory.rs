//! A volume in the target's memory. Its pages are read and written in place, which leaves the
//! volume itself nothing to do but zero them.

use std::io;

use zcstore_os::{Memory, host};
use zcstore_protocol::control::{Lineage, VolumeId};
use zcstore_protocol::limits::MAX_TRANSFER;
use zcstore_protocol::{Depth, Geometry, Operation, Status, Ticket};

use crate::{Buffers, Identity, Job, QueueBuilder, Volume, VolumeQueue};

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

    fn identity(&self) -> Identity {
        Identity {
            id: VolumeId(self.id),
            lineage: Lineage { volume: self.id, ..Lineage::default() },
        }
    }

    fn pages(&self) -> Option<&Memory> {
        Some(&self.memory)
    }

    fn plan_queue(&self, depth: Depth, _: Buffers) -> io::Result<QueueBuilder> {
        let queue = MemoryQueue {
            memory: self.memory.clone(),
            finished: Vec::with_capacity(depth.credits()),
        };
        Ok(Box::new(|| Box::new(queue)))
    }
}

struct MemoryQueue {
    memory: Memory,
    finished: Vec<(Ticket, Status)>,
}

impl VolumeQueue for MemoryQueue {
    fn submit(&mut self, jobs: &[Job]) -> usize {
        let mut zeroed = 0;
        for (index, job) in jobs.iter().enumerate() {
            if let Operation::Discard | Operation::WriteZeroes = job.operation {
                if zeroed >= ZEROING_BYTES {
                    return index;
                }
                let pages = self.memory.span(job.offset.0, job.bytes as usize);
                pages.expect("a job is in bounds").clear();
                zeroed += job.bytes as usize;
            }
            self.finished.push((job.ticket, Status::OK));
        }
        jobs.len()
    }

    fn reap(&mut self, finished: &mut [(Ticket, Status)]) -> usize {
        let count = self.finished.len().min(finished.len());
        finished[..count].copy_from_slice(&self.finished[..count]);
        self.finished.drain(..count);
        count
    }

    fn set_memory(&mut self, _: usize, _: Option<Memory>) {}
}
