//! Threads for whatever has to block: flushes, discards, zeroing, and reads and writes where there
//! is no io_uring. A worker hands a job over and goes on.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use zcstore_os::{Doing, Memory, Waker, disk};
use zcstore_protocol::{Checked, Operation, Request, Status};
use zcstore_transport::Ticket;

use super::SyncFile;

/// The most zeros that one call writes.
const ZEROS_BYTES: usize = 1 << 20;

/// Where one queue's finished jobs go. It has room for all of them.
#[derive(Clone)]
pub struct Outbox(pub SyncSender<(Ticket, Status)>, pub Waker);

pub struct Job {
    pub ticket: Ticket,
    pub request: Checked,
    /// For a read or a write: the memory of its buffer, and the offset in that.
    pub buffer: Option<(Memory, u64)>,
    pub outbox: Outbox,
}

impl Job {
    fn finish(self, status: Status) {
        // The region is let go before anybody can learn that it has been.
        drop(self.buffer);
        // A queue that has gone needs no answer.
        let _ = self.outbox.0.send((self.ticket, status));
        self.outbox.1.wake();
    }
}

/// A handle on one volume's threads, which end with the last of these.
#[derive(Clone)]
pub struct Crew {
    jobs: Sender<Job>,
    flushes: Sender<Job>,
    disk: Arc<Disk>,
}

/// What the threads work on.
pub struct Disk {
    pub data: Arc<File>,
    pub is_device: bool,
    pub name: String,
    /// How a flush has failed. The kernel has then dropped writes that no later one can bring back.
    pub lost: OnceLock<Status>,
}

impl Crew {
    pub fn start(disk: Disk, threads: usize, sync: File, how: SyncFile) -> io::Result<Self> {
        let ((jobs, waiting), (flushes, unflushed)) = (mpsc::channel(), mpsc::channel());
        let (disk, waiting) = (Arc::new(disk), Arc::new(Mutex::new(waiting)));
        let named = |name: &str| thread::Builder::new().name(name.into());
        for _ in 0..threads {
            let (disk, waiting, flushes) = (disk.clone(), waiting.clone(), flushes.clone());
            named("disk").spawn(move || disk.work(&waiting, &flushes)).doing("start a thread")?;
        }
        let flusher = disk.clone();
        let flush = move || flusher.flush(&unflushed, || how(&sync));
        named("flusher").spawn(flush).doing("start a thread")?;
        Ok(Self { jobs, flushes, disk })
    }

    pub fn take(&self, job: Job) {
        let line =
            if job.request.operation() == Operation::Flush { &self.flushes } else { &self.jobs };
        line.send(job).expect("the threads outlive their handles");
    }

    /// A sync has failed somewhere else.
    pub fn note_loss(&self, error: &io::Error) {
        self.disk.note_loss(error);
    }
}

pub fn status_of(error: &io::Error) -> Status {
    match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            Status::NO_SPACE
        }
        _ => Status::IO_ERROR,
    }
}

impl Disk {
    fn work(&self, waiting: &Mutex<Receiver<Job>>, flushes: &Sender<Job>) {
        let next = || waiting.lock().unwrap_or_else(PoisonError::into_inner).recv().ok();
        while let Some(job) = next() {
            let is_forced = job.request.has_flag(Request::FORCE_UNIT_ACCESS);
            match self.carry_out(&job) {
                Ok(()) if is_forced && job.request.operation().modifies() => {
                    flushes.send(job).expect("the flusher outlives its senders");
                }
                Ok(()) => job.finish(Status::OK),
                Err(error) => job.finish(status_of(&error)),
            }
        }
    }

    /// One sync answers all who were waiting when it began, and nobody who came later.
    fn flush(&self, unflushed: &Receiver<Job>, sync: impl Fn() -> io::Result<()>) {
        while let Ok(first) = unflushed.recv() {
            let batch: Vec<_> = [first].into_iter().chain(unflushed.try_iter()).collect();
            if let Err(error) = sync() {
                self.note_loss(&error);
            }
            let status = self.lost.get().copied().unwrap_or(Status::OK);
            batch.into_iter().for_each(|job| job.finish(status));
        }
    }

    fn note_loss(&self, error: &io::Error) {
        if self.lost.set(status_of(error)).is_ok() {
            log::error!(
                "{}: a sync failed: {error}. Completed writes may be lost, so every flush will fail \
                 until the disk has been checked and the target restarted",
                self.name
            );
        }
    }

    fn carry_out(&self, Job { request, buffer, .. }: &Job) -> io::Result<()> {
        let (offset, bytes) = (request.volume_offset.0, u64::from(request.length));
        let span = || {
            let span = buffer.as_ref().and_then(|(memory, at)| memory.span(*at, bytes as usize));
            span.expect("a checked request is in bounds")
        };
        match request.operation() {
            Operation::Read => disk::read_span(&self.data, span(), offset),
            Operation::Write => disk::write_span(&self.data, span(), offset),
            Operation::Discard if self.is_device => {
                if_supported(disk::discard_blocks(&self.data, offset, bytes)).map(drop)
            }
            Operation::Discard => {
                self.deallocate(FallocateFlags::PUNCH_HOLE, offset, bytes).map(drop)
            }
            Operation::WriteZeroes => {
                self.zero(offset, bytes, request.has_flag(Request::KEEP_ALLOCATED))
            }
            Operation::Flush => Ok(()),
        }
    }

    /// By the cheapest way that this disk has.
    fn zero(&self, offset: u64, bytes: u64, keep_allocated: bool) -> io::Result<()> {
        if (!keep_allocated && self.deallocate(FallocateFlags::PUNCH_HOLE, offset, bytes)?)
            || self.deallocate(FallocateFlags::ZERO_RANGE, offset, bytes)?
        {
            return Ok(());
        }
        let zeros = Memory::sparse(ZEROS_BYTES)?;
        (0..bytes).step_by(ZEROS_BYTES).try_for_each(|done| {
            let span = zeros.span(0, ZEROS_BYTES.min((bytes - done) as usize));
            disk::write_span(
                &self.data,
                span.expect("it is no longer than the zeros"),
                offset + done,
            )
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
