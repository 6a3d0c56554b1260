//! The blocking calls that carry out a job on a file or a block device.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use zcstore_os::{Memory, disk};
use zcstore_protocol::control::{Allocation, Cause};
use zcstore_protocol::{Operation, Status};

use super::backing::BackingFile;
use super::copy_before_write::CopyBeforeWrite;
use super::guard::Guard;
use super::marks::Marks;
use super::operation::FileOperation;
use super::whereabouts::Whereabouts;
use crate::VolumeIo;
use crate::custody::Problem;
use crate::error_log::{ErrorLog, status_of};

/// The most zeros that one call writes.
const ZEROS_BYTES: usize = 1 << 20;

/// What a flush calls.
pub type SyncFile = Arc<dyn Fn(&File) -> io::Result<()> + Send + Sync>;

/// What all of a volume's threads work on.
pub struct Storage {
    pub data: Arc<File>,
    pub sync: (File, SyncFile),
    pub is_device: bool,
    pub name: String,
    /// How a sync has failed. The kernel has then dropped writes that no later one can bring back.
    pub lost: OnceLock<Status>,
    /// What another program has done to it. Nothing that it holds can be trusted after that.
    spoiled: OnceLock<String>,
    pub marks: Marks,
    pub guard: Guard,
    /// A device's links come and go, and a scratch file has no name on purpose.
    pub whereabouts: Option<Whereabouts>,
    /// How often the file has not been found there.
    pub misses: AtomicU64,
    pub snapshot: CopyBeforeWrite,
    pub errors: ErrorLog,
}

impl Storage {
    pub fn new(file: BackingFile, sync_file: SyncFile, marks: Marks) -> io::Result<Self> {
        let BackingFile { data, sync, path, guard, is_device, .. } = file;
        let is_named = !is_device && data.metadata()?.nlink() > 0;
        let (lost, spoiled, misses, snapshot, errors) = Default::default();
        Ok(Self {
            data,
            sync: (sync, sync_file),
            is_device,
            name: path.display().to_string(),
            lost,
            spoiled,
            marks,
            guard,
            whereabouts: is_named.then(|| Whereabouts::new(&path)).transpose()?,
            misses,
            snapshot,
            errors,
        })
    }

    pub fn flush(&self) -> Status {
        // The sync would clean the pages that show another program's write.
        let _ = self.check_contents();
        let (file, sync) = &self.sync;
        if let Err(error) = sync(file) {
            self.note_loss(&error);
        }
        let status = self.confirm();
        self.lost.get().copied().unwrap_or(status)
    }

    /// Whether what has been synced is where its user will look for it.
    pub fn confirm(&self) -> Status {
        let is_found = self.whereabouts.as_ref().is_none_or(|place| place.look(&self.sync.0));
        if !is_found {
            self.misses.fetch_add(1, SeqCst);
        }
        if self.check_contents().is_ok() && is_found { Status::OK } else { Status::IO_ERROR }
    }

    /// Whether [`Self::check_contents`] is certain to fail. It makes no system call.
    #[inline]
    pub fn is_spoiled(&self) -> bool {
        self.spoiled.get().is_some() || self.guard.is_alarmed()
    }

    /// Fails once another program has changed them. Call it before anything that could extend a file
    /// that has been truncated. No file system does that without waiting, so workers need not.
    pub fn check_contents(&self) -> io::Result<()> {
        let why = match self.spoiled.get() {
            Some(why) => why,
            None => match self.guard.inspect(&self.data) {
                Some(why) => self.spoiled.get_or_init(|| self.note_spoiling(why)),
                None => return Ok(()),
            },
        };
        Err(io::Error::other(why.clone()))
    }

    fn note_spoiling(&self, why: String) -> String {
        // A device that has gone may come back with all that was flushed.
        let note = if self.is_device { Marks::note_loss } else { Marks::note_overwriting };
        self.leave_mark(note);
        why
    }

    fn leave_mark(&self, note: fn(&Marks, &File) -> io::Result<()>) {
        if let Err(error) = note(&self.marks, &self.data) {
            log::error!(
                "{}: cannot record what has happened to it: {error}. Stop its clients before you \
                 reload or restart the target",
                self.name
            );
        }
    }

    /// As it was last found. This does not wait.
    pub fn problem(&self) -> Option<Problem> {
        let (cause, why) = match self.spoiled.get() {
            Some(why) if self.is_device => (
                Cause::Unavailable,
                format!("{why}, or removed. Bring the device back, and reload"),
            ),
            Some(why) => (
                Cause::OtherVolume,
                format!("{why}, so every request fails. Reload to serve it as a new volume"),
            ),
            None => (Cause::Unavailable, self.whereabouts.as_ref()?.trouble(&self.sync.0)?),
        };
        Some(Problem { cause, why: format!("{}: {why}", self.name) })
    }

