//! The blocking calls that carry out a job on a file or a block device.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use zcstore_os::{Memory, disk};
use zcstore_protocol::control::Allocation;
use zcstore_protocol::{Operation, Status};

use super::copy_before_write::CopyBeforeWrite;
use super::loss_mark::LossMark;
use super::operation::FileOperation;
use super::size_guard::SizeGuard;
use crate::VolumeIo;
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
    loss_mark: LossMark,
    pub snapshot: CopyBeforeWrite,
    pub size: SizeGuard,
    pub errors: ErrorLog,
}

impl Storage {
    /// `bytes` of it are served.
    pub fn new(
        data: Arc<File>,
        sync: (File, SyncFile),
        is_device: bool,
        name: String,
        bytes: u64,
        loss_mark: LossMark,
    ) -> Self {
        let (lost, snapshot, errors) = Default::default();
        Self {
            data,
            sync,
            is_device,
            name,
            lost,
            loss_mark,
            snapshot,
            size: SizeGuard::new(bytes),
            errors,
        }
    }

    pub fn flush(&self) -> Status {
        let (file, sync) = &self.sync;
        if let Err(error) = sync(file) {
            self.note_loss(&error);
        }
        self.check_size();
        self.lost.get().copied().unwrap_or(Status::OK)
    }

    /// Call before anything that could extend a file that has been truncated.
    pub fn check_size(&self) {
        if !self.is_device && !self.size.check(&self.data, &self.name) {
            self.lost.get_or_init(|| Status::IO_ERROR);
        }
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
        self.check_size();
        self.size.require(range.end).map(|()| allocation)
    }

    /// Syncs the file's size and attributes too.
    pub fn sync_all(&self) -> io::Result<()> {
        self.data.sync_all().inspect_err(|error| self.note_loss(error))
    }

    /// A sync has failed.
    pub fn note_loss(&self, error: &io::Error) {
        self.lost.get_or_init(|| {
if let Err(error) = self.loss_mark.leave(&self.data) {
log::error!("{}: cannot record the failure below: {error}. Stop its clients before you restart the target", self.name);
}
log::error!(
                "{}: a sync failed: {error}. Completed writes may be lost, so every flush will fail \
                 until the disk has been checked and the target restarted",
self.name);
status_of(error)
});
    }

    /// All of an operation but its sync. A read or a write starts in `memory`.
    pub fn carry_out(&self, operation: &FileOperation, memory: Option<&Memory>) -> io::Result<()> {
        let FileOperation { job, pieces, bytes } = operation;
        let (offset, bytes) = (job.offset.0, u64::from(*bytes));
        let first = memory
            .map(|it| it.span(job.memory_offset, job.bytes as usize).expect("a job is in bounds"));
        let spans = first.into_iter().chain(pieces.iter().flat_map(|it| it.spans().skip(1)));
        self.check_size();
        self.size.require(offset + bytes)?;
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
        }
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
