//! A target and a relay as threads of this process, on any back end and any volume.

use std::sync::{Arc, LazyLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use target_rdma::{Catalog, ServedVolume, Target};
use zcstore_client::{Access, Connection, Direct, Disk, DiskOptions, Error, Fabric, Options, Peer};
use zcstore_control::Handle;
use zcstore_os::{Clock, Event, SystemClock, host};
use zcstore_protocol::{Incarnation, RelayId};
use zcstore_relay::Relay;
use zcstore_transport::link::{Key, TcpDialer, TcpLinks, our_site};
use zcstore_transport::shm::{Shm, SocketChannel, SocketListener};
use zcstore_transport::tcp::TcpRelay;
use zcstore_transport::verbs::{self, Nic, VerbsRelay, VerbsTarget};
use zcstore_transport::{ChannelListener, InitiatorChannel, RelayFabric, TargetFabric, WriteMode};
use zcstore_volume::{FileRequest, FileVolume, MemoryVolume, Tuning, Volume};
use zcstore_worker::{Stop, Workers};

use crate::awkward::{Awkward, AwkwardFabric};
use crate::{Deployment, LateVolume, PATIENCE, Route, Wire, unique_channel};

/// Long enough that the control link is quiet during a test.
const CONTROL_TIMEOUT: Duration = Duration::from_secs(600);

/// Room for the longest write.
const LANDING_BYTES: u32 = 16 << 20;

/// What a stack runs on.
#[derive(Clone, Copy, Debug)]
pub struct Backend {
    /// The fabric, and who drives it.
    pub route: Route,
    /// Wrap channel and fabric in the worst behaviour that the seams allow.
    pub awkward: bool,
    /// What is served where a test does not ask for a [`LateVolume`].
    pub store: Store,
    /// How writes travel.
    pub write_mode: WriteMode,
    /// Whether time passes for the target's control thread, which has work to do once a second.
    pub has_timers: bool,
    /// Whether the link has a key, so that `tcp` is encrypted.
    pub has_key: bool,
}

/// A kind of volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// In memory.
    Memory,
    /// A [`LateVolume`].
    Late,
    /// A file with 512-byte blocks, through io_uring where the kernel allows.
    File,
    /// The same through threads.
    FileByThreads,
}

impl Backend {
    /// A fabric as it ships, with a memory volume.
    pub fn plain(route: impl Into<Route>) -> Self {
        Self {
            route: route.into(),
            awkward: false,
            store: Store::Memory,
            write_mode: WriteMode::Auto,
            has_timers: true,
            has_key: false,
        }
    }

    /// The same with a late volume and pulled writes, wrapped in the awkward back end.
    pub const fn worst(wire: Wire) -> Self {
        Self {
            route: wire.relayed(),
            awkward: true,
            store: Store::Late,
            write_mode: WriteMode::Pull,
            has_timers: true,
            has_key: false,
        }
    }

    /// The same with another kind of volume.
    pub const fn on(self, store: Store) -> Self {
        Self { store, ..self }
    }

    /// The same with every write pushed.
    pub const fn pushing(self) -> Self {
        Self { write_mode: WriteMode::Push, ..self }
    }

    /// The same with no relay. Only the target's end of the fabric can then be awkward.
    pub const fn direct(self) -> Self {
        Self { route: self.route.wire.direct(), ..self }
    }

    fn key(self) -> Option<Key> {
        static KEY: LazyLock<Key> = LazyLock::new(|| Key::generate().unwrap());
        self.has_key.then(|| KEY.clone())
    }

    fn nic(self) -> Nic {
        Nic::open(self.rdma_options(), &[]).unwrap()
    }

    /// An awkward NIC allows one RDMA READ at a time.
    fn rdma_options(self) -> verbs::Options {
        let mut options = verbs::Options::default();
        (options.device, options.read_depth) =
            (self.route.wire.device(), self.awkward.then_some(1));
        options
    }
}

struct StoppedClock(Instant);

impl Clock for StoppedClock {
    fn now(&self) -> Instant {
        self.0
    }

    fn pause(&self, event: Option<Event<'_>>, timeout: Duration) {
        SystemClock.pause(event, timeout);
    }
}

/// One server's control thread.
pub struct Server(Stop, Option<JoinHandle<()>>);

impl Server {
    fn spawn(run: impl FnOnce(Stop) + Send + 'static) -> Self {
        let stop = Stop::new().unwrap();
        Self(stop.clone(), Some(thread::spawn(|| run(stop))))
    }

    /// Has it shut down, as a signal would.
    pub fn request_stop(&self) {
        self.0.request();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.request_stop();
        let joined = self.1.take().unwrap().join();
        assert!(joined.is_ok() || thread::panicking(), "a server panicked");
    }
}

