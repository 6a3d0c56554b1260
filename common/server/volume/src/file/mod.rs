//! A volume in a raw image or on a block device, byte for byte.

mod backing;
mod blocking_pool;
mod copy_before_write;
mod fallbacks;
mod handoff;
mod image_format;
mod loss_mark;
mod operation;
mod other_users;
mod probe;
mod queue;
mod record_keeper;
mod record_store;
mod ring_thread;
mod size_guard;
mod snapshot;
mod storage;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, PoisonError};

pub use backing::{BackingFile, FileKey, FileRequest, UnfitFile};
pub use image_format::foreign_format;
pub use other_users::{QemuUse, exclude_qemu, loop_device, qemu_use};
pub use probe::is_among_devices;
use zcstore_os::{DiskRing, Doing};
use zcstore_protocol::control::{Allocation, Lineage};
use zcstore_protocol::{Depth, Geometry};

use self::blocking_pool::BlockingPool;
use self::fallbacks::Fallbacks;
use self::loss_mark::LossMark;
use self::queue::{FileQueue, Threads};
use self::record_keeper::RecordKeeper;
use self::record_store::Places;
use self::ring_thread::RingThread;
use self::snapshot::FileSnapshot;
use self::storage::{Storage, SyncFile};
use crate::custody::{Records, StepDone, StorageStep};
use crate::seam::{Buffers, Identity, QueueBuilder, Snapshot, Volume};

/// No disk is faster with longer requests, and every staged queue needs room for the longest.
const MAX_TRANSFER: u32 = 1 << 20;
const MAX_DISCARD: u32 = 1 << 30;

/// The pool's size when it has only the odd discard to do, and when it has everything.
const THREADS_WITH_RING: usize = 2;
const THREADS_WITHOUT: usize = 16;

/// How a file is served.
#[derive(Clone)]
pub struct Tuning {
    /// Where to keep its claim if it takes no extended attribute.
    pub state_folder: Option<PathBuf>,
    /// Whether to try io_uring.
    pub io_uring: bool,
    /// What a flush calls.
    pub sync: SyncFile,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { state_folder: None, io_uring: true, sync: Arc::new(File::sync_data) }
    }
}

/// A volume that outlives the target.
pub struct FileVolume {
    storage: Arc<Storage>,
    /// As it was when the file was opened.
    geometry: Geometry,

    key: FileKey,
    identity: Identity,
    /// Where the file is now, for snapshots to go beside it.
    path: Mutex<PathBuf>,
    has_io_uring: bool,
    is_direct: bool,
    /// Started for its first queue.
    threads: Mutex<Option<Arc<Threads>>>,
    records: Records,
    steps: Sender<(StorageStep, StepDone)>,
    fallbacks: Arc<Fallbacks>,
}

impl FileVolume {
    /// Reads the volume's records, and starts the thread that stores them.
    pub fn new(file: BackingFile, tuning: Tuning) -> io::Result<Self> {
        let BackingFile {
            data,
            sync,
            path,
            capacity,
            block_size,
            read_only,
            is_device,
            is_direct,
            ..
        } = file;
        let (data, name) = (Arc::new(data), path.display().to_string());
        let fallbacks = Arc::new(Fallbacks::new(name.clone()));
        let try_ring = || DiskRing::new(data.clone(), 1).inspect_err(|it| fallbacks.no_ring(it));
        let has_io_uring = tuning.io_uring && try_ring().is_ok();
        let geometry = Geometry {
            capacity,
            block_size,
            io_alignment: block_size,
            buffer_alignment: block_size.min(4096),
            max_transfer: MAX_TRANSFER,
            max_discard: MAX_DISCARD,
            read_only,
        };
        let (volume, key) = (probe::volume_id(&data)?, FileKey::of(&data.metadata()?));
        let folder = tuning.state_folder.as_deref();
        let places = Places { file: (!is_device).then_some(&*data), folder, volume };
        let loss_mark = LossMark::new(places);
        let cache = loss_mark.name_cache(&data, probe::cache_of_boot()?);
        let identity = Identity { id: volume, lineage: Lineage::new(cache, true) };
        if !read_only {
            loss_mark.reserve(&data);
        }
        let sync = (sync, tuning.sync);
        let storage =
            Arc::new(Storage::new(data.clone(), sync, is_device, name, capacity, loss_mark));
        if data.metadata()?.nlink() == 0 {
            storage.size.expect_deletion();
        }
        let (keeper, records) = RecordKeeper::open(&storage, places);
        if !read_only {
            keeper.reserve(&storage);
        }
        let steps = keeper.start(&storage)?;
        let threads = Mutex::default();
        Ok(Self {
            storage,
            geometry,

            key,
            identity,
            path: Mutex::new(path),
            has_io_uring,
            is_direct,
            threads,
            records,
            steps,
            fallbacks,
        })
    }

