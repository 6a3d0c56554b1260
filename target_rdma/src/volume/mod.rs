//! What a target stores data in.

mod memory;

use std::io;

pub use memory::MemoryVolume;
use zcstore_os::{Event, Memory};
use zcstore_protocol::{Depth, Geometry, Status};
use zcstore_transport::{Ticket, Transfer};

/// A volume, as the control thread sees it.
pub trait Volume {
    /// Its size and alignment.
    fn geometry(&self) -> Geometry;

    /// Prepares one queue's access to it.
    fn plan_queue(&self, depth: Depth) -> io::Result<VolumePlan>;
}

/// What a worker needs to use a volume.
pub struct VolumePlan {
    /// Where the fabric finds the payload.
    pub pages: Pages,
    /// Runs on the worker.
    pub build: Box<dyn FnOnce() -> io::Result<Box<dyn VolumeQueue>> + Send>,
}

/// The memory that payload passes through at the target.
#[derive(Clone, Debug)]
pub enum Pages {
    /// The volume itself, byte for byte.
    Own(Memory),
    /// Buffers for one queue, enough for at least the longest request.
    Staging(Memory),
}

impl Pages {
    /// The memory, of whichever kind.
    pub fn memory(&self) -> &Memory {
        let (Self::Own(memory) | Self::Staging(memory)) = self;
        memory
    }
}

/// One queue's access to a volume. Like a fabric, it accepts a prefix of what it is offered.
pub trait VolumeQueue {
    /// Starts jobs: a read fills its pages from the volume, a write stores its pages.
    fn submit(&mut self, jobs: &[Transfer]) -> usize;

    /// Hands over the jobs that have finished, in any order.
    fn reap(&mut self, finished: &mut [(Ticket, Status)]) -> usize;

    /// Signals when a job finishes. Without one, it is polled while it has jobs.
    fn event(&self) -> Option<Event<'_>>;
}