/// A running target, and its relay unless the route is direct.
pub struct Stack {
    /// The relay.
    pub relay: Option<Server>,
    /// The target.
    pub target: Server,
    /// The relay's channel.
    pub channel: String,
    /// Administers the target.
    pub handle: Handle<Target>,
    /// The volume that it starts with.
    pub volume: Arc<ServedVolume>,
    address: String,
    backend: Backend,
    /// Has a file volume and its records. It goes after the target.
    _folder: Option<tempfile::TempDir>,
}

impl Stack {
    /// Bytes that every stack's volume has at least.
    pub const CAPACITY: usize = 32 << 20;

    /// A stack with the backend's own kind of volume.
    pub fn new(backend: Backend) -> Self {
        match backend.store {
            Store::Memory => Self::serving(
                backend,
                MemoryVolume::new(Self::CAPACITY as u64, 4096).unwrap().into_scratch(),
            ),
            Store::Late => Self::late(backend).0,
            Store::File | Store::FileByThreads => Self::on_file(backend, Tuning::default()),
        }
    }

    /// A stack on a file that has no name.
    pub fn on_file(backend: Backend, tuning: Tuning) -> Self {
        let folder = crate::tempdir().unwrap();
        let (path, capacity) = (folder.path().join("volume"), Some(Self::CAPACITY as u64));
        let file =
            FileRequest { path, capacity, block_size: Some(512), ..FileRequest::default() }.open();
        let (io_uring, state_folder) =
            (backend.store != Store::FileByThreads, Some(folder.path().into()));
        let volume = FileVolume::new(file.unwrap(), Tuning { io_uring, state_folder, ..tuning });
        Self { _folder: Some(folder), ..Self::serving(backend, volume.unwrap()) }
    }

    /// A stack with a late volume, and the handle that steers it.
    pub fn late(backend: Backend) -> (Self, LateVolume) {
        let volume = LateVolume::default();
        (Self::serving(backend, volume.clone()), volume)
    }

    fn serving(backend: Backend, volume: impl Volume + 'static) -> Self {
        let links = TcpLinks::bind("127.0.0.1:0").unwrap();
        let address = links.address().unwrap().to_string();
        let (tell_started, started) = mpsc::channel();
        let target = Server::spawn(move |stop| {
            let (target, volume) = new_target(backend, links, Arc::new(volume), stop);
            tell_started.send((target.handle(), volume)).unwrap();
            let stopped = StoppedClock(Instant::now());
            target.run(if backend.has_timers { &SystemClock } else { &stopped });
        });

        let (relay, channel) = start_relay(backend, address.clone());
        let (handle, volume) = started.recv().unwrap();
        Self { relay, target, channel, handle, volume, address, backend, _folder: None }
    }

    /// The server that clients talk to, and which of their peers that is.
    pub fn nearest(&self) -> (&Server, Peer) {
        self.relay.as_ref().map_or((&self.target, Peer::Target), |relay| (relay, Peer::Relay))
    }

    /// Has the target serve these volumes beside its first, unless it refuses.
    pub fn reload(&self, others: &[(&str, Arc<ServedVolume>)]) -> Result<(), String> {
        let catalog =
            Catalog::of([("", self.volume.clone())].into_iter().chain(others.iter().cloned()));
        self.handle.call(|target| target.reload(catalog, false)).unwrap().map(drop)
    }

    /// Stops the relay, and starts one that has another id and another channel. Requests that a
    /// stalled volume holds stay at the target.
    pub fn replace_relay(&mut self) {
        (self.relay, self.channel) = start_relay(self.backend, self.address.clone());
    }

    /// The initiator's end of a fresh channel.
    pub fn open_channel(&self) -> Box<dyn InitiatorChannel> {
        let channel: Box<dyn InitiatorChannel> = match self.backend.route.wire {
            #[cfg(feature = "doca")]
            Wire::Doca => crate::doca::initiator_channel(&self.channel),
            _ => Box::new(SocketChannel::connect(&self.channel.parse().unwrap()).unwrap().unwrap()),
        };
        if self.backend.awkward { Box::new(Awkward(channel)) } else { channel }
    }

    /// A connection with changed options.
    pub fn connect_with(&self, change: impl FnOnce(&mut Options)) -> Result<Connection, Error> {
        let mut options = self.options();
        change(&mut options);
        if self.backend.route.is_direct {
            return Connection::open(&options);
        }
        Connection::open_on(self.open_channel(), &options)
    }

