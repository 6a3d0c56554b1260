//! Waiting for descriptors.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::Doing;

const EVENTS_PER_CALL: usize = 256;

/// A descriptor that signals when its owner should be polled.
#[derive(Clone, Copy, Debug)]
pub struct Event<'a> {
    pub(crate) fd: BorrowedFd<'a>,
    on_space: bool,
    awaits_space: bool,
}

impl<'a> Event<'a> {
    /// Signals when there is something to read.
    pub fn input(fd: &'a impl AsFd) -> Self {
        Self { fd: fd.as_fd(), on_space: false, awaits_space: false }
    }

    /// Signals when there is something to read, and when a full socket can be written again.
    pub fn input_or_space(fd: &'a impl AsFd) -> Self {
        Self { fd: fd.as_fd(), on_space: true, awaits_space: false }
    }

    /// Says whether the socket is full now. A [`Poller`] sees it drain anyway, but a wait has to know.
    pub fn awaiting_space(self, awaits_space: bool) -> Self {
        Self { awaits_space, ..self }
    }

    /// Sleeps until there is something to read, a signal arrives or `timeout` passes.
    pub fn wait(self, timeout: Option<Duration>) {
        wait_for_any([self], timeout);
    }
}

/// An event that can outlast its owner.
#[derive(Debug)]
pub struct OwnedEvent {
    fd: OwnedFd,
    on_space: bool,
    awaits_space: bool,
}

impl OwnedEvent {
    /// Duplicates the descriptor.
    pub fn new(Event { fd, on_space, awaits_space }: Event<'_>) -> io::Result<Self> {
        let fd = fd.try_clone_to_owned().doing("duplicate a descriptor")?;
        Ok(Self { fd, on_space, awaits_space })
    }

    /// Takes over what the original awaits now.
    pub fn follow(&mut self, original: Event<'_>) {
        self.awaits_space = original.awaits_space;
    }

    /// What to watch.
    pub fn event(&self) -> Event<'_> {
        Event { fd: self.fd.as_fd(), on_space: self.on_space, awaits_space: self.awaits_space }
    }
}

/// As [`Event::wait`] for several. Returns which of them have something to read.
pub fn wait_for_any<const N: usize>(
    events: [Event<'_>; N],
    timeout: Option<Duration>,
) -> [bool; N] {
    let mut watched = events.map(|event| {
        let space = if event.awaits_space { PollFlags::OUT } else { PollFlags::empty() };
        PollFd::from_borrowed_fd(event.fd, PollFlags::IN | space)
    });
    // Waking early is always allowed, so an error needs no handling.
    let _ = poll(&mut watched, timeout.and_then(|it| Timespec::try_from(it).ok()).as_ref());
    watched.map(|it| !it.revents().is_empty())
}

/// An edge-triggered epoll set: an owner that is told of an event must read until "again".
/// In return, going to sleep and waking up cost no `epoll_ctl`.
#[derive(Debug)]
pub struct Poller(OwnedFd);

impl Poller {
    /// An empty set.
    pub fn new() -> io::Result<Self> {
        epoll::create(CreateFlags::CLOEXEC).map(Self).doing("create an epoll set")
    }

    /// Reports `event` as `token` from now on.
    pub fn watch(&self, event: Event<'_>, token: u64) -> io::Result<()> {
        let mut flags = EventFlags::IN | EventFlags::ET;
        flags.set(EventFlags::OUT, event.on_space);
        epoll::add(&self.0, event.fd, EventData::new_u64(token), flags).doing("watch a descriptor")
    }

    /// Stops reporting `event`. Closing it is not enough if a peer holds a duplicate.
    pub fn forget(&self, event: Event<'_>) {
        // It fails only if the event was not watched.
        let _ = epoll::delete(&self.0, event.fd);
    }

    /// Passes on the tokens that have signalled. With `block`, waits for the first.
    pub fn collect(&self, block: bool, mut each: impl FnMut(u64)) {
        let mut events = [MaybeUninit::uninit(); EVENTS_PER_CALL];
        let timeout = (!block).then(Timespec::default);
        if let Ok((events, _)) = epoll::wait(&self.0, &mut events, timeout.as_ref()) {
            events.iter().for_each(|event| each(event.data.u64()));
        }
    }

    /// Signals while [`Self::collect`] has something. Unlike `epoll_wait` before Linux 5.11,
    /// waiting on it can time out in less than a millisecond.
    pub fn event(&self) -> Event<'_> {
        Event::input(&self.0)
    }
}

/// Wakes a [`Poller`] from another thread of this process.
#[derive(Clone, Debug)]
pub struct Waker(Arc<OwnedFd>);

impl Waker {
    /// A new one.
    pub fn new() -> io::Result<Self> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self(Arc::new(fd.doing("create an eventfd")?)))
    }

    /// Signals the event. Each write is an edge, so the counter never has to be read.
    pub fn wake(&self) {
        // It fails only after 2^64 wake-ups.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// What to watch.
    pub fn event(&self) -> Event<'_> {
        Event::input(&self.0)
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
