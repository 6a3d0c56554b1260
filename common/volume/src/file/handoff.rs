//! A job that a worker has handed to one of its volume's threads.

use std::sync::mpsc::SyncSender;

use zcstore_os::{DiskIo, DiskIoKind, Memory, Waker};
use zcstore_protocol::{Operation, Status, Ticket};

use crate::Job;

/// Where one queue's finished jobs go. It has room for all of them.
#[derive(Clone)]
pub struct Outbox(pub SyncSender<(Ticket, Status)>, pub Waker);

pub struct Handoff {
    pub job: Job,
    /// The memory of a read's or a write's buffer.
    pub memory: Option<Memory>,
    pub outbox: Outbox,
}

impl Handoff {
    pub fn finish(self, status: Status) {
        // The region is let go before anybody can learn that it has been.
        drop(self.memory);
        // A queue that has gone needs no answer.
        let _ = self.outbox.0.send((self.job.ticket, status));
        self.outbox.1.wake();
    }
}

/// A read or a write, as an io_uring takes it.
#[inline]
pub fn transfer_of(job: &Job) -> Option<DiskIo> {
    let kind = match job.operation {
        Operation::Read => DiskIoKind::Read,
        Operation::Write if job.is_forced => DiskIoKind::SyncedWrite,
        Operation::Write => DiskIoKind::Write,
        _ => return None,
    };
    let &Job { memory, memory_offset, offset, bytes, .. } = job;
    Some(DiskIo {
        kind,
        never_waits: false,
        memory: memory.into(),
        memory_offset,
        file_offset: offset.0,
        bytes,
    })
}
