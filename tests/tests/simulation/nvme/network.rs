//! TCP streams under the target's real NVMe/TCP wire. Each is late by itself, and its end comes
//! behind its bytes.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use zcstore_nvme::auth::Hosts;
use zcstore_nvme::tcp::{Stream, TcpWire};
use zcstore_nvme::{Fabric, Listener, Port, Wire};
use zcstore_os::{Event, Span};
use zcstore_transport::{Result, Route};

use crate::faults::Path;
use crate::timeline::some_of;
use crate::wire::{Medium, Notifier, Socket};

pub type Bytes = Socket<Vec<u8>, Vec<u8>>;
type Backlog = (RefCell<VecDeque<Bytes>>, Notifier);

thread_local! {
    /// By port and target.
    static PORTS: RefCell<BTreeMap<(usize, usize), Weak<Backlog>>> = RefCell::default();
}

struct SimulatedPort(SocketAddr, Rc<Backlog>);

/// A target's two ports.
pub fn listen(target: usize) -> Vec<Box<dyn Listener>> {
    let listen = |port: usize| {
        let backlog = Rc::new((RefCell::default(), Notifier::new()));
        PORTS.with_borrow_mut(|ports| ports.insert((port, target), Rc::downgrade(&backlog)));
        Box::new(SimulatedPort(([192, 0, 2, target as u8], port as u16).into(), backlog)) as _
    };
    vec![listen(0), listen(1)]
}

/// Unless the target is down.
pub fn dial((port, target): (usize, usize)) -> Option<Bytes> {
    let backlog = PORTS.with_borrow(|ports| ports.get(&(port, target))?.upgrade())?;
    let (ours, theirs) = Socket::pair(Medium::Network(Path::Link(port, target)));
    backlog.0.borrow_mut().push_back(theirs);
    backlog.1.notify();
    Some(ours)
}

impl Listener for SimulatedPort {
    fn port(&self) -> Port {
        Port { fabric: Fabric::Tcp, address: self.0 }
    }

    fn accept(&mut self, _: &Arc<Hosts>) -> io::Result<Option<(Box<dyn Wire>, Route)>> {
        let Some(socket) = self.1.0.borrow_mut().pop_front() else { return Ok(None) };
        let wire = TcpWire::new(Box::new(TargetEnd { socket, unread: Vec::new() }))?;
        Ok(Some((Box::new(wire), Route::new(self.0, ([198, 51, 100, 1], 1).into()))))
    }

    fn event(&self) -> Option<Event<'_>> {
        self.1.1.event()
    }
}

struct TargetEnd {
    socket: Bytes,
    unread: Vec<u8>,
}

impl Stream for TargetEnd {
    fn receive(&mut self, first: Option<Span<'_>>, second: &mut [u8]) -> Result<usize> {
        if self.unread.is_empty() {
            self.unread = self.socket.receive()?.unwrap_or_default();
        }
        let room = first.unwrap_or(second.into());
        let present = self.unread.len().min(room.bytes());
        let bytes = some_of(present).max(present.min(1));
        room.part(0..bytes).write(self.unread.drain(..bytes).as_slice());
        Ok(bytes)
    }

    fn send(&mut self, spans: &mut dyn Iterator<Item = Span<'_>>, skip: usize) -> Result<usize> {
        let copy = |span: Span<'_>| {
            let mut bytes = vec![0; span.bytes()];
            span.read(&mut bytes);
            bytes
        };
        let mut bytes = Vec::from_iter(spans.flat_map(copy).skip(skip));
        let count = some_of(bytes.len()).max(1);
        bytes.truncate(count);
        self.socket.send(bytes);
        Ok(count)
    }

    fn event(&self) -> Option<Event<'_>> {
        self.socket.notifier.event()
    }

    fn hang_up(&mut self) {
        self.socket.close();
    }
}
