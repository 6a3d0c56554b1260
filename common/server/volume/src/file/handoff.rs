//! A job that a worker has handed to one of its volume's threads.

use std::sync::mpsc::SyncSender;

use zcstore_os::{Memory, Waker};
use zcstore_protocol::{Status, Ticket};

use super::operation::FileOperation;

/// Where one queue's finished jobs go. It has room for all of them.
#[derive(Clone)]
pub struct Outbox(pub SyncSender<(Ticket, Status)>, pub Waker);

pub struct Handoff {
    pub operation: FileOperation,
    /// The memory that a read's or a write's buffer starts in.
    pub memory: Option<Memory>,
    pub outbox: Outbox,
}

impl Handoff {
    pub fn finish(self, status: Status) {
        // The region is let go before anybody can learn that it has been.
        let ticket = self.operation.job.ticket;
        drop((self.memory, self.operation));
        // A queue that has gone needs no answer.
        let _ = self.outbox.0.send((ticket, status));
        self.outbox.1.wake();
    }
}
