//! The data path's side of both seams.
//!
//! A queue's life: a background thread makes a [`Plan`]; a worker builds the queue from it and
//! polls for its address; the addresses cross on the control path; the worker polls it open, uses
//! it, polls it closed and drops it.
//!
//! Methods that take a slice accept a prefix of it and return that prefix's length, which is how
//! they say "again"; the rest is offered anew, in the same order. What they accept may be held
//! back until [`Endpoint::flush`]. The caller keeps within
//! [`Depth::credits`](zcstore_protocol::Depth::credits); a back end checks that its peer does.

use std::task::Poll;

use zcstore_os::Event;
use zcstore_protocol::control::Blob;
use zcstore_protocol::{Checked, RegionId, Reply, Request, Ticket};

use crate::{FabricRegion, Result};

/// Builds a queue. The plan can be sent to a worker; the queue cannot leave it.
pub type Plan<Queue> = Box<dyn FnOnce() -> Result<Box<Queue>> + Send>;

/// A relay's end of a fabric queue that threads can take turns at, as a direct client needs.
pub type MovableQueue = dyn Requester<Checked> + Send;

/// What both ends of any queue can do.
pub trait Endpoint {
    /// What the peer needs to find this end.
    fn poll_address(&mut self) -> Poll<Result<Blob>> {
        Poll::Ready(Ok(Blob::default()))
    }

    /// Ready once messages can be sent, and from then on.
    fn poll_open(&mut self) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Lets a fabric's requests use a region from now on, or no longer. It works in any state, and
    /// no request in flight is in that region.
    fn set_region(&mut self, _id: RegionId, _region: Option<&FabricRegion>) -> Result<()> {
        Ok(())
    }

    /// Takes in what has arrived. Returns whether the peer showed any life, be it only a part of
    /// a payload.
    fn progress(&mut self) -> Result<bool> {
        Ok(false)
    }

    /// Sends off what was accepted, as far as that is possible now.
    fn flush(&mut self) -> Result<()>;

    /// Asks for [`Self::event`] to signal when there is more to do.
    fn arm(&mut self) -> Result<Armed>;

    /// The same from the time the queue is open until it is closed. One that a peer has a
    /// duplicate of stays until the queue is dropped, so that it can be taken out of an epoll set.
    fn event(&self) -> Option<Event<'_>>;

    /// Abandons whatever is under way, in any state. Once ready, and it stays so, this end touches
    /// no memory any more.
    fn poll_close(&mut self) -> Poll<()>;
}

/// The answer to [`Endpoint::arm`], ordered from the least sleep to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Armed {
    /// There is work already.
    Busy,
    /// Nothing will signal, so poll from time to time.
    NoEvent,
    /// The event will signal.
    Yes,
}

/// The end that sends requests: plain ones on a channel, [`Checked`] ones on a fabric.
pub trait Requester<R>: Endpoint {
    /// Takes the address of the other end.
    fn connect(&mut self, _peer: &Blob) -> Result<()> {
        Ok(())
    }

    /// Accepts requests.
    fn submit(&mut self, requests: &[R]) -> Result<usize>;

    /// Accepts a [`Request::probe`], or says "again" with `false`.
    fn probe(&mut self) -> Result<bool>;

    /// Hands over replies, unchecked. The payload of a read is in its region by then.
    fn receive(&mut self, replies: &mut [Reply]) -> Result<usize>;
}

/// The end that answers them.
pub trait Responder: Endpoint {
    /// Hands over requests, unchecked.
    fn receive(&mut self, requests: &mut [Request]) -> Result<usize>;

    /// Accepts replies.
    fn reply(&mut self, replies: &[Reply]) -> Result<usize>;

    /// Whether flushed replies could still be lost if the queue were no longer polled. A channel
    /// must say so, since a relay that is shutting down waits for them.
    fn is_sending(&self) -> bool {
        false
    }
}

/// The target's end of a fabric queue, which also moves the payload.
///
/// A reply arrives after the payload of every read that was accepted before it, so a read can be
/// answered without waiting for its transfer to finish.
pub trait TargetQueue: Responder {
    /// Says that the local memory is the volume itself. A read may then be reaped while its pages
    /// are still to be sent: only a write can change them before its reply arrives, and the two
    /// are unordered.
    fn note_local_is_volume(&mut self) {}

    /// Accepts transfers: to the region for a read, from it for a write. It is given no others.
    fn start(&mut self, transfers: &[Transfer]) -> Result<usize>;

    /// Hands over the transfers that have finished with their local memory, in any order.
    fn reap(&mut self, finished: &mut [Ticket]) -> usize;
}

/// A request, and the place in the target's memory that holds or takes its payload.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// Comes back when it is done.
    pub ticket: Ticket,
    /// Gives the direction, the length, and the place in the region.
    pub request: Checked,
    /// An offset into the local memory that the queue was planned with.
    pub local_offset: u64,
}
