//! What other threads ask of the connector, which alone uses the channel.

use std::sync::{Arc, mpsc};

use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{Blob, Ticket};
use zcstore_protocol::{Depth, QueueId, Request};
use zcstore_transport::{Plan, Requester};

use super::lent_file::Borrowed;
use crate::request::{PoolId, PoolSize};
use crate::{Buffer, Error};

/// Where the outcome of a command goes.
pub struct Reply<T>(mpsc::Sender<Result<T, Error>>);

pub type Outcome<T> = mpsc::Receiver<Result<T, Error>>;

impl<T> Reply<T> {
    pub fn new() -> (Self, Outcome<T>) {
        let (sender, outcome) = mpsc::channel();
        (Self(sender), outcome)
    }

    pub fn send(self, result: Result<T, Error>) {
        // Not every caller waits.
        let _ = self.0.send(result);
    }
}

/// For whichever connection the disk has.
pub enum Command {
    /// These wait for a connection as a request would.
    AwaitConnection(Reply<()>),
    Lend(PoolSize, Reply<Vec<Buffer>>),
    /// A call that changes nothing.
    Ask(Call, Reply<Answer>),
    /// These need no connection. The caller holds `held` of the pool's buffers.
    Reclaim {
        pool: PoolId,
        held: usize,
        reply: Reply<()>,
    },
    /// Waits for the peers' verdict on a file that has been added to the disk's.
    AwaitFile(Arc<Borrowed>, Reply<()>),
    HandOver(HandOver, Reply<()>),
    Close {
        parting: Parting,
        reply: Reply<()>,
    },
}

/// A step of a hand-over. Not a stable interface.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandOver {
    /// Stop writing, and let whoever has this ticket have the claim. All must have been flushed.
    Offer(Ticket),
    /// The guest is gone. Stop writing, and let any writer have the claim. An offer stands until then.
    Vacate,
    /// Keep other writers from an offer for this ticket, whose guest has arrived and is idle. It applies
    /// only while the disk is standing by.
    Adopt(Ticket),
    /// Ask for the claim until it is given, for a guest that has this ticket or else is booting.
    Accept(Option<Ticket>),
}

/// What a disk that closes leaves to a successor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parting {
    ClaimAndState,
    State,
    /// Except for its state, if some change is unflushed.
    Nothing,
}

pub type QueuePlan = (QueueId, Plan<dyn Requester<Request>>);

/// For one connection. If that ends first, the reply is dropped.
pub enum QueueCommand {
    /// It is answered at once, with `None` if a call is under way. Otherwise the channel carries
    /// nothing else until `Open` has followed, since it may hold the queue's descriptors.
    Plan(Depth, Reply<Option<QueuePlan>>),
    /// With the address of this end, for that of the relay's.
    Open(Blob, Reply<Blob>),
    Close(QueueId, Reply<()>),
}

impl Command {
    pub fn refuse(self, error: Error) {
        match self {
            Self::Lend(_, reply) => reply.send(Err(error)),
            Self::Ask(_, reply) => reply.send(Err(error)),
            Self::AwaitConnection(reply)
            | Self::Reclaim { reply, .. }
            | Self::AwaitFile(_, reply)
            | Self::HandOver(_, reply)
            | Self::Close { reply, .. } => reply.send(Err(error)),
        }
    }
}
