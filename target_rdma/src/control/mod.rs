//! The target's control thread. [`Target`] owns all of its state, and one loop applies each event.
//!
//! | File | Its events |
//! |---|---|
//! | `links.rs` | a relay or a direct client connects, speaks or is lost |
//! | `nvme/` | the same for an NVMe host |
//! | `opening.rs` | a connection asks for a volume, and is admitted |
//! | `life.rs` | anything happens to a connection (`connection.rs` has its states) |
//! | `calls.rs` | regions and queues come and go |
//! | `mapping.rs` | a connection asks where its volume has holes |
//! | `commanding.rs` | a connection gives a command for a pool |
//! | `pooled.rs` | a pool's volume is wanted, or no longer is |
//! | `surveying.rs` | a pool's storage has been looked at |
//! | `volumes.rs` | a volume's admission machine, or its storage, has news |
//! | `health.rs` | a second has passed, and a volume may have stalled or become unavailable |
//! | `listing.rs` | a relay asks which volume a name leads to |
//! | `reloading.rs` | the catalog is replaced (`consequences.rs` says what that ends), or a volume grows |
//! | `operating.rs` | an operator lists, evicts, releases, or holds writes for a snapshot |

mod calls;
mod commanding;
mod connection;
mod consequences;
mod health;
mod life;
mod links;
mod listing;
mod mapping;
mod nvme;
mod opening;
mod operating;
mod pooled;
mod relay_link;
mod reloading;
mod surveying;
mod volumes;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use jiff::Timestamp;
use zcstore_admin::ConnectionNumber;
use zcstore_control::{
    Background, Command, FairShare, Handle, Mailbox, PendingHandshakes, Reactor, Shutdown,
    ShutdownStep, Throttle,
};
use zcstore_metrics::Registry;
use zcstore_os::Clock;
use zcstore_protocol::KeyName;
use zcstore_protocol::control::link::Call;
use zcstore_protocol::control::{Allocation, Role, Text};
use zcstore_transport::{LinkListener, TargetFabric};
use zcstore_volume::{StepOutcome, StorageEvent};
use zcstore_worker::{Stop, WorkerPool, WorkerStats};

use self::commanding::CommandId;
use self::connection::{Connection, ConnectionKey, Event, MapId, Open, Outcome, State, blame};
use self::listing::Listing;
use self::nvme::Nvme;
pub use self::operating::{Evicting, away_claim};
use self::pooled::Pooled;
pub use self::pooled::{Opened, PooledKey, Waiter};
use self::relay_link::{Handshake, LinkId, Links};
pub use self::reloading::Reloaded;
use self::volumes::VolumeState;
use crate::admission;
use crate::catalog::{Catalog, VolumeKey};
use crate::queue::TargetTask;
use crate::settings::{Io, Settings};

/// What the control thread waits on, in the order that it attends to them. Older links come first,
/// so that a link's loss is seen before what its successor asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Shutdown,
    Workers,
    Mailbox,
    /// The failure of a fabric's device.
    Fabric,
    Link(LinkId),
    /// A queue that is on its way in, or a controller's admin queue.
    Nvme(LinkId),
    /// A controller's I/O queue that no worker has yet.
    NvmeQueue(LinkId, u16),
    /// The deadline of a connection's map.
    Map(ConnectionKey),
    /// That of a report on its command.
    Command(ConnectionKey),
    Listener,
    NvmePort(usize),
    Health,
}

/// What other threads tell the control thread.
enum Message {
    JobDone(ConnectionKey, Outcome),
    StepEnded(VolumeKey, StepOutcome),
    Storage(VolumeKey, StorageEvent),
    Mapped(VolumeKey, ConnectionKey, MapId, Allocation),
    Reported(ConnectionKey, CommandId, commanding::CommandNews),
    Pooled(PooledKey, pooled::News),
    Surveyed(VolumeKey, surveying::Finding),
    Command(Command<Target>),
}

/// A running target.
pub struct Target {
    settings: Settings,
    now: Instant,
    reactor: Reactor<Source>,
    shutdown: Shutdown,
    /// Before the connections, so that workers end before what their queues use is dropped.
    workers: WorkerPool<TargetTask, ConnectionKey>,
    background: Background<Message>,
    mailbox: Mailbox<Message>,

