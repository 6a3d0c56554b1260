//! A relay inside a client's process. To a target it is a relay like any other.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use zcstore_control::Handle;
use zcstore_os::{Clock, Event, Region, SystemClock, host, spawn_thread};
use zcstore_protocol::control::{Blob, Secrecy, Text};
use zcstore_protocol::{Depth, Incarnation, RegionId, RelayId, Request};
use zcstore_transport::link::{Key, our_site};
use zcstore_transport::shm::SocketChannel;
use zcstore_transport::{Error, InitiatorChannel, Pipe, Plan, RelayFabric, Requester, Result};
use zcstore_worker::{Stop, Workers};

use crate::queue::{DirectEnd, SharedQueue};
use crate::{Channel, ChannelId, Channels, Io, Relay, Settings, TargetDialers};

/// What a direct client says in place of a relay's flags.
pub struct DirectSettings {
    /// In order of preference. There is at least one.
    pub targets: Vec<String>,
    /// Empty for the default tenant.
    pub tenant: Text,
    /// The key of its links.
    pub key: Option<Key>,
    /// Whether `tcp` has to be encrypted if there is a key.
    pub secrecy: Secrecy,
    /// In order of preference.
    pub fabrics: Vec<Arc<dyn RelayFabric>>,
    /// How long a target may take over a step of set-up, and may be silent.
    pub control_timeout: Duration,
}

/// A relay that only this process can reach. Its threads end when it is dropped.
pub struct PrivateRelay {
    handle: Handle<Relay>,
    stop: Stop,
    thread: Option<JoinHandle<()>>,
}

impl PrivateRelay {
    /// Starts to dial the targets.
    pub fn start(settings: DirectSettings) -> io::Result<Self> {
        let DirectSettings { targets, tenant, key, secrecy, fabrics, control_timeout } = settings;
        let settings = Settings {
            // A target ends the link of an earlier relay with the same id.
            relay: RelayId(host::random()?),
            incarnation: Incarnation(host::random()?),
            site: our_site(),
            secrecy,
            workers: Workers::Threads(Vec::new()),
            control_timeout,
            once: false,
        };
        let channel = Channel { tenant, key: key.as_ref().map(Key::name), ..Channel::default() };
        let dialers =
            |target: &String| TargetDialers::by_tcp(target, [key.as_ref()], control_timeout);
        let targets = targets.iter().map(dialers).collect();
        let channels = Channels { channels: [(ChannelId::default(), channel)].into(), targets };
        let (stop, (tell_started, started)) = (Stop::new()?, mpsc::channel());
        let its_stop = stop.clone();
        let run = move || {
            let io = Io { channels, fabrics, meters: None };
            match Relay::new(settings, io, its_stop, SystemClock.now()) {
                Ok(relay) if tell_started.send(Ok(relay.handle())).is_ok() => {
                    relay.run_for_client(&SystemClock)
                }
                relay => drop(tell_started.send(relay.map(|relay| relay.handle()))),
            }
        };
        let thread = spawn_thread("links", run)?;
        Ok(Self { handle: started.recv().map_err(io::Error::other)??, stop, thread: Some(thread) })
    }

    /// Opens a channel for one connection.
    pub fn connect(&self) -> Result<Box<dyn InitiatorChannel>> {
        let ([ours, theirs], (queues, their_queues)) = (SocketChannel::pair()?, mpsc::channel());
        let accept = move |relay: &mut Relay| relay.accept_direct(Box::new(theirs), their_queues);
        self.handle.call(accept).map_err(|_| Error::Closed)?;
        Ok(Box::new(DirectChannel { socket: ours, queues }))
    }
}

impl Drop for PrivateRelay {
    fn drop(&mut self) {
        self.stop.request();
        // A panic there has been printed already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// The software channel, except for its queues.
struct DirectChannel {
    socket: SocketChannel,
    queues: mpsc::Sender<Arc<SharedQueue>>,
}

impl Pipe for DirectChannel {
    fn send_bytes(&mut self, message: &[u8]) -> Result<()> {
        self.socket.send_bytes(message)
    }

    fn receive_bytes(&mut self) -> Result<Option<Vec<u8>>> {
        self.socket.receive_bytes()
    }

    fn event(&self) -> Option<Event<'_>> {
        self.socket.event()
    }
}

impl InitiatorChannel for DirectChannel {
    fn export_region(&mut self, id: RegionId, region: &Region) -> Result<Blob> {
        self.socket.export_region(id, region)
    }

    fn plan_queue(&mut self, _: Depth) -> Result<Plan<dyn Requester<Request>>> {
        let queue = SharedQueue::new()?;
        self.queues.send(queue.clone()).map_err(|_| Error::Closed)?;
        Ok(Box::new(|| Ok(Box::new(DirectEnd::new(queue)))))
    }
}
