//! The channel of a direct client's queue: two lists, which only the holder of its lock touches.

use std::task::Poll;

use zcstore_os::Event;
use zcstore_protocol::{Depth, Reply, Request};
use zcstore_transport::{Armed, Backlog, Endpoint, Error, Responder, Result};

pub struct Inbox {
    pub requests: Backlog<Request>,
    pub replies: Backlog<Reply>,
    /// The client has dropped its end.
    pub is_dropped: bool,
}

impl Inbox {
    pub fn new(depth: Depth) -> Self {
        let (requests, replies) = (Backlog::new(depth.credits()), Backlog::new(depth.credits()));
        Self { requests, replies, is_dropped: false }
    }
}

impl Responder for Inbox {
    #[inline]
    fn receive(&mut self, requests: &mut [Request]) -> Result<usize> {
        if self.is_dropped { Err(Error::Closed) } else { Ok(self.requests.pop_into(requests)) }
    }

    #[inline]
    fn reply(&mut self, replies: &[Reply]) -> Result<usize> {
        Ok(self.replies.fill(replies.iter().copied()))
    }
}

impl Endpoint for Inbox {
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn arm(&mut self) -> Result<Armed> {
        Ok(if self.requests.is_empty() { Armed::Yes } else { Armed::Busy })
    }

    fn event(&self) -> Option<Event<'_>> {
        None
    }

    fn poll_close(&mut self) -> Poll<()> {
        Poll::Ready(())
    }
}
