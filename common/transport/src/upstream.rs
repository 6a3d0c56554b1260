//! What initiator and relay both do with the hop towards the target: queue requests for it, take
//! its replies, and notice when it falls silent.

use std::task::Poll;
use std::time::{Duration, Instant};

use zcstore_protocol::{Depth, Reply, Status, Tag, Verdict, Watchdog};

use crate::{Armed, Backlog, Error, Requester, Result};

/// Replies taken at a time.
const BATCH: usize = 256;

/// The requesting end of an open queue, with its backlog and its watchdog.
pub struct Upstream<R, Q: ?Sized = dyn Requester<R>> {
    end: Box<Q>,
    unsent: Backlog<R>,
    unanswered: usize,
    replies: Box<[Reply]>,
    watchdog: Watchdog,
    probe: Probing,
    /// The peer has shown life since the watchdog was last told. Telling it needs the time, which
    /// a busy queue need not read.
    heard: bool,
    /// The watchdog has given up once. The caller may have been stopped between its last look and
    /// reading the clock, so it gets one more.
    last_chance: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Probing {
    No,
    Unsent,
    Sent,
    Answered,
}

impl<R, Q: Requester<R> + ?Sized> Upstream<R, Q> {
    /// Wraps an open queue whose peer may be silent for `timeout`.
    pub fn new(end: Box<Q>, depth: Depth, timeout: Duration, now: Instant) -> Self {
        Self {
            end,
            unsent: Backlog::new(depth.get()),
            unanswered: 0,
            replies: vec![Reply::new(Tag::PROBE, Status::OK); depth.credits().min(BATCH)].into(),
            watchdog: Watchdog::new(timeout, now),
            probe: Probing::No,
            heard: true,
            last_chance: false,
        }
    }

    /// The queue itself.
    pub fn end(&self) -> &Q {
        &self.end
    }

    /// The queue itself, to open or close it.
    pub fn end_mut(&mut self) -> &mut Q {
        &mut self.end
    }

    /// Queues a request for [`Self::send`].
    #[inline]
    pub fn push(&mut self, request: R) {
        self.unsent.push(request);
    }

    /// Sends as much as the queue accepts. Returns whether that was anything.
    #[inline]
    pub fn send(&mut self) -> Result<bool> {
        if self.probe == Probing::Unsent && self.end.probe()? {
            self.probe = Probing::Sent;
        }
        let sent = self.unsent.offer(|requests| self.end.submit(requests))?.len();
        self.unanswered += sent;
        self.end.flush()?;
        Ok(sent > 0)
    }

    /// Passes on the replies that have come. Returns whether the peer showed any life.
    #[inline]
    pub fn receive(&mut self, mut each: impl FnMut(Reply) -> Result<()>) -> Result<bool> {
        let progressed = self.end.progress()?;
        let count = self.end.receive(&mut self.replies)?;
        for &reply in &self.replies[..count] {
            if reply.tag == Tag::PROBE && self.probe == Probing::Sent {
                self.probe = Probing::Answered;
            } else {
                self.unanswered = self.unanswered.checked_sub(1).ok_or_else(unasked)?;
                each(reply)?;
            }
        }
        let alive = progressed || count > 0;
        self.heard |= alive;
        Ok(alive)
    }

    /// Call when requests are in flight and [`Self::receive`] found nothing. Probes a quiet peer,
    /// and fails if it stays so.
    pub fn watch(&mut self, now: Instant) -> Result<()> {
        if self.probe == Probing::Answered {
            self.probe = Probing::No;
            self.watchdog.probe_answered(now);
        }
        if std::mem::take(&mut self.heard) {
            self.last_chance = false;
            self.watchdog.heard(now);
        }
        match self.watchdog.judge(now) {
            Verdict::Wait => Ok(()),
            Verdict::Probe => {
                self.probe = Probing::Unsent;
                self.send().map(drop)
            }
            Verdict::Silent if !std::mem::replace(&mut self.last_chance, true) => Ok(()),
            Verdict::Silent => Err(Error::silent(&self.watchdog)),
        }
    }

    /// When [`Self::watch`] is next due.
    pub fn deadline(&self) -> Instant {
        self.watchdog.deadline()
    }

    /// Prepares to sleep. No event tells when "again" is over, so a backlog has to be polled.
    pub fn arm(&mut self) -> Result<Armed> {
        let waiting = !self.unsent.is_empty() || self.probe == Probing::Unsent;
        Ok(self.end.arm()?.min(if waiting { Armed::NoEvent } else { Armed::Yes }))
    }
}

fn unasked() -> Error {
    Error::peer("answered a request that was never made")
}

/// The first exchange on a new queue, which proves that its data path works.
#[derive(Debug, Default)]
pub struct Probe {
    sent: bool,
}

impl Probe {
    /// Ready when the peer's worker has answered.
    pub fn poll<R>(&mut self, end: &mut (impl Requester<R> + ?Sized)) -> Poll<Result<()>> {
        self.sent = self.sent || end.probe()?;
        end.flush()?;
        end.progress()?;
        let mut reply = [Reply::new(Tag::PROBE, Status::OK)];
        match end.receive(&mut reply)? {
            0 => Poll::Pending,
            _ if self.sent && reply[0].tag == Tag::PROBE => Poll::Ready(Ok(())),
            _ => Poll::Ready(Err(unasked())),
        }
    }
}
