//! A volume in the target's memory. Its pages are read and written in place, which leaves the
//! volume itself nothing to do but zero them.

use std::io;
use std::ops::Range;

use zcstore_os::disk::is_zero;
use zcstore_os::{Memory, host};
use zcstore_protocol::control::{Allocation, Lineage, VolumeId};
use zcstore_protocol::limits::MAX_TRANSFER;
use zcstore_protocol::{Depth, Geometry, Operation, Status, Ticket};

use crate::{Buffers, Identity, QueueBuilder, Volume, VolumeIo, VolumeQueue};

/// Bytes zeroed before the worker turns to its other queues, unless one request has more.
const ZEROING_BYTES: usize = 256 << 10;
/// The unit of a map, and the most that one map reads.
const HOLE_BYTES: usize = 4096;
const MAPPED_BYTES: u64 = 64 << 20;

/// A volume that lasts as long as the process.
#[derive(Debug)]
pub struct MemoryVolume {
    memory: Memory,
    block_size: u32,
    id: [u8; 16],
    huge_page_bytes: u64,
    is_scratch: bool,
}

impl MemoryVolume {
    /// What offsets, lengths and buffers must be multiples of: a cache line.
    pub const ALIGNMENT: u32 = 64;

    /// A volume of zeros. Its pages are allocated now: until written, they would all be the
    /// kernel's one zero page, and reading that would flatter a benchmark.
    pub fn new(capacity: u64, block_size: u32) -> io::Result<Self> {
        host::check_available_memory(capacity)?;
        let memory = Memory::private(capacity.try_into().map_err(io::Error::other)?)?;
        let huge_page_bytes = host::huge_bytes_of(capacity, || memory.fault_in())?;
        Ok(Self { memory, huge_page_bytes, block_size, id: host::random()?, is_scratch: false })
    }

    /// The same, for load generators only.
    pub fn into_scratch(self) -> Self {
        Self { is_scratch: true, ..self }
    }

    /// About how much of it was put on huge pages.
    pub fn huge_page_bytes(&self) -> u64 {
        self.huge_page_bytes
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
        Identity { id: VolumeId(self.id), lineage: Lineage::default() }
    }

    fn is_scratch(&self) -> bool {
        self.is_scratch
    }

    fn pages(&self) -> Option<&Memory> {
        Some(&self.memory)
    }

    /// All its pages are allocated, so a page of zeros counts as a hole.
    fn map(&self, range: Range<u64>) -> io::Result<Allocation> {
        let (mut allocation, mut copy) = (Allocation::default(), [0; HOLE_BYTES]);
        let (mut start, end) = (range.start, range.end.min(range.start + MAPPED_BYTES));
        while start < end {
            let length =
                (end.min((start + 1).next_multiple_of(HOLE_BYTES as u64)) - start) as usize;
            let page = self.memory.span(start, length).ok_or(io::ErrorKind::InvalidInput)?;
            let mut starts_with_zeros = |bytes: usize| {
                page.part(0..bytes).read(&mut copy[..bytes]);
                is_zero(&copy[..bytes])
            };
            // Most data shows in its first cache line, which saves reading the whole volume twice.
            let is_hole = starts_with_zeros(length.min(64)) && starts_with_zeros(length);
            if !allocation.push(length as u64, is_hole) {
                break;
            }
            start += length as u64;
        }
        Ok(allocation)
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
    fn submit(&mut self, jobs: &[VolumeIo]) -> usize {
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
