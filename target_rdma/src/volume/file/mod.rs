//! A volume in a raw image or on a block device, byte for byte.

mod backing;
mod crew;
mod probe;
mod queue;

use std::fs::File;
use std::io;
use std::sync::{Arc, Once, OnceLock};

pub use backing::{BackingFile, FileRequest};
use zcstore_cli::units::format_size;
use zcstore_os::{DiskRing, Memory};
use zcstore_protocol::control::Lineage;
use zcstore_protocol::{Depth, Geometry};

use self::crew::{Crew, Disk};
use self::queue::FileQueue;
use super::{Pages, Volume, VolumePlan};

/// No disk is faster with longer requests, and every staged queue needs room for the longest.
const MAX_TRANSFER: u32 = 1 << 20;
const MAX_DISCARD: u32 = 1 << 30;

/// A staged queue's memory: this much for each request, between one longest request and a limit.
const STAGING_PER_REQUEST: usize = 128 << 10;
const MAX_STAGING: usize = 4 << 20;

/// The crew's size when it has only the odd discard to do, and when it has everything.
const THREADS_WITH_RING: usize = 2;
const THREADS_WITHOUT: usize = 16;

type SyncFile = Arc<dyn Fn(&File) -> io::Result<()> + Send + Sync>;

/// What a test may change.
#[derive(Clone)]
pub struct Tuning {
    /// Whether to try io_uring.
    pub io_uring: bool,
    /// What a flush calls.
    pub sync: SyncFile,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { io_uring: true, sync: Arc::new(File::sync_data) }
    }
}

/// A volume that outlives the target.
pub struct FileVolume {
    data: Arc<File>,
    geometry: Geometry,
    lineage: Lineage,
    has_io_uring: bool,
    crew: Crew,
    fallbacks: Arc<Fallbacks>,
}

/// Says of each slower way that it has been taken, the first time.
struct Fallbacks {
    name: String,
    ring: Once,
    registration: Once,
}

impl Fallbacks {
    fn no_ring(&self, error: &io::Error) {
        self.ring.call_once(|| {
            log::warn!(
                "{}: using threads in place of io_uring, which is not available: {error}",
                self.name
            );
        });
    }

    fn no_registration(&self, error: &io::Error) {
        self.registration.call_once(|| {
            log::warn!(
                "{}: using unregistered buffers, which is slower: {error}; io_uring registers up to \
                 1 GiB at a time, within the memlock limit (`ulimit -l`)",
                self.name
            );
        });
    }
}

impl FileVolume {
    /// Starts the volume's threads.
    pub fn new(file: BackingFile, tuning: Tuning) -> io::Result<Self> {
        let BackingFile { data, sync, path, capacity, block_size, read_only, is_device, is_direct } =
            file;
        let (data, name) = (Arc::new(data), path.display().to_string());
        let fallbacks =
            Fallbacks { name: name.clone(), ring: Once::new(), registration: Once::new() };
        let try_ring =
            || DiskRing::new(data.clone(), Vec::new(), 1).inspect_err(|it| fallbacks.no_ring(it));
        let has_io_uring = tuning.io_uring && try_ring().is_ok();
        log::info!(
            "{name}: {}volume of {} in blocks of {}, through {} and {}",
            if read_only { "read-only " } else { "" },
            format_size(capacity),
            format_size(block_size.into()),
            if has_io_uring { "io_uring" } else { "threads" },
            if is_direct { "O_DIRECT" } else { "the page cache" },
        );

        let geometry = Geometry {
            capacity,
            block_size,
            io_alignment: block_size,
            buffer_alignment: block_size.min(4096),
            max_transfer: MAX_TRANSFER,
            max_discard: MAX_DISCARD,
            read_only,
        };
        let lineage = probe::lineage(&data, capacity)?;
        let disk = Disk { data: data.clone(), is_device, name, lost: OnceLock::new() };
        let threads = if has_io_uring { THREADS_WITH_RING } else { THREADS_WITHOUT };
        let crew = Crew::start(disk, threads, sync, tuning.sync)?;
        Ok(Self { data, geometry, lineage, has_io_uring, crew, fallbacks: Arc::new(fallbacks) })
    }
}

impl Volume for FileVolume {
    fn geometry(&self) -> Geometry {
        self.geometry
    }

    fn lineage(&self) -> Lineage {
        self.lineage
    }

    fn plan_queue(&self, depth: Depth, regions: Option<&[Memory]>) -> io::Result<VolumePlan> {
        let (pages, memories) = match regions {
            Some(regions @ [first, ..]) => (Pages::Lent(first.clone()), regions.to_vec()),
            _ => {
                let bytes =
                    (depth.get() * STAGING_PER_REQUEST).clamp(MAX_TRANSFER as usize, MAX_STAGING);
                let staging = Memory::sparse(bytes)?;
                (Pages::Staging(staging.clone()), vec![staging])
            }
        };
        let ring = self
            .has_io_uring
            .then(|| DiskRing::new(self.data.clone(), memories.clone(), depth.credits()));
        let ring =
            ring.and_then(|ring| ring.inspect_err(|error| self.fallbacks.no_ring(error)).ok());
        let queue = FileQueue::new(
            ring,
            memories,
            &pages,
            depth,
            self.crew.clone(),
            self.fallbacks.clone(),
        )?;
        Ok(VolumePlan { pages, build: Box::new(|| Ok(Box::new(queue))) })
    }
}
