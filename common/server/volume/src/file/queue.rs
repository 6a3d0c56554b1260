//! The data path of a file volume. Reads and writes that need not wait go to the queue's own
//! io_uring, and everything else to the volume's threads.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver};

use zcstore_os::{DiskIo, DiskIoKind, DiskRing, Event, Memory, ScatterList, Waker};
use zcstore_protocol::{Depth, IdTable, Operation, Status, Ticket};

use super::blocking_pool::BlockingPool;
use super::fallbacks::Fallbacks;
use super::handoff::{Handoff, Outbox};
use super::operation::FileOperation;
use super::ring_thread::RingThread;
use super::storage::Storage;
use crate::{Buffers, VolumeIo, VolumeQueue};

/// Transfers after which sparse memory is worth pinning. An idle queue pins none.
const BUSY_AFTER: u32 = 256;

/// The most that a queue pins. Pinning and unpinning take time that grows with the size.
const MAX_REGISTERED_BYTES: usize = 256 << 20;

/// A volume's own threads, which no other volume needs.
pub struct Threads {
    pub pool: BlockingPool,
    pub ring: Option<RingThread>,
    pub storage: Arc<Storage>,
}

pub struct FileQueue {
    ring: Option<DiskRing>,
    /// What the ring has in flight, by ticket.
    in_ring: Box<[Option<FileOperation>]>,
    /// Empty lists, which keep their room.
    spare_lists: Vec<Arc<ScatterList>>,
    /// Whether the file can tell that a read, and that a write, would have to wait.
    takes_nowait: [bool; 2],
    memories: IdTable<Memory>,
    until_busy: Option<u32>,
    /// [`Storage::misses`], when the queue was made.
    misses: u64,
    threads: Arc<Threads>,
    /// The ring thread has jobs that it has not been woken for.
    must_wake: bool,
    outbox: Outbox,
    from_threads: Receiver<(Ticket, Status)>,
    fallbacks: Arc<Fallbacks>,
}

impl FileQueue {
    pub fn new(
        ring: Option<DiskRing>,
        buffers: Buffers,
        depth: Depth,
        threads: Arc<Threads>,
        fallbacks: Arc<Fallbacks>,
    ) -> io::Result<Self> {
        let (sender, from_threads) = mpsc::sync_channel(depth.credits());
        let mut queue = Self {
            ring,
            in_ring: (0..depth.credits()).map(|_| None).collect(),
            spare_lists: Vec::new(),
            takes_nowait: [true; 2],
            memories: IdTable::default(),
            until_busy: buffers.are_sparse.then_some(BUSY_AFTER),
            misses: threads.storage.misses.load(SeqCst),
            threads,
            must_wake: false,
            outbox: Outbox(sender, Waker::new()?),
            from_threads,
            fallbacks,
        };
        buffers.memories.iter().for_each(|(index, it)| queue.set_memory(index, Some(it.clone())));
        if !buffers.are_sparse {
            queue.register();
        }
        Ok(queue)
    }

    fn register(&mut self) {
        if let Some(Err(error)) = self.ring.as_mut().map(|it| it.register(MAX_REGISTERED_BYTES)) {
            self.fallbacks.no_registration(&error);
        }
    }

    #[inline]
    fn operation_of(&mut self, segments: &[VolumeIo]) -> FileOperation {
        let pieces = (segments.len() > 1).then(|| {
            let mut shared = self.spare_lists.pop().unwrap_or_default();
            let list = Arc::get_mut(&mut shared).expect("nothing else has a spare list");
            for job in segments {
                let memory = self.memories.get(job.memory.into()).expect("a job has its memory");
                list.push(memory, job.memory_offset, job.bytes as usize);
            }
            shared
        });
        FileOperation { job: segments[0], pieces, bytes: segments.iter().map(|it| it.bytes).sum() }
    }

    /// Whether a snapshot may need what the job would change, or the job has to be told why it fails.
    #[inline]
    fn needs_pool(&self, job: &VolumeIo) -> bool {
        let storage = &self.threads.storage;
        (job.operation.modifies() && storage.snapshot.is_active()) || storage.is_spoiled()
    }

