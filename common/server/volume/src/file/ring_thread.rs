//! One volume's own io_uring, for the reads and writes that have to wait: for an allocation, for
//! the page cache, for a sync or for a frozen file system.
//!
//! The kernel gives such transfers to a limited set of threads that belongs to the submitting
//! thread. If a worker submitted them, one stuck volume could occupy all of that worker's.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::io::Errno;
use zcstore_os::{DiskIo, DiskIoKind, DiskRing, Poller, Waker, spawn_thread};
use zcstore_protocol::Status;

use super::blocking_pool::BlockingPool;
use super::handoff::Handoff;
use super::storage::Storage;
use crate::error_log::status_of;

/// Transfers in the ring at a time. More wait their turn.
pub const DEPTH: usize = 256;

/// When to submit again after the kernel was short of memory.
const RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// A handle on the thread, which ends with it.
pub struct RingThread(Arc<Inbox>);

/// Unlike a channel, it keeps its room, and so does not allocate under a steady load.
struct Inbox {
    jobs: Mutex<VecDeque<Handoff>>,
    is_closed: AtomicBool,
    waker: Waker,
}

impl Inbox {
    fn jobs(&self) -> MutexGuard<'_, VecDeque<Handoff>> {
        self.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Submitter {
    ring: DiskRing,
    poller: Poller,
    inbox: Arc<Inbox>,
    /// By token, which is also the place of a transfer's memory in the ring.
    in_ring: Box<[Option<Handoff>]>,
    free_tokens: Vec<u16>,
    storage: Arc<Storage>,
    pool: BlockingPool,
}

impl RingThread {
    pub fn start(ring: DiskRing, storage: Arc<Storage>, pool: BlockingPool) -> io::Result<Self> {
        let (poller, waker) = (Poller::new()?, Waker::new()?);
        [ring.event(), waker.event()].into_iter().try_for_each(|it| poller.watch(it, 0))?;
        let jobs = VecDeque::with_capacity(DEPTH).into();
        let inbox = Arc::new(Inbox { jobs, is_closed: false.into(), waker });
        let in_ring = (0..DEPTH).map(|_| None).collect();
        let free_tokens = (0..DEPTH as u16).rev().collect();
        let submitter =
            Submitter { ring, poller, inbox: inbox.clone(), in_ring, free_tokens, storage, pool };
        spawn_thread("ring", || submitter.run())?;
        Ok(Self(inbox))
    }

    /// Queues a read or a write. It starts after the next [`Self::wake`].
    pub fn push(&self, handoff: Handoff) {
        self.0.jobs().push_back(handoff);
    }

    pub fn wake(&self) {
        self.0.waker.wake();
    }
}

impl Drop for RingThread {
    fn drop(&mut self) {
        self.0.is_closed.store(true, Ordering::Release);
        self.wake();
    }
}

impl Submitter {
    fn run(mut self) {
        loop {
            let is_closed = self.inbox.is_closed.load(Ordering::Acquire);
            self.take_jobs();
            self.ring.submit();
            if self.reap() {
                continue;
            } else if is_closed && self.free_tokens.len() == DEPTH {
                return;
            }
            self.poller.event().wait(self.ring.is_backed_up().then_some(RETRY_INTERVAL));
            self.poller.collect(false, drop);
        }
    }

    fn take_jobs(&mut self) {
        if self.inbox.jobs().is_empty() {
            return;
        }
        let is_intact = self.storage.check_contents().is_ok();
        let mut jobs = self.inbox.jobs();
        while let Some(token) = self.free_tokens.pop_if(|_| !jobs.is_empty())
            && let Some(handoff) = jobs.pop_front()
        {
            let transfer = handoff.operation.transfer().expect("only reads and writes come here");
            let place = usize::from(token);
            if !is_intact || self.ring.set_memory(place, handoff.memory.clone()).is_err() {
                self.free_tokens.push(token);
                self.pool.run(handoff);
                continue;
            }
            self.ring.push(
                DiskIo { memory: place, ..transfer },
                handoff.operation.pieces.as_ref(),
                token,
            );
            self.in_ring[place] = Some(handoff);
        }
    }

    /// Returns whether any transfer had ended.
    fn reap(&mut self) -> bool {
        let before = self.free_tokens.len();
        while let Some((token, moved)) = self.ring.pop() {
            let handoff = self.in_ring[usize::from(token)].take().expect("each token ends once");
            // If the kernel keeps an access lock, that goes when the place is next used for one.
            let _ = self.ring.set_memory(token.into(), None);
            self.free_tokens.push(token);
            let is_synced =
                handoff.operation.transfer().is_some_and(|io| io.kind == DiskIoKind::SyncedWrite);
            match moved {
                Ok(bytes) if bytes == handoff.operation.bytes && !self.storage.is_spoiled() => {
                    handoff.finish(if is_synced { self.storage.confirm() } else { Status::OK })
                }
                // The pool's sync tells whether this write had no room, or earlier ones have been lost.
                Err(error) if is_synced && status_of(&error) == Status::NO_SPACE => {
                    self.pool.run(handoff)
                }
                Err(error)
                    if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    let status = self.storage.failure(&handoff.operation.job, &error);
                    // Memory that has vanished says nothing about the disk.
                    let is_disks = Errno::from_io_error(&error) != Some(Errno::FAULT);
                    if is_synced && is_disks {
                        self.storage.note_loss(&error);
                    }
                    handoff.finish(status);
                }
                // Blocking calls finish it, or find out what cut it short.
                _ => self.pool.run(handoff),
            }
        }
        self.free_tokens.len() > before
    }
}
