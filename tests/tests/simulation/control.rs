//! The simulated channel and control link.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};
use std::task::Poll;
use std::{fmt, io};

use zcstore_os::{Event, MemoryFile, Region};
use zcstore_protocol::control::channel::Answer;
use zcstore_protocol::control::{self, Blob, Cause};
use zcstore_protocol::{Depth, RegionId, Request};
use zcstore_transport::{
    ChannelListener, Deferred, Dialer, Error, InitiatorChannel, LentRegion, Link, LinkListener,
    Pipe, Plan, RelayChannel, Requester, Responder, Result, Route,
};

use crate::census::{self, events};
use crate::faults::{self, Fault, Path, Process};
use crate::queue::{RequestingEnd, RespondingEnd};
use crate::resources::{Counted, Kind};
use crate::timeline::{Time, note, now};
use crate::wire::{Medium, Notifier, Socket, export_handle, import_handle};

type Stream = Socket<Vec<u8>, Vec<u8>>;

events! {
    /// A Disk waits through these, so only its channel shows them.
    enum RefusalEvent {
        KeptOutByAbsentExport,
        KeptOutByOtherBoot,
    }
}

thread_local! {
    static LISTENERS: RefCell<BTreeMap<Port, Weak<Backlog>>> = RefCell::default();
}

/// A name or an address, which outlives the servers that listen on it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Port {
    /// The channel of the relay with this index.
    Channel(usize),
    Target(usize),
}

struct Backlog {
    waiting: Mutex<VecDeque<Stream>>,
    notifier: Notifier,
}

pub struct Listener(Arc<Backlog>);

impl Port {
    pub fn listen(self) -> Box<Listener> {
        let backlog = Arc::new(Backlog { waiting: Mutex::default(), notifier: Notifier::new() });
        LISTENERS.with_borrow_mut(|it| it.insert(self, Arc::downgrade(&backlog)));
        Box::new(Listener(backlog))
    }

    fn connect(self, medium: Medium) -> Option<Stream> {
        let backlog = LISTENERS.with_borrow(|it| it.get(&self)?.upgrade())?;
        let (ours, theirs) = Socket::pair(medium);
        backlog.waiting.lock().unwrap().push_back(theirs);
        backlog.notifier.notify();
        Some(ours)
    }

    pub fn open_channel(self, initiator: Process) -> Option<Box<dyn InitiatorChannel>> {
        let end = End::new(self.connect(Medium::UnixSocket)?, Kind::ChannelEnd);
        Some(Box::new(End { initiator: Some((initiator, now())), ..end }))
    }
}

pub struct TargetDialer {
    pub relay: usize,
    pub target: usize,
}

impl Dialer for TargetDialer {
    fn poll_dial(&mut self) -> Poll<io::Result<Link>> {
        let path = Path::Link(self.relay, self.target);
        if faults::is_on(Fault::Cut(path)) {
            return Poll::Pending;
        }
        let stream = Port::Target(self.target).connect(Medium::Network(path));
        Poll::Ready(stream.map(link).ok_or(io::ErrorKind::ConnectionRefused.into()))
    }
}

impl fmt::Display for TargetDialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "simulated port {}", self.target)
    }
}

/// Its port is its target's index.
fn link(stream: Stream) -> Link {
    let Medium::Network(Path::Link(_, target)) = stream.medium else {
        unreachable!("it is no link")
    };
    let address = ([127, 0, 0, 1], target as u16).into();
    let pipe = Box::new(End::new(stream, Kind::LinkEnd));
    Link { pipe, route: Route::new(address, address) }
}

impl LinkListener for Listener {
    fn accept(&mut self) -> io::Result<Option<Link>> {
        Ok(self.0.waiting.lock().unwrap().pop_front().map(link))
    }

    fn event(&self) -> Option<Event<'_>> {
        self.0.notifier.event()
    }
}

impl ChannelListener for Listener {
    fn accept(&mut self) -> io::Result<Option<Box<dyn RelayChannel>>> {
        let stream = self.0.waiting.lock().unwrap().pop_front();
        Ok(stream.map(|stream| Box::new(End::new(stream, Kind::ChannelEnd)) as _))
    }

    fn event(&self) -> Option<Event<'_>> {
        self.0.notifier.event()
    }
}

/// An end of a channel or of a link.
struct End {
    stream: Stream,
    /// The initiator that holds it, and since when.
    initiator: Option<(Process, Time)>,
    _counted: Counted,
}

impl End {
    fn new(stream: Stream, kind: Kind) -> Self {
        Self { stream, initiator: None, _counted: Counted::new(kind) }
    }

    /// A killed initiator's calls and destructors still run here, so they must reach nobody and
    /// wait for nothing. The same goes for those of a run that has failed.
    fn stream(&mut self) -> Result<&mut Stream> {
        let is_dead = self.initiator.is_some_and(|(it, since)| it.was_killed_since(since));
        if is_dead || std::thread::panicking() { Err(Error::Closed) } else { Ok(&mut self.stream) }
    }
}

impl Pipe for End {
    fn send_bytes(&mut self, message: &[u8]) -> Result<()> {
        self.stream().map(|stream| stream.send(message.into()))
    }

    fn receive_bytes(&mut self) -> Result<Option<Vec<u8>>> {
        let message = self.stream()?.receive()?;
        if let Some(((initiator, _), message)) = self.initiator.zip(message.as_ref())
            && let Ok(Answer::Ended(fault)) = control::decode(message)
        {
            note(format_args!("{initiator:?} is told that {fault}"));
            let is_holder_away = fault.reason.as_str().contains("will not return");
            census::record_if(is_holder_away, RefusalEvent::KeptOutByAbsentExport);
            census::record_if(fault.cause() == Cause::OtherBoot, RefusalEvent::KeptOutByOtherBoot);
        }
        Ok(message)
    }

    fn event(&self) -> Option<Event<'_>> {
        self.stream.notifier.event()
    }
}

impl InitiatorChannel for End {
    fn export_region(&mut self, _: RegionId, region: &Region) -> Result<Blob> {
        Ok(export_handle(region.file().as_fd().try_clone_to_owned()?))
    }

    fn plan_queue(&mut self, _: Depth) -> Result<Plan<dyn Requester<Request>>> {
        Ok(Box::new(|| Ok(Box::new(RequestingEnd::create(Medium::Ring)))))
    }
}

impl RelayChannel for End {
    fn process(&self) -> Option<control::Process> {
        None
    }

    fn import_region(&mut self, bytes: u64, handle: Blob) -> Deferred<LentRegion> {
        let file = import_handle(&handle);
        Box::new(move || Ok(LentRegion::Memfd(MemoryFile::accept(file, bytes)?)))
    }

    fn plan_queue(&mut self, _: Depth, peer: Blob) -> Deferred<Plan<dyn Responder>> {
        let end = RespondingEnd::accept(&peer);
        Box::new(|| Ok(Box::new(|| Ok(Box::new(end)))))
    }
}