    fn hand_over(&mut self, operation: FileOperation) {
        let has_payload = operation.job.operation.has_payload();
        let memory = self.memories.get(operation.job.memory.into()).filter(|_| has_payload);
        let handoff = Handoff { operation, memory: memory.cloned(), outbox: self.outbox.clone() };
        let needs_pool = self.needs_pool(&handoff.operation.job);
        match &self.threads.ring {
            Some(ring) if has_payload && !needs_pool => {
                ring.push(handoff);
                self.must_wake = true;
            }
            _ => self.threads.pool.run(handoff),
        }
    }

    /// The next job that the ring has finished for good.
    fn pop(&mut self) -> Option<(Ticket, Status)> {
        loop {
            let (ticket, moved) = self.ring.as_mut()?.pop()?;
            let operation = self.in_ring[usize::from(ticket)].take()?;
            match moved.as_ref().map_err(|error| (error.kind(), error)) {
                Ok(&bytes) if bytes == operation.bytes && !self.threads.storage.is_spoiled() => {
                    if let Some(mut list) = operation.pieces {
                        Arc::get_mut(&mut list).expect("the ring has let go of it").clear();
                        self.spare_lists.push(list);
                    }
                    return Some((Ticket(ticket), Status::OK));
                }
                Ok(_) | Err((ErrorKind::WouldBlock | ErrorKind::Interrupted, _)) => {}
                // Some kernels find the flag invalid for a write through the page cache.
                Err((ErrorKind::Unsupported | ErrorKind::InvalidInput, _)) => {
                    self.takes_nowait[direction(&operation.job)] = false
                }
                Err((_, error)) => {
                    return Some((
                        Ticket(ticket),
                        self.threads.storage.failure(&operation.job, error),
                    ));
                }
            }
            self.hand_over(operation);
        }
    }
}

#[inline]
fn direction(job: &VolumeIo) -> usize {
    usize::from(job.operation == Operation::Write)
}

impl VolumeQueue for FileQueue {
    fn submit(&mut self, jobs: &[VolumeIo]) -> usize {
        if let Some(left) = self.until_busy {
            self.until_busy = left.checked_sub(jobs.len() as u32);
            if self.until_busy.is_none() {
                self.register();
            }
        }
        for segments in VolumeIo::operations(jobs) {
            let operation = self.operation_of(segments);
            let Ticket(token) = operation.job.ticket;
            match (
                operation.transfer().filter(|_| !self.needs_pool(&operation.job)),
                &mut self.ring,
            ) {
                (Some(transfer), Some(ring))
                    if transfer.kind != DiskIoKind::SyncedWrite
                        && self.takes_nowait[direction(&operation.job)] =>
                {
                    ring.push(
                        DiskIo { never_waits: true, ..transfer },
                        operation.pieces.as_ref(),
                        token,
                    );
                    self.in_ring[usize::from(token)] = Some(operation);
                }
                _ => self.hand_over(operation),
            }
        }
        jobs.len()
    }

    fn reap(&mut self, finished: &mut [(Ticket, Status)]) -> usize {
        if let Some(ring) = &mut self.ring {
            ring.submit();
        }
        let next = || self.pop().or_else(|| self.from_threads.try_recv().ok());
        let count = finished
            .iter_mut()
            .zip(std::iter::from_fn(next))
            .map(|(place, job)| *place = job)
            .count();
        if std::mem::take(&mut self.must_wake)
            && let Some(ring) = &self.threads.ring
        {
            ring.wake();
        }
        count
    }

    fn set_memory(&mut self, index: usize, memory: Option<Memory>) {
        if self.ring.as_mut().is_some_and(|ring| ring.set_memory(index, memory.clone()).is_err()) {
            self.takes_nowait = [false; 2];
        }
        self.memories.set(index, memory);
    }

    /// A client takes a failed flush for lost data. A file that is out of place has lost none, and may
    /// be put back.
    fn is_lost(&self) -> bool {
        self.threads.storage.misses.load(SeqCst) != self.misses
    }

    fn can_sleep(&self) -> bool {
        !self.ring.as_ref().is_some_and(DiskRing::is_backed_up)
    }

    fn events(&self) -> [Option<Event<'_>>; 2] {
        [self.ring.as_ref().map(DiskRing::event), Some(self.outbox.1.event())]
    }
}
