//! What the Comch fast path and RDMA have in common: both carry messages between numbered slots.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use zcstore_os::{Event, Memory, Span};

use crate::memory::Buffers;
use crate::{Device, Map};

/// How many slots a carrier has. Those for receiving are numbered first.
#[derive(Clone, Copy, Debug)]
pub struct Slots {
    /// For receiving.
    pub receives: usize,
    /// For sending.
    pub sends: usize,
    /// The size of each.
    pub bytes: usize,
}

impl Slots {
    /// How many there are.
    pub fn count(self) -> usize {
        self.receives + self.sends
    }
}

/// The memory of a carrier's slots.
pub struct MessageBuffers {
    pub(crate) buffers: Rc<Buffers>,
    memory: Memory,
    /// How many, and how large.
    pub shape: Slots,
}

impl MessageBuffers {
    pub(crate) fn new(device: &Arc<Device>, shape: Slots, access: u32) -> io::Result<Self> {
        let memory = Memory::private(shape.count() * shape.bytes)?;
        let map = Map::of_memory(device, memory.clone(), access)?;
        Ok(Self { buffers: Rc::new(Buffers::side_by_side(map, shape.count())?), memory, shape })
    }

    /// The first `bytes` of a slot.
    pub fn span(&self, slot: usize, bytes: usize) -> io::Result<Span<'_>> {
        let span = self.memory.span((slot * self.shape.bytes) as u64, bytes);
        span.filter(|_| bytes <= self.shape.bytes).ok_or_else(|| io::Error::other("no such slot"))
    }

    /// The message that a finished receive brought.
    pub fn received(&self, slot: usize) -> io::Result<Span<'_>> {
        self.span(slot, self.buffers.filled(slot)?)
    }
}

/// One end of a queue. It belongs to the thread that made it.
pub trait MessageQueue {
    /// What the other end needs to find this one.
    fn poll_address(&mut self) -> Poll<io::Result<Vec<u8>>>;

    /// Takes the other end's address.
    fn connect(&mut self, peer: &[u8]) -> io::Result<()>;

    /// Ready once tasks can be queued.
    fn poll_open(&mut self) -> Poll<io::Result<()>>;

    /// Its slots.
    fn slots(&self) -> &MessageBuffers;

    /// Queues a receive into a slot.
    fn receive(&mut self, slot: usize) -> io::Result<()>;

    /// Queues a send from a slot.
    fn send(&mut self, slot: usize, bytes: usize) -> io::Result<()>;

    /// Submits what is queued, as far as the device takes it.
    fn flush(&mut self) -> io::Result<()>;

    /// Lets the device report. Returns whether it may have more.
    fn progress(&mut self) -> bool;

    /// Signals after [`Self::arm`], if this queue can be slept on.
    fn event(&self) -> Option<Event<'_>> {
        None
    }

    /// Asks for the event to signal at the next completion. Returns whether that can be relied on.
    fn arm(&mut self) -> io::Result<bool> {
        Ok(false)
    }

    /// The next slot whose task has finished.
    fn reap(&mut self) -> io::Result<Option<usize>>;

    /// Ready once no task is left.
    fn poll_close(&mut self) -> Poll<()>;
}
