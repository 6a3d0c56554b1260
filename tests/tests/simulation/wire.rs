//! The ordered and reliable stream, with delays, that every simulated back end is made of.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use zcstore_os::{Event, Waker};
use zcstore_protocol::control::Blob;
use zcstore_transport::{Armed, Error, Result};

use crate::faults::{self, Fault, Path};
use crate::timeline::{Time, at, ms, now, up_to};

thread_local! {
    /// Whether this run's back ends have events, or have to be polled.
    static HAS_EVENTS: Cell<bool> = const { Cell::new(false) };
    static HANDLES: RefCell<Vec<Option<Box<dyn Any>>>> = RefCell::default();
}

pub fn draw_back_end() {
    HAS_EVENTS.set(fastrand::u8(..4) > 0);
}

/// A real event, so that a role which misses a wake-up sleeps here as it would anywhere.
#[derive(Clone)]
pub struct Notifier(Waker);

impl Notifier {
    pub fn new() -> Self {
        Self(Waker::new().unwrap())
    }

    pub fn notify(&self) {
        self.0.wake();
    }

    pub fn event(&self) -> Option<Event<'_>> {
        HAS_EVENTS.get().then(|| self.0.event())
    }
}

/// What a socket's messages pass through.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Medium {
    /// A channel's control messages: they are with the peer as soon as they are sent.
    UnixSocket,
    /// A channel's queue.
    Ring,
    Network(Path),
}

impl Medium {
    /// When something that is sent now arrives.
    pub fn arrival(self) -> Time {
        match self {
            Self::UnixSocket => now(),
            Self::Ring => now() + up_to(ms(1)),
            Self::Network(path) => faults::release(Fault::Cut(path)) + up_to(ms(4)),
        }
    }
}

/// `None` stands for the end of the stream, and is never taken out.
type Inbox<T> = Arc<Mutex<VecDeque<Option<T>>>>;

pub struct Socket<Out: 'static, In> {
    pub notifier: Notifier,
    inbox: Inbox<In>,
    /// Until this end is closed.
    peer: Option<(Inbox<Out>, Notifier)>,
    pub medium: Medium,
    last_arrival: Time,
}

impl<Out, In: 'static> Socket<Out, In> {
    pub fn pair(medium: Medium) -> (Self, Socket<In, Out>) {
        let (ours, theirs) =
            ((Inbox::default(), Notifier::new()), (Inbox::default(), Notifier::new()));
        (Socket::new(ours.clone(), theirs.clone(), medium), Socket::new(theirs, ours, medium))
    }
}

impl<Out, In> Socket<Out, In> {
    fn new(
        (inbox, notifier): (Inbox<In>, Notifier),
        peer: (Inbox<Out>, Notifier),
        medium: Medium,
    ) -> Self {
        Self { notifier, inbox, peer: Some(peer), medium, last_arrival: Time::ZERO }
    }

    pub fn send(&mut self, message: Out) {
        self.post(Some(message));
    }

    pub fn close(&mut self) {
        self.post(None);
        self.peer = None;
    }

    fn post(&mut self, message: Option<Out>) {
        let Some((inbox, notifier)) = self.peer.clone() else { return };
        let deliver = move || {
            inbox.lock().unwrap().push_back(message);
            notifier.notify();
        };
        match self.medium {
            Medium::UnixSocket => deliver(),
            _ => at(self.next_arrival(), deliver),
        }
    }

    /// When the next thing that is sent arrives, behind all that was sent before.
    pub fn next_arrival(&mut self) -> Time {
        self.last_arrival = self.last_arrival.max(self.medium.arrival());
        self.last_arrival
    }

    pub fn receive(&mut self) -> Result<Option<In>> {
        let mut inbox = self.inbox.lock().unwrap();
        match inbox.front() {
            Some(None) => Err(Error::Closed),
            _ => Ok(inbox.pop_front().flatten()),
        }
    }

    pub fn arm(&self) -> Armed {
        match (self.inbox.lock().unwrap().is_empty(), self.notifier.event()) {
            (false, _) => Armed::Busy,
            (true, None) => Armed::NoEvent,
            (true, Some(_)) => Armed::Yes,
        }
    }
}

impl<Out, In> Drop for Socket<Out, In> {
    fn drop(&mut self) {
        self.close();
    }
}

/// Leaves a file or a socket for whoever comes with the blob.
pub fn export_handle(handle: impl Any) -> Blob {
    HANDLES.with_borrow_mut(|handles| {
        handles.push(Some(Box::new(handle)));
        Blob((handles.len() - 1).to_le_bytes().into())
    })
}

pub fn import_handle<T: Any>(blob: &Blob) -> T {
    let index = usize::from_le_bytes(blob.0[..].try_into().unwrap());
    *HANDLES.with_borrow_mut(|handles| handles[index].take()).unwrap().downcast().unwrap()
}

pub fn drop_unused_handles() {
    HANDLES.take();
}
