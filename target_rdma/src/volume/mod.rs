//! What a target stores data in.

mod file;
mod memory;

use std::io;

pub use file::{BackingFile, FileRequest, FileVolume, Tuning};
pub use memory::MemoryVolume;
use zcstore_os::{Event, Memory};
use zcstore_protocol::control::Lineage;
use zcstore_protocol::{Depth, Geometry, Status};
use zcstore_transport::{Armed, Ticket, Transfer};

/// A volume, as the control thread sees it.
pub trait Volume {
    /// Its size and alignment.
    fn geometry(&self) -> Geometry;

    /// What tells it from other volumes, and from itself after it has lost data.
    fn lineage(&self) -> Lineage;

    /// Its own pages, if it has any, for a device to register once and for all.
    fn pages(&self) -> Option<&Memory> {
        None
    }

    /// Prepares one queue's access to it. `regions` are the connection's, if they are mapped here.
    fn plan_queue(&self, depth: Depth, regions: Option<&[Memory]>) -> io::Result<VolumePlan>;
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
    /// None: the volume reads and writes the mapped regions itself. This is the first of them.
    Lent(Memory),
}

impl Pages {
    /// The memory, of whichever kind.
    pub fn memory(&self) -> &Memory {
        let (Self::Own(memory) | Self::Staging(memory) | Self::Lent(memory)) = self;
        memory
    }
}

/// One queue's access to a volume. Like a fabric, it accepts a prefix of what it is offered.
pub trait VolumeQueue {
    /// Starts jobs: a read fills its pages from the volume, a write stores its pages, and the
    /// other operations have none.
    fn submit(&mut self, jobs: &[Transfer]) -> usize;

    /// Hands over the jobs that have finished, in any order.
    fn reap(&mut self, finished: &mut [(Ticket, Status)]) -> usize;

    /// Whether it can sleep on its events while it has jobs.
    fn arm(&self) -> Armed {
        Armed::NoEvent
    }

    /// One of them signals when a job finishes.
    fn events(&self) -> [Option<Event<'_>>; 2] {
        [None, None]
    }
}