    /// What its clients connect with.
    pub fn options(&self) -> Options {
        let mut options = Deployment::options(&self.channel);
        options.device =
            self.backend.route.wire.target_and_client_devices().map(|[_, client]| client.into());
        options.direct = self.backend.route.is_direct.then(|| {
            let mut direct = Direct::to([&self.address]);
            (direct.key, direct.write_mode) = (self.backend.key(), self.backend.write_mode);
            direct.fabric = match self.backend.route.wire {
                Wire::Shm => Fabric::Shm,
                Wire::Tcp => Fabric::Tcp,
                _ => Fabric::Verbs(self.backend.rdma_options()),
            };
            direct
        });
        if options.direct.is_some() {
            options.channel = Options::default().channel;
        }
        options
    }

    /// A disk with a claim. Its channel is never the awkward one.
    pub fn open_disk(&self) -> Disk {
        let mut options = DiskOptions::default();
        options.connection = self.options();
        options.connection.access = Access::Exclusive;
        Disk::open(&options).unwrap()
    }

    /// A connection.
    pub fn connect(&self) -> Connection {
        self.connect_with(|_| ()).unwrap()
    }
}

/// Two workers where there are two CPUs, so that queues are spread over threads.
fn workers() -> Workers {
    Workers::Threads(host::allowed_cpus().unwrap().into_iter().take(2).collect())
}

fn new_target(
    backend: Backend,
    links: TcpLinks,
    volume: Arc<dyn Volume>,
    stop: Stop,
) -> (Target, Arc<ServedVolume>) {
    let mut fabric: Arc<dyn TargetFabric> = match backend.route.wire {
        Wire::Shm => Arc::new(Shm),
        Wire::Tcp => Arc::new(links.fabric()),
        Wire::Verbs => Arc::new(VerbsTarget::new(backend.nic(), LANDING_BYTES).unwrap()),
        #[cfg(feature = "doca")]
        Wire::Doca => crate::doca::target_fabric(),
    };
    let volume = ServedVolume::new(volume, std::slice::from_ref(&fabric)).unwrap();
    if backend.awkward {
        fabric = Arc::new(AwkwardFabric(fabric));
    }
    let mut catalog = Catalog::of([("", volume.clone())]);
    if let Some(key) = backend.key() {
        catalog.add_shared_key(key);
    }
    let io = target_rdma::Io {
        nvme: Vec::new(),
        listener: Box::new(links),
        fabrics: vec![fabric],
        catalog,
        meters: Default::default(),
    };
    let settings = target_rdma::Settings {
        secrecy: Default::default(),
        keyless: target_rdma::Keyless::ThisMachine,
        wall_clock: SystemTime::now,
        incarnation: Incarnation(host::random().unwrap()),
        site: our_site(),
        workers: workers(),
        control_timeout: CONTROL_TIMEOUT,
        once: false,
    };
    (Target::new(settings, io, stop, Instant::now()).unwrap(), volume)
}

/// A relay that is ready, if the route has one, and its channel.
fn start_relay(backend: Backend, target: String) -> (Option<Server>, String) {
    let (channel, (tell_ready, ready)) = (unique_channel(), mpsc::channel());
    if backend.route.is_direct {
        return (None, channel);
    }
    let name = channel.clone();
    let relay = Server::spawn(move |stop| run_relay(backend, &name, target, stop, tell_ready));
    ready.recv_timeout(PATIENCE).unwrap();
    (Some(relay), channel)
}

fn run_relay(backend: Backend, name: &str, target: String, stop: Stop, ready: mpsc::Sender<()>) {
    let socket = || Box::new(SocketListener::bind(&name.parse().unwrap()).unwrap());
    let (mut channel, mut fabric): (Box<dyn ChannelListener>, Arc<dyn RelayFabric>) =
        match backend.route.wire {
            Wire::Shm => (socket(), Arc::new(Shm)),
            Wire::Tcp => (socket(), Arc::new(TcpRelay(backend.write_mode))),
            Wire::Verbs => {
                (socket(), Arc::new(VerbsRelay::new(backend.nic(), backend.write_mode).unwrap()))
            }
            #[cfg(feature = "doca")]
            Wire::Doca => crate::doca::relay_ends(name),
        };
    if backend.awkward {
        (channel, fabric) = (Box::new(Awkward(channel)), Arc::new(AwkwardFabric(fabric)));
    }
    let dialer = Box::new(TcpDialer::new(target, PATIENCE).with_key(backend.key()));
    let io = zcstore_relay::Io::single(channel, vec![dialer], fabric);
    let settings = zcstore_relay::Settings {
        secrecy: Default::default(),
        relay: RelayId(host::random().unwrap()),
        incarnation: Incarnation(host::random().unwrap()),
        site: our_site(),
        workers: workers(),
        control_timeout: CONTROL_TIMEOUT,
        once: false,
    };
    let relay = Relay::new(settings, io, stop, Instant::now()).unwrap();
    relay.run(&SystemClock, |_| ready.send(()).unwrap()).unwrap();
}
