//! A queue in shared memory: a ring of requests, a ring of replies and a doorbell.

use std::borrow::Borrow;
use std::os::fd::AsFd;
use std::sync::atomic::{Ordering, fence};
use std::task::Poll;

use zcstore_os::{Doorbell, Event, Memory, MemoryFile};
use zcstore_protocol::{Depth, Reply, Request};
use zcstore_ring::{Consumer, Layout, Producer, Words};
use zerocopy::transmute;

use super::descriptor_socket::{Delivery, DescriptorSocket};
use crate::{Armed, Endpoint, Error, Requester, Responder, Result};

const REQUEST_WORDS: usize = size_of::<Request>() / size_of::<u64>();
const REPLY_WORDS: usize = size_of::<Reply>() / size_of::<u64>();

pub type RequestingEnd = End<REQUEST_WORDS, REPLY_WORDS>;
pub type RespondingEnd = End<REPLY_WORDS, REQUEST_WORDS>;

pub struct End<const OUT: usize, const IN: usize> {
    outgoing: Producer<Window, OUT>,
    incoming: Consumer<Window, IN>,
    doorbell: Doorbell,
}

/// Where the two rings lie in their memfd: the requests, then the replies.
struct RingLayout {
    requests: Layout<REQUEST_WORDS>,
    replies: Layout<REPLY_WORDS>,
}

impl RingLayout {
    fn new(depth: Depth) -> Self {
        Self { requests: Layout::new(depth.credits()), replies: Layout::new(depth.credits()) }
    }

    fn bytes(&self) -> usize {
        (self.requests.words() + self.replies.words()) * size_of::<u64>()
    }

    fn map(&self, file: &MemoryFile) -> Result<[Window; 2]> {
        let memory = Memory::shared(file)?;
        Ok([0, self.requests.words()].map(|first| Window { memory: memory.clone(), first }))
    }
}

impl RequestingEnd {
    /// Creates a queue and passes its other end to the peer.
    pub fn create(depth: Depth, peer: &DescriptorSocket) -> Result<Self> {
        let layout = RingLayout::new(depth);
        let file = MemoryFile::create("zcstore-rings", layout.bytes())?;
        let (doorbell, theirs) = Doorbell::pair()?;
        let [requests, replies] = layout.map(&file)?;
        peer.send_descriptors(&[file.as_fd(), theirs.as_fd()])?;
        Ok(Self {
            outgoing: Producer::new(requests, layout.requests),
            incoming: Consumer::new(replies, layout.replies),
            doorbell,
        })
    }
}

impl RespondingEnd {
    /// Checks and takes the end that the peer has passed.
    pub fn accept(depth: Depth, delivery: Delivery) -> Result<Self> {
        let layout = RingLayout::new(depth);
        let [file, doorbell] = delivery.exactly()?;
        let [requests, replies] = layout.map(&MemoryFile::accept(file, layout.bytes() as u64)?)?;
        Ok(Self {
            outgoing: Producer::new(replies, layout.replies),
            incoming: Consumer::new(requests, layout.requests),
            doorbell: Doorbell::accept(doorbell)?,
        })
    }
}

impl<const OUT: usize, const IN: usize> Endpoint for End<OUT, IN> {
    fn flush(&mut self) -> Result<()> {
        if self.outgoing.publish() {
            self.doorbell.ring();
        }
        Ok(())
    }

    fn arm(&mut self) -> Result<Armed> {
        // In this order, a peer's last messages are taken before its leaving is reported.
        let peer_is_there = self.doorbell.clear();
        match (self.incoming.arm(), peer_is_there) {
            (false, _) => Ok(Armed::Busy),
            (true, true) => Ok(Armed::Yes),
            (true, false) => Err(Error::Closed),
        }
    }

    fn event(&self) -> Option<Event<'_>> {
        Some(self.doorbell.event())
    }

    fn poll_close(&mut self) -> Poll<()> {
        self.doorbell.hang_up();
        Poll::Ready(())
    }
}

impl<R: Borrow<Request>> Requester<R> for RequestingEnd {
    fn submit(&mut self, requests: &[R]) -> Result<usize> {
        requests.iter().for_each(|request| self.outgoing.push(transmute!(*request.borrow())));
        Ok(requests.len())
    }

    fn probe(&mut self) -> Result<bool> {
        self.outgoing.push(transmute!(Request::probe()));
        Ok(true)
    }

    fn receive(&mut self, replies: &mut [Reply]) -> Result<usize> {
        self.incoming.pop(replies, |words| transmute!(words)).map_err(Error::peer)
    }
}

impl Responder for RespondingEnd {
    fn receive(&mut self, requests: &mut [Request]) -> Result<usize> {
        self.incoming.pop(requests, |words| transmute!(words)).map_err(Error::peer)
    }

    fn reply(&mut self, replies: &[Reply]) -> Result<usize> {
        replies.iter().for_each(|&reply| self.outgoing.push(transmute!(reply)));
        Ok(replies.len())
    }
}

/// One ring's words.
struct Window {
    memory: Memory,
    first: usize,
}

impl Words for Window {
    #[inline]
    fn load(&self, index: usize, order: Ordering) -> u64 {
        self.memory.word(self.first + index).load(order)
    }

    #[inline]
    fn store(&self, index: usize, value: u64, order: Ordering) {
        self.memory.word(self.first + index).store(value, order);
    }

    #[inline]
    fn swap(&self, index: usize, value: u64, order: Ordering) -> u64 {
        self.memory.word(self.first + index).swap(value, order)
    }

    #[inline]
    fn fence(&self, order: Ordering) {
        fence(order);
    }
}
