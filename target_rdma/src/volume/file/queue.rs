//! The data path of a file volume: reads and writes go to an io_uring, the rest to the crew.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use zcstore_os::{DiskIo, DiskIoKind, DiskRing, Event, Memory, Waker};
use zcstore_protocol::{Depth, Operation, Request, Status};
use zcstore_transport::{Armed, Ticket, Transfer};

use super::Fallbacks;
use super::crew::{Crew, Job, Outbox, status_of};
use crate::volume::{Pages, VolumeQueue};

/// Transfers after which a queue's staging memory is worth pinning. An idle queue pins none.
const BUSY_AFTER: u32 = 256;

pub struct FileQueue {
    ring: Option<DiskRing>,
    /// What the ring has in flight, by ticket.
    in_ring: Box<[Option<Transfer>]>,
    /// The regions, or the one staging memory.
    memories: Vec<Memory>,
    is_staged: bool,
    until_busy: Option<u32>,
    crew: Crew,
    outbox: Outbox,
    from_crew: Receiver<(Ticket, Status)>,
    fallbacks: Arc<Fallbacks>,
}

impl FileQueue {
    pub fn new(
        ring: Option<DiskRing>,
        memories: Vec<Memory>,
        pages: &Pages,
        depth: Depth,
        crew: Crew,
        fallbacks: Arc<Fallbacks>,
    ) -> io::Result<Self> {
        let (sender, from_crew) = mpsc::sync_channel(depth.credits());
        let (outbox, in_ring) = (Outbox(sender, Waker::new()?), vec![None; depth.credits()].into());
        let is_staged = matches!(pages, Pages::Staging(_));
        let until_busy = is_staged.then_some(BUSY_AFTER);
        let mut queue = Self {
            ring,
            in_ring,
            memories,
            is_staged,
            until_busy,
            crew,
            outbox,
            from_crew,
            fallbacks,
        };
        if !is_staged {
            // Regions are allocated already, and may be too large to pin on a worker.
            queue.register();
        }
        Ok(queue)
    }

    fn register(&mut self) {
        if let Some(Err(error)) = self.ring.as_mut().map(DiskRing::register) {
            self.fallbacks.no_registration(&error);
        }
    }

    /// An index into the memories, and an offset.
    #[inline]
    fn buffer_of(&self, job: &Transfer) -> (usize, u64) {
        match self.is_staged {
            true => (0, job.local_offset),
            false => (job.request.region.index(), job.request.region_offset.0),
        }
    }

    fn hand_over(&self, job: &Transfer) {
        let (memory, offset) = self.buffer_of(job);
        let buffer =
            job.request.operation().has_payload().then(|| (self.memories[memory].clone(), offset));
        self.crew.take(Job {
            ticket: job.ticket,
            request: job.request,
            buffer,
            outbox: self.outbox.clone(),
        });
    }

    /// The next job that the ring has finished for good.
    fn pop(&mut self) -> Option<(Ticket, Status)> {
        loop {
            let (ticket, moved) = self.ring.as_mut()?.pop()?;
            let job = self.in_ring[usize::from(ticket)].take()?;
            match moved {
                Ok(bytes) if bytes == job.request.length => return Some((job.ticket, Status::OK)),
                Err(error)
                    if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    let status = status_of(&error);
                    if kind_of(&job) == Some(DiskIoKind::SyncedWrite) && status == Status::IO_ERROR
                    {
                        self.crew.note_loss(&error);
                    }
                    return Some((job.ticket, status));
                }
                // Blocking calls finish it, or find out what cut it short.
                _ => self.hand_over(&job),
            }
        }
    }
}

#[inline]
fn kind_of(Transfer { request, .. }: &Transfer) -> Option<DiskIoKind> {
    match request.operation() {
        Operation::Read => Some(DiskIoKind::Read),
        Operation::Write if request.has_flag(Request::FORCE_UNIT_ACCESS) => {
            Some(DiskIoKind::SyncedWrite)
        }
        Operation::Write => Some(DiskIoKind::Write),
        _ => None,
    }
}

impl VolumeQueue for FileQueue {
    fn submit(&mut self, jobs: &[Transfer]) -> usize {
        if let Some(left) = self.until_busy {
            self.until_busy = left.checked_sub(jobs.len() as u32);
            if self.until_busy.is_none() {
                self.register();
            }
        }
        for job in jobs {
            let (memory, memory_offset) = self.buffer_of(job);
            let (Some(kind), Some(ring)) = (kind_of(job), &mut self.ring) else {
                self.hand_over(job);
                continue;
            };
            let (file_offset, bytes) = (job.request.volume_offset.0, job.request.length);
            ring.push(DiskIo { kind, memory, memory_offset, file_offset, bytes }, job.ticket.0);
            self.in_ring[usize::from(job.ticket.0)] = Some(*job);
        }
        jobs.len()
    }

    fn reap(&mut self, finished: &mut [(Ticket, Status)]) -> usize {
        self.ring.iter_mut().for_each(DiskRing::submit);
        let next = || self.pop().or_else(|| self.from_crew.try_recv().ok());
        finished.iter_mut().zip(std::iter::from_fn(next)).map(|(place, job)| *place = job).count()
    }

    fn arm(&self) -> Armed {
        if self.ring.as_ref().is_some_and(DiskRing::is_backed_up) {
            Armed::NoEvent
        } else {
            Armed::Yes
        }
    }

    fn events(&self) -> [Option<Event<'_>>; 2] {
        [self.ring.as_ref().map(DiskRing::event), Some(self.outbox.1.event())]
    }
}
