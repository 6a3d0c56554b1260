//! A port for NVMe/RDMA. Making a queue pair can block, so a thread of its own accepts them.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use zcstore_os::{Event, Waker, spawn_thread, wait_for_any};
use zcstore_transport::Route;
use zcstore_verbs::inventory::Inventory;
use zcstore_verbs::{CmListener, CmRequest, Device, Domain};

use super::wire::{RdmaWire, SharedDomain};
use crate::auth::Hosts;
use crate::wire::{Fabric, Listener, MAX_ENTRIES, Port, Wire};

/// How many accepted queues may wait for the control thread.
const BACKLOG: usize = 16;
/// How often it tries to listen again after its device has gone.
const RETRY: Duration = Duration::from_secs(1);

/// Why a queue is rejected, as its host is told.
const INVALID_LENGTH: u8 = 1;
const INVALID_FORMAT: u8 = 2;
const INVALID_QUEUE_SIZE: u8 = 4;
const NO_RESOURCES: u8 = 6;

type Accepted = (RdmaWire, Route);

/// Listens at one address.
pub struct RdmaPort {
    address: SocketAddr,
    accepted: mpsc::Receiver<Accepted>,
    signals: Arc<Signals>,
}

struct Signals {
    arrival: Waker,
    stop: Waker,
    is_stopped: AtomicBool,
}

impl RdmaPort {
    /// Starts to listen.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let listener = CmListener::bind(address)?;
        let (address, (sender, accepted)) = (listener.address(), mpsc::sync_channel(BACKLOG));
        let signals = Arc::new(Signals {
            arrival: Waker::new()?,
            stop: Waker::new()?,
            is_stopped: false.into(),
        });
        let mut acceptor = Acceptor { sender, signals: signals.clone(), domains: BTreeMap::new() };
        spawn_thread("nvme-rdma", move || acceptor.run(listener))?;
        Ok(Self { address, accepted, signals })
    }
}

impl Listener for RdmaPort {
    fn port(&self) -> Port {
        Port { fabric: Fabric::Rdma, address: self.address }
    }

    fn accept(&mut self, _: &Arc<Hosts>) -> io::Result<Option<(Box<dyn Wire>, Route)>> {
        Ok(self.accepted.try_recv().ok().map(|(wire, route)| (Box::new(wire) as _, route)))
    }

    fn event(&self) -> Option<Event<'_>> {
        Some(self.signals.arrival.event())
    }
}

impl Drop for RdmaPort {
    fn drop(&mut self) {
        self.signals.is_stopped.store(true, Relaxed);
        self.signals.stop.wake();
    }
}

struct Acceptor {
    sender: mpsc::SyncSender<Accepted>,
    signals: Arc<Signals>,
    /// By their devices' names, for as long as they have a queue.
    domains: BTreeMap<String, std::sync::Weak<SharedDomain>>,
}

impl Acceptor {
    fn run(&mut self, first: CmListener) {
        let (address, mut listener) = (first.address(), Ok(first));
        while !self.signals.is_stopped.load(Relaxed) {
            let Ok(present) = &listener else {
                self.signals.stop.event().wait(Some(RETRY));
                listener = CmListener::bind(address)
                    .inspect(|_| log::info!("listening for NVMe/RDMA on {address} again"));
                continue;
            };
            match present.next() {
                Ok(Some(request)) => self.answer(request),
                Ok(None) => _ = wait_for_any([present.event(), self.signals.stop.event()], None),
                Err(error) => {
                    log::error!("cannot listen for NVMe/RDMA on {address} for now: {error}");
                    listener = Err(error);
                }
            }
        }
    }

    fn answer(&mut self, request: CmRequest) {
        let reject = |request: &CmRequest, reason| request.reject(&[0, 0, reason, 0]);
        let entries = match *request.private_data() {
            [0, 0, _, _, _, _, low, high, ..] => u16::from_le_bytes([low, high]).wrapping_add(1),
            [_, _, _, _, _, _, _, _, ..] => return reject(&request, INVALID_FORMAT),
            _ => return reject(&request, INVALID_LENGTH),
        };
        if !(2..=MAX_ENTRIES).contains(&entries) {
            return reject(&request, INVALID_QUEUE_SIZE);
        }
        let route = Route::new(request.local_address(), request.peer_address());
        let prepared = self
            .domain(&request.device())
            .and_then(|domain| RdmaWire::prepare(domain, &request, entries));
        let accepted = prepared
            .inspect_err(|_| reject(&request, NO_RESOURCES))
            .and_then(|pair| pair.accept(request));
        match accepted {
            Ok(wire) => {
                // If nobody listens any more, the queue ends.
                let _ = self.sender.send((wire, route));
                self.signals.arrival.wake();
            }
            Err(error) => log::warn!("NVMe host at {}: cannot accept a queue: {error}", route.peer),
        }
    }

    fn domain(&mut self, device: &str) -> io::Result<Arc<SharedDomain>> {
        if let Some(domain) = self.domains.get(device).and_then(std::sync::Weak::upgrade) {
            return Ok(domain);
        }
        let opened = Inventory::default().find(Some(device)).and_then(|entry| Device::open(&entry));
        let domain = Arc::new(SharedDomain::new(Domain::new(&opened.map_err(io::Error::other)?)?));
        self.domains.insert(device.into(), Arc::downgrade(&domain));
        Ok(domain)
    }
}