    /// Which file it is.
    pub fn key(&self) -> FileKey {
        self.key
    }

    /// Whether it is a block device, which only its provider can resize.
    pub fn is_device(&self) -> bool {
        self.storage.is_device
    }

    /// The file is now known by this path.
    pub fn set_path(&self, path: PathBuf) {
        *self.path.lock().unwrap_or_else(PoisonError::into_inner) = path;
    }

    /// The size of the file, which may have been changed from outside.
    pub fn file_bytes(&self) -> io::Result<u64> {
        (&*self.storage.data).seek(SeekFrom::End(0))
    }

    /// Resizes the file so that it survives a loss of power, but never below what is being served.
    pub fn resize_file(&self, bytes: u64) -> io::Result<()> {
        self.storage.data.set_len(bytes.max(self.geometry().capacity))?;
        self.storage.sync_all()
    }

    /// Serves this many bytes from now on. The file must have them.
    pub fn grow(&self, capacity: u64) {
        self.storage.size.grow(capacity);
    }

    /// How it reaches its file, for the log.
    pub fn method(&self) -> String {
        let submission = if self.has_io_uring { "io_uring" } else { "threads" };
        format!("{submission} and {}", if self.is_direct { "O_DIRECT" } else { "the page cache" })
    }

    fn threads(&self) -> io::Result<Arc<Threads>> {
        let mut threads = self.threads.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(threads) = &*threads {
            return Ok(threads.clone());
        }
        let ring = self.ring(ring_thread::DEPTH)?;
        let count = if ring.is_some() { THREADS_WITH_RING } else { THREADS_WITHOUT };
        let pool = BlockingPool::start(&self.storage, count)?;
        let ring = ring
            .map(|ring| RingThread::start(ring, self.storage.clone(), pool.clone()))
            .transpose()?;
        Ok(threads.insert(Arc::new(Threads { pool, ring, storage: self.storage.clone() })).clone())
    }

    /// Threads can do without the locked memory that a ring needs, but not without descriptors.
    fn ring(&self, depth: usize) -> io::Result<Option<DiskRing>> {
        match self.has_io_uring.then(|| DiskRing::new(self.storage.data.clone(), depth)) {
            Some(Err(error)) if error.kind() == ErrorKind::OutOfMemory => {
                self.fallbacks.no_ring(&error);
                Ok(None)
            }
            ring => ring.transpose().doing("create an io_uring"),
        }
    }
}

impl Volume for FileVolume {
    fn geometry(&self) -> Geometry {
        Geometry { capacity: self.storage.size.served(), ..self.geometry }
    }

    fn identity(&self) -> Identity {
        self.identity
    }

    fn plan_queue(&self, depth: Depth, buffers: Buffers) -> io::Result<QueueBuilder> {
        let (threads, ring) = (self.threads()?, self.ring(depth.credits())?);
        let queue = FileQueue::new(ring, buffers, depth, threads, self.fallbacks.clone())?;
        Ok(Box::new(|| Box::new(queue)))
    }

    fn map(&self, range: Range<u64>) -> io::Result<Allocation> {
        self.storage.map(range)
    }

    fn records(&self) -> Records {
        self.records.clone()
    }

    fn start(&self, step: StorageStep, done: StepDone) {
        self.steps.send((step, done)).expect("the thread outlives its volume");
    }

    fn prepare_snapshot(&self, name: &str) -> anyhow::Result<Box<dyn Snapshot>> {
        let path = self.path.lock().unwrap_or_else(PoisonError::into_inner).with_file_name("");
        Ok(Box::new(FileSnapshot::prepare(
            self.storage.clone(),
            std::path::absolute(path.join(name))?,
        )?))
    }
}
