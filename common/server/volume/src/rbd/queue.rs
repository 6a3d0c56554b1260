//! The data path of an RBD volume.
//!
//! librbd has one list of completions and one descriptor for a handle, and the lock belongs to one
//! handle. So whichever queue polls first takes a completion, and passes it to the queue it is for.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};

use zcstore_os::{Event, Memory, Waker};
use zcstore_protocol::{Depth, IdTable, Operation, Status, Ticket};
use zcstore_rbd::ImageIo;

use super::handles::{Handles, Inbox, ReturnAddress};
use crate::error_log::status_of;
use crate::seam::{VolumeIo, VolumeQueue};

pub struct RbdQueue {
    handles: Arc<Handles>,
    /// The handles' descriptor. A worker can watch each number only once, so each queue has its own.
    completions: OwnedFd,
    memories: IdTable<Memory>,
    inbox: Arc<Inbox>,
    finished: Receiver<(Ticket, Status)>,
    /// Room for what one poll takes from librbd.
    polled: Vec<(ReturnAddress, io::Result<()>)>,
}

impl RbdQueue {
    pub fn new(handles: Arc<Handles>, depth: Depth, memories: IdTable<Memory>) -> io::Result<Self> {
        let (sender, finished) = mpsc::sync_channel(depth.credits());
        let (completions, inbox) =
            (handles.event.as_fd().try_clone_to_owned()?, Arc::new(Inbox(sender, Waker::new()?)));
        let polled = Vec::with_capacity(depth.credits());
        Ok(Self { handles, completions, memories, inbox, finished, polled })
    }

    /// Returns whether the job is under way, and not done already.
    fn start(&self, job: &VolumeIo) -> io::Result<bool> {
        let memory = || self.memories.get(job.memory.into()).expect("a job has its memory").clone();
        let io = match job.operation {
            Operation::Read => ImageIo::Read(memory(), job.memory_offset),
            Operation::Write => ImageIo::Write(memory(), job.memory_offset),
            // librbd's own discard leaves the old data in any part of less than 64 KiB.
            Operation::Discard => ImageIo::WriteZeroes(false),
            Operation::WriteZeroes if job.must_be_fast && job.keeps_allocated => {
                return Err(ErrorKind::Unsupported.into());
            }
            Operation::WriteZeroes => ImageIo::WriteZeroes(job.keeps_allocated),
            // With no cache, a change is durable when it completes. That is all that force-unit-access
            // asks for too.
            Operation::Flush => return Ok(false),
        };
        let image = if job.operation.modifies() {
            self.handles.writer()
        } else {
            Some(self.handles.reader())
        };
        let image =
            image.filter(|_| !self.handles.is_lost()).ok_or(ErrorKind::ReadOnlyFilesystem)?;
        image.submit(
            io,
            job.offset.0,
            job.bytes as usize,
            ReturnAddress(job.ticket, job.operation, self.inbox.clone()),
        )?;
        self.handles.started.fetch_add(1, Relaxed);
        Ok(true)
    }

    /// Returns whether there were any.
    fn take_completions(&mut self) -> bool {
        let (handles, room) = (&*self.handles, self.polled.capacity());
        let images = [Some(handles.reader()), handles.writer()].into_iter().flatten();
        self.polled.extend(images.flat_map(|image| std::iter::from_fn(|| image.poll())).take(room));
        if self.polled.is_empty() {
            return false;
        }
        let has_pools = handles.guard().check_pools().map_err(|error| handles.lose(error)).is_ok();
        let (is_safe, mut polled) = (handles.guard().is_safe(), std::mem::take(&mut self.polled));
        for (address, result) in polled.drain(..) {
            let result = if has_pools { result } else { Err(ErrorKind::NotFound.into()) };
            if result.is_ok() && address.1 == Operation::Read && !is_safe {
                handles.unconfirmed.send(address).expect("the thread outlives the handles");
            } else {
                handles.completed.fetch_add(1, Relaxed);
                self.finish(address.0, address.1, &address.2, result);
            }
        }
        self.polled = polled;
        true
    }

    fn finish(
        &self,
        ticket: Ticket,
        operation: Operation,
        inbox: &Arc<Inbox>,
        result: io::Result<()>,
    ) {
        let status = match result {
            Ok(()) => Status::OK,
            Err(error) if error.kind() == ErrorKind::Unsupported => Status::UNSUPPORTED,
            Err(error) => {
                self.handles.note_error(operation, &error);
                status_of(&error)
            }
        };
        inbox.put(ticket, status);
        if !Arc::ptr_eq(inbox, &self.inbox) {
            inbox.1.wake();
        }
    }
}

impl VolumeQueue for RbdQueue {
    fn submit(&mut self, jobs: &[VolumeIo]) -> usize {
        for job in jobs {
            assert!(
                !job.has_more,
                "only a fabric that maps regions gives segments, and none serves RBD"
            );
            match self.start(job) {
                Ok(true) => {}
                done => self.finish(job.ticket, job.operation, &self.inbox, done.map(drop)),
            }
        }
        jobs.len()
    }

    fn reap(&mut self, finished: &mut [(Ticket, Status)]) -> usize {
        while self.take_completions() {}
        finished.iter_mut().zip(self.finished.try_iter()).map(|(place, job)| *place = job).count()
    }

    fn set_memory(&mut self, index: usize, memory: Option<Memory>) {
        self.memories.set(index, memory);
    }

    fn is_lost(&self) -> bool {
        self.handles.is_lost()
    }

    fn can_sleep(&self) -> bool {
        true
    }

    fn events(&self) -> [Option<Event<'_>>; 2] {
        [Some(Event::input(&self.completions)), Some(self.inbox.1.event())]
    }
}