    listener: Option<Box<dyn LinkListener>>,
    next_link: LinkId,
    handshakes: BTreeMap<LinkId, Handshake>,
    /// Tenants' direct clients may share a host, so a key that a peer names is part of its origin.
    pending: PendingHandshakes<LinkId, (IpAddr, Option<KeyName>)>,
    links: Links,
    listings: BTreeMap<LinkId, Listing>,
    nvme: Nvme,
    /// A connection outlives its link until nothing of it can land.
    connections: BTreeMap<ConnectionKey, (Connection, State)>,
    /// What connections have yet to be told.
    events: VecDeque<(ConnectionKey, Event)>,

    fabrics: Vec<Arc<dyn TargetFabric>>,
    catalog: Catalog,
    volumes: BTreeMap<VolumeKey, VolumeState>,
    pooled: BTreeMap<PooledKey, Pooled>,
    /// The `Open` of each connection that waits for a pool's volume.
    parked: BTreeMap<ConnectionKey, Call>,
    /// The drafts that are being imported, and by which tenant.
    drafts: BTreeMap<PooledKey, Text>,
    latest_command: CommandId,
    /// By tenant. Each command's thread has a clone.
    running_commands: BTreeMap<Arc<str>, Arc<()>>,
    next_number: ConnectionNumber,
    meters: Registry,
    fair_share: FairShare,
    refusals: Throttle,
}

impl Target {
    /// Starts its threads.
    pub fn new(settings: Settings, io: Io, stop: Stop, now: Instant) -> io::Result<Self> {
        let Io { listener, nvme, fabrics, catalog, meters } = io;
        let (workers, mailbox) = (WorkerPool::start(&settings.workers, now)?, Mailbox::new()?);
        let (mut reactor, shutdown) = (Reactor::new()?, Shutdown::new(stop));
        reactor.watch(Source::Shutdown, Some(shutdown.event()));
        reactor.watch(Source::Workers, Some(workers.event()));
        reactor.watch(Source::Mailbox, Some(mailbox.event()));
        for event in fabrics.iter().filter_map(|it| it.failure_event()) {
            reactor.watch(Source::Fabric, Some(event));
        }
        reactor.watch(Source::Listener, listener.event());
        reactor.revisit(Source::Health);
        let mut target = Self {
            background: Background::start(&settings.workers, mailbox.sender())?,
            settings,
            now,
            reactor,
            shutdown,
            workers,
            mailbox,
            listener: Some(listener),
            next_link: LinkId(0),
            handshakes: BTreeMap::new(),
            pending: PendingHandshakes::default(),
            links: Links::default(),
            listings: BTreeMap::new(),
            nvme: Nvme::new(nvme),
            connections: BTreeMap::new(),
            events: VecDeque::new(),
            fabrics,
            catalog: Catalog::default(),
            volumes: BTreeMap::new(),
            pooled: BTreeMap::new(),
            parked: BTreeMap::new(),
            drafts: BTreeMap::new(),
            latest_command: CommandId::default(),
            running_commands: BTreeMap::new(),
            next_number: ConnectionNumber(1),
            meters,
            fair_share: FairShare::new(Role::Target),
            refusals: Throttle::default(),
        };
        target.listen_for_hosts();
        target.install(catalog);
        // What is shared out is what is left once the volumes are open, as they are now.
        target.fair_share = FairShare::new(Role::Target);
        Ok(target)
    }

    /// A way to administer it from other threads.
    pub fn handle(&self) -> Handle<Self> {
        Handle::new(self.mailbox.sender(), Message::Command)
    }

    /// Serves until it is asked to stop. [`Self::run`] does the rest.
    pub fn run_until_asked_to_stop(&mut self, clock: &dyn Clock) {
        while !self.shutdown.has_begun() {
            self.reactor.sleep(clock);
            self.step(clock.now());
        }
    }

    /// Serves until it has stopped.
    pub fn run(mut self, clock: &dyn Clock) -> Vec<WorkerStats> {
        self.run_until_asked_to_stop(clock);
        let (unlocking, unlocked) = mpsc::channel();
        loop {
            self.unlock_unused(&unlocking);
            if self.has_finished() {
                break;
            }
            self.reactor.sleep(clock);
            self.step(clock.now());
        }
        drop(unlocking);
        unlocked.iter().for_each(drop);
        self.workers.join()
    }