    /// The status of a job that has failed.
    pub fn failure(&self, job: &VolumeIo, error: &io::Error) -> Status {
        if job.must_be_fast && error.kind() == ErrorKind::Unsupported {
            return Status::UNSUPPORTED;
        }
        self.errors.note(&self.name, job.operation, error);
        status_of(error)
    }

    /// Where a range has holes.
    pub fn map(&self, range: Range<u64>) -> io::Result<Allocation> {
        let allocation =
            Allocation::of_data(range.clone(), |start| disk::next_data(&self.data, start))?;
        // What has been cut off looks like a hole, and must not be taken for zeros.
        self.check_contents().map(|()| allocation)
    }

    /// Syncs the file's size and attributes too.
    pub fn sync_all(&self) -> io::Result<()> {
        self.data.sync_all().inspect_err(|error| self.note_loss(error))
    }

    /// Fails unless every write that has ever completed would survive a loss of power.
    pub fn make_durable(&self) -> io::Result<()> {
        self.sync_all()?;
        self.lost.get().map_or(Ok(()), |_| Err(io::Error::other("an earlier sync has failed")))
    }

    /// A sync has failed.
    pub fn note_loss(&self, error: &io::Error) {
        self.lost.get_or_init(|| {
            self.leave_mark(Marks::note_loss);
            log::error!(
                "{}: a sync failed: {error}. Completed writes may be lost, so every flush will fail \
                 until the disk has been checked and the target restarted",
                self.name
            );
            status_of(error)
        });
    }

    /// All of an operation but its sync. A read or a write starts in `memory`.
    pub fn carry_out(&self, operation: &FileOperation, memory: Option<&Memory>) -> io::Result<()> {
        let FileOperation { job, pieces, bytes } = operation;
        let (offset, bytes) = (job.offset.0, u64::from(*bytes));
        let first = memory.map(|memory| {
            memory.span(job.memory_offset, job.bytes as usize).expect("a job is in bounds")
        });
        let spans = first.into_iter().chain(pieces.iter().flat_map(|list| list.spans().skip(1)));
        self.check_contents()?;
        if job.operation.modifies() {
            self.snapshot.preserve(&self.data, offset, bytes);
        }
        match job.operation {
            Operation::Read => disk::read_spans(&self.data, spans, offset),
            Operation::Write => disk::write_spans(&self.data, spans, offset),
            Operation::Discard if self.is_device => {
                if_supported(disk::discard_blocks(&self.data, offset, bytes)).map(drop)
            }
            Operation::Discard => {
                self.deallocate(FallocateFlags::PUNCH_HOLE, offset, bytes).map(drop)
            }
            Operation::WriteZeroes => self.zero(job, offset, bytes),
            Operation::Flush => Ok(()),
        }?;
        if self.is_spoiled() { self.check_contents() } else { Ok(()) }
    }

    /// By the cheapest way that this disk has.
    fn zero(&self, job: &VolumeIo, offset: u64, bytes: u64) -> io::Result<()> {
        // For a device that cannot zero a range itself, the kernel writes the zeros.
        let may_zero_range = !(self.is_device && job.must_be_fast);
        if (!job.keeps_allocated && self.deallocate(FallocateFlags::PUNCH_HOLE, offset, bytes)?)
            || (may_zero_range && self.deallocate(FallocateFlags::ZERO_RANGE, offset, bytes)?)
        {
            return Ok(());
        } else if job.must_be_fast {
            return Err(ErrorKind::Unsupported.into());
        }
        let zeros = Memory::sparse(ZEROS_BYTES)?;
        (0..bytes).step_by(ZEROS_BYTES).try_for_each(|done| {
            let span = zeros.span(0, ZEROS_BYTES.min((bytes - done) as usize));
            let span = span.expect("it is no longer than the zeros");
            disk::write_spans(&self.data, [span].into_iter(), offset + done)
        })
    }

    fn deallocate(&self, how: FallocateFlags, offset: u64, bytes: u64) -> io::Result<bool> {
        let call = || fallocate(&self.data, how | FallocateFlags::KEEP_SIZE, offset, bytes);
        if_supported(rustix::io::retry_on_intr(call).map_err(Into::into))
    }
}

/// Whether the call was carried out. A disk with larger sectors than our blocks finds it invalid.
fn if_supported(result: io::Result<()>) -> io::Result<bool> {
    match result.as_ref().map_err(Errno::from_io_error) {
        Err(Some(Errno::OPNOTSUPP | Errno::INVAL | Errno::NOSYS)) => Ok(false),
        _ => result.map(|()| true),
    }
}
