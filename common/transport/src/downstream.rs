//! What relay and target both do with the hop towards the initiator: take its requests, answer its
//! probes, and queue replies for it.

use zcstore_protocol::{Depth, Reply, Request, Status, Tag};

use crate::{Armed, Backlog, Responder, Result};

/// Requests taken at a time.
const BATCH: usize = 128;

/// The responding end of an open queue, with its backlog.
pub struct Downstream<Q: ?Sized> {
    end: Box<Q>,
    requests: Box<[Request]>,
    unsent: Backlog<Reply>,
    credits: usize,
}

impl<Q: Responder + ?Sized> Downstream<Q> {
    /// Wraps a queue.
    pub fn new(end: Box<Q>, depth: Depth) -> Self {
        let credits = depth.credits();
        let requests = vec![Request::probe(); credits.min(BATCH)].into();
        Self { end, requests, unsent: Backlog::new(credits), credits }
    }

    /// The queue itself.
    pub fn end(&self) -> &Q {
        &self.end
    }

    /// The queue itself, to open or close it or to move payload.
    #[inline]
    pub fn end_mut(&mut self) -> &mut Q {
        &mut self.end
    }

    /// Passes new requests to `each`, which keeps a request or answers it at once with a status.
    /// Returns whether the peer showed any life.
    ///
    /// The caller still holds `held` earlier ones. No more are taken than could all be answered,
    /// so a peer that ignores its credits or its replies only stalls itself.
    #[inline]
    pub fn receive(
        &mut self,
        held: usize,
        mut each: impl FnMut(Request) -> Result<Option<Status>>,
    ) -> Result<bool> {
        let progressed = self.end.progress()?;
        let room = self.credits.saturating_sub(held + self.unsent.len()).min(self.requests.len());
        let count = self.end.receive(&mut self.requests[..room])?;
        for &request in &self.requests[..count] {
            let answer = if request.tag == Tag::PROBE { Some(Status::OK) } else { each(request)? };
            if let Some(status) = answer {
                self.unsent.push(Reply::new(request.tag, status));
            }
        }
        Ok(progressed || count > 0)
    }

    /// Queues the reply to a request that was kept.
    #[inline]
    pub fn push(&mut self, reply: Reply) {
        self.unsent.push(reply);
    }

    /// Whether every reply has left.
    pub fn is_clear(&self) -> bool {
        self.unsent.is_empty() && !self.end.is_sending()
    }

    /// Hands the queue as many replies as it accepts. Returns whether that was any.
    #[inline]
    pub fn offer(&mut self) -> Result<bool> {
        Ok(self.unsent.offer(|replies| self.end.reply(replies))?.len() > 0)
    }

    /// As [`Self::offer`], and flushes.
    #[inline]
    pub fn send(&mut self) -> Result<bool> {
        let any = self.offer()?;
        self.end.flush().map(|()| any)
    }

    /// Prepares to sleep while holding `held` requests. No event tells when "again" is over or
    /// when there is room again, so both have to be polled for.
    pub fn arm(&mut self, held: usize) -> Result<Armed> {
        if held >= self.credits || !self.is_clear() {
            return Ok(Armed::NoEvent);
        }
        self.end.arm()
    }
}
