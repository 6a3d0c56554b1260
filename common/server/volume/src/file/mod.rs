//! A volume in a raw image or on a block device, byte for byte.

mod backing;
mod blocking_pool;
mod copy;
mod copy_before_write;
mod draft;
mod fallbacks;
mod folder;
mod guard;
mod handoff;
mod image_format;
mod marks;
mod operation;
mod other_users;
mod pooled;
mod probe;
mod queue;
mod record_keeper;
mod record_store;
mod request;
mod ring_thread;
mod served_path;
mod snapshot;
mod storage;
#[cfg(test)]
mod tests;
mod whereabouts;
mod write_watch;

use std::fs::File;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, ensure};
pub use backing::{BackingFile, FileKey};
pub use folder::{FolderPool, FolderRequest};
pub use image_format::ForeignFormat;
pub use other_users::{InUse, keep_out_others};
pub use probe::is_among_devices;
pub use request::{FileRequest, UnfitFile};
pub use served_path::ServedPath;
use zcstore_os::{DiskRing, Doing};
use zcstore_protocol::control::pool::Limits;
use zcstore_protocol::control::{Allocation, Lineage};
use zcstore_protocol::{Depth, Geometry};

use self::blocking_pool::BlockingPool;
use self::draft::DraftFile;
use self::fallbacks::Fallbacks;
use self::marks::Marks;
use self::queue::{FileQueue, Threads};
use self::record_keeper::{RecordKeeper, Steps};
use self::record_store::Places;
use self::ring_thread::RingThread;
use self::snapshot::FileSnapshot;
use self::storage::{Storage, SyncFile};
use crate::custody::{Problem, Records, StepDone, StorageStep};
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
    /// Where to keep the records that it cannot keep in extended attributes.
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
    has_io_uring: bool,
    is_direct: bool,
    needs_steady_buffers: bool,
    /// Started for its first queue.
    threads: Mutex<Option<Arc<Threads>>>,
    records: Records,
    steps: Steps,
    state_folder: Option<PathBuf>,
    /// Those of its label, if it is in a pool.
    limits: Mutex<Limits>,
    fallbacks: Arc<Fallbacks>,
}

impl FileVolume {
    /// Reads the volume's records, and starts the thread that stores them.
    pub fn new(mut file: BackingFile, tuning: Tuning) -> anyhow::Result<Self> {
        let BackingFile { block_size, read_only, is_device, needs_steady_buffers, .. } = file;
        let (data, capacity) = (file.data.clone(), file.guard.served());
        let places = Places {
            file: (!is_device).then_some(&*data),
            folder: tuning.state_folder.as_deref(),
            volume: probe::volume_id(&data)?,
        };
        let marks = Marks::read(places, &data);
        // Releases without that mark left only a claim, at the first write.
        let has_been_written =
            || marks.is_raw(&data).unwrap_or_else(|| RecordKeeper::has_claim(places, &data));
        if let Some(refusal) = file.suspicion.take().filter(|_| !has_been_written()) {
            return Err(refusal.into());
        }
        let fallbacks = Arc::new(Fallbacks::new(file.path.display().to_string()));
        let is_direct = file.direct.as_ref().inspect_err(|why| fallbacks.no_direct_io(why)).is_ok();
        let try_ring =
            || DiskRing::new(data.clone(), 1).inspect_err(|error| fallbacks.no_ring(error));
        let has_io_uring = tuning.io_uring && try_ring().is_ok();
        let cache = marks.name_cache(&data, probe::cache_of_boot()?);
        let identity = Identity { id: marks.volume, lineage: Lineage::new(cache, true) };
        let storage = Arc::new(Storage::new(file, tuning.sync.clone(), marks)?);
        let (keeper, records) = RecordKeeper::open(&data, identity.id, places);
        keeper.report_unreadable(&records, &storage.name);
        let metadata = data.metadata()?;
        if !read_only {
            storage.marks.note_raw(&data, capacity);
            storage.marks.reserve(&data);
            keeper.reserve(&storage);
        }
        Ok(Self {
            geometry: Geometry {
                capacity,
                block_size,
                io_alignment: block_size,
                buffer_alignment: block_size.min(4096),
                max_transfer: MAX_TRANSFER,
                max_discard: MAX_DISCARD,
                read_only,
            },
            key: FileKey::of(&metadata),
            identity,
            has_io_uring,
            is_direct,
            needs_steady_buffers,
            threads: Mutex::default(),
            records,
            steps: keeper.start(&storage)?,
            state_folder: tuning.state_folder,
            limits: Mutex::default(),
            storage,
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
        if let Some(whereabouts) = &self.storage.whereabouts {
            whereabouts.set_path(path);
            whereabouts.look(&self.storage.sync.0);
        }
    }

    /// Brings [`Volume::problem`] up to date. This waits.
    pub fn inspect(&self) {
        self.storage.confirm();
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
        if capacity > self.storage.guard.served() && !self.geometry.read_only {
            self.storage.marks.note_raw(&self.storage.data, capacity);
        }
        self.storage.guard.grow(capacity);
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
        Geometry { capacity: self.storage.guard.served(), ..self.geometry }
    }

    fn identity(&self) -> Identity {
        self.identity
    }

    fn problem(&self) -> Option<Problem> {
        self.storage.problem()
    }

    fn needs_steady_buffers(&self) -> bool {
        self.needs_steady_buffers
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
        self.steps.start(step, done);
    }

    fn prepare_snapshot(&self, name: &str) -> anyhow::Result<Box<dyn Snapshot>> {
        let whereabouts = self.storage.whereabouts.as_ref().context(
            "it is a block device; use the snapshots of whatever provides it, such as LVM",
        )?;
        let path = std::path::absolute(whereabouts.path().with_file_name("").join(name))?;
        ensure!(path.symlink_metadata().is_err(), "{} exists; choose another name", path.display());
        let draft = DraftFile::beside(&path)
            .with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Box::new(FileSnapshot::prepare(self.storage.clone(), draft, path)?))
    }
}

impl Drop for FileVolume {
    fn drop(&mut self) {
        // The next run could not tell any more.
        let _ = self.storage.check_contents();
    }
}