    /// Whether it has been stopped and has fenced every connection. Storage that does not answer is not
    /// waited for. A multi-target volume's lock is then never released, so its next holder fences it.
    pub fn has_finished(&self) -> bool {
        let is_done = |volume: &VolumeState| {
            let is_fenced =
                volume.connections.is_empty() || volume.served.volume.multi_target().is_some();
            volume.is_at_rest() || (is_fenced && self.shutdown.is_overdue(self.now))
        };
        self.shutdown.has_begun() && self.volumes.values().all(is_done)
    }

    /// Runs one round of a [stepped](zcstore_worker::Workers::Stepped) worker. Returns whether it
    /// found work.
    pub fn step_worker(&mut self, worker: usize, now: Instant) -> bool {
        self.workers.step(worker, now)
    }

    /// Runs one background job of a stepped target.
    pub fn step_background(&mut self) {
        self.background.step();
    }

    /// Applies every event that is due, without waiting.
    pub fn step(&mut self, now: Instant) {
        self.now = now;
        for source in self.reactor.take_due(now) {
            match source {
                Source::Shutdown => self.check_shutdown(),
                Source::Fabric => self.check_attachments(),
                Source::Workers => {
                    while let Some((key, task, event)) = self.workers.next_event() {
                        self.events.push_back((key, Event::Task(task, event)));
                    }
                }
                Source::Mailbox => {
                    while let Some(message) = self.mailbox.receive() {
                        self.on_message(message);
                        self.settle();
                    }
                }
                Source::Link(id) => self.read_link(id),
                Source::Map(key) => self.events.push_back((key, Event::Mapped(None))),
                Source::Command(key) => self.events.push_back((key, Event::Reported(None))),
                Source::Listener => self.accept(),
                Source::NvmePort(index) => self.accept_host(index),
                Source::Nvme(id) => self.visit_host(id),
                Source::NvmeQueue(id, number) => self.visit_waiting_queue(id, number),
                Source::Health => self.check_health(),
            }
            self.settle();
        }
    }

    fn on_message(&mut self, message: Message) {
        match message {
            Message::JobDone(key, outcome) => self.events.push_back((key, Event::JobDone(outcome))),
            Message::StepEnded(volume, outcome) => {
                self.volumes.entry(volume).and_modify(|volume| volume.stalls.on_step_ended());
                if matches!(outcome, Ok(Some(_))) {
                    self.follow_size(volume);
                }
                self.tell_admissions(volume, admission::Event::StepEnded(outcome));
            }
            Message::Storage(volume, event) => self.on_storage_event(volume, event),
            Message::Mapped(volume, key, id, allocation) => {
                if let Some(volume) = self.volumes.get_mut(&volume) {
                    volume.unfinished_maps -= 1;
                    if volume.connections.contains(&key) {
                        self.events.push_back((key, Event::Mapped(Some((id, allocation)))));
                    }
                }
            }
            Message::Reported(key, id, outcome) => {
                if let Some((connection, _)) = self.connections.get(&key) {
                    self.announce_subsystems(Some(&connection.initiator.tenant.clone()));
                }
                self.events.push_back((key, Event::Reported(Some((id, outcome)))))
            }
            Message::Pooled(key, news) => self.on_pooled_news(&key, news),
            Message::Surveyed(pool, finding) => self.on_surveyed(pool, finding),
            Message::Command(command) => command(self),
        }
    }

    /// Ends the connections whose device has failed.
    fn check_attachments(&mut self) {
        for (&key, (_, state)) in &self.connections {
            if let State::Applying(attachment, _) | State::Open(Open { attachment, .. }) = state
                && let Err(error) = attachment.check()
            {
                self.events.push_back((key, Event::End(blame(error))));
            }
        }
    }

    fn volume_mut(&mut self, key: VolumeKey) -> &mut VolumeState {
        self.volumes.get_mut(&key).expect("a volume stays while it is in the catalog or in use")
    }

    fn date(&self) -> Timestamp {
        Timestamp::try_from((self.settings.wall_clock)()).unwrap_or_default()
    }

    fn check_shutdown(&mut self) {
        match self.shutdown.poll(self.now) {
            Some(ShutdownStep::Begin(deadline)) => {
                log::info!("shutting down");
                self.reactor.set_deadline(Source::Shutdown, Some(deadline));
                self.announce_leaving();
                self.dismiss_hosts();
            }
            Some(ShutdownStep::Overdue) => self.end_all_links(),
            None => {}
        }
    }
}
