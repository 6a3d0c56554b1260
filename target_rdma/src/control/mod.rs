//! The target's control thread. [`Target`] owns all of its state, and one loop applies each event.
//!
//! | File | Its events |
//! |---|---|
//! | `links.rs` | a relay connects, speaks or is lost |
//! | `opening.rs` | a connection asks for a volume, and is admitted |
//! | `locking.rs` | a volume that other targets share is inspected, locked or lost |
//! | `calls.rs` | regions and queues come and go |
//! | `mapping.rs` | a connection asks where its volume has holes |
//! | `progress.rs` | a worker or a background thread has done its part of that |
//! | `closing.rs` | a connection fails, is fenced and is released |
//! | `reloading.rs` | the catalog is replaced, or a volume grows |
//! | `connections.rs` | an administrator lists connections, or evicts one |
//! | `holding.rs` | a volume's writes are held for a snapshot |

mod calls;
mod closing;
mod connections;
mod holding;
mod links;
mod locking;
mod mapping;
mod opening;
mod progress;
mod reloading;
mod state;

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use zcstore_admin::ConnectionNumber;
use zcstore_control::{
    Background, FairShare, Handle, Mailbox, PendingHandshakes, Reactor, Shutdown, ShutdownStep,
    Throttle,
};
use zcstore_metrics::Registry;
use zcstore_os::Clock;
use zcstore_protocol::control::Role;
use zcstore_transport::{LinkListener, TargetFabric};
use zcstore_worker::{Stop, WorkerPool, WorkerStats};

pub use self::reloading::Reloaded;
use self::state::{
    Connection, ConnectionKey, Handshake, LinkId, Message, RelayLink, Source, VolumeState,
};
use crate::catalog::{Catalog, VolumeKey};
use crate::queue::{HoldId, TargetTask};
use crate::settings::{Io, Settings};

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
    pending: PendingHandshakes<LinkId, IpAddr>,
    links: BTreeMap<LinkId, RelayLink>,
    /// A connection outlives its link until nothing of it can land.
    connections: BTreeMap<ConnectionKey, Connection>,

    fabrics: Vec<Arc<dyn TargetFabric>>,
    catalog: Catalog,
    volumes: BTreeMap<VolumeKey, VolumeState>,
    next_number: ConnectionNumber,
    next_hold: HoldId,
    meters: Registry,
    fair_share: FairShare,
    refusals: Throttle,
}

impl Target {
    /// Starts its threads.
    pub fn new(settings: Settings, io: Io, stop: Stop, now: Instant) -> io::Result<Self> {
        let Io { listener, fabrics, catalog, meters } = io;
        let (workers, mailbox) = (WorkerPool::start(&settings.workers, now)?, Mailbox::new()?);
        let (mut reactor, shutdown) = (Reactor::new()?, Shutdown::new(stop));
        reactor.watch(Source::Shutdown, Some(shutdown.event()));
        reactor.watch(Source::Workers, Some(workers.event()));
        reactor.watch(Source::Mailbox, Some(mailbox.event()));
        for event in fabrics.iter().filter_map(|it| it.failure_event()) {
            reactor.watch(Source::Fabric, Some(event));
        }
        reactor.watch(Source::Listener, listener.event());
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
            links: BTreeMap::new(),
            connections: BTreeMap::new(),
            fabrics,
            catalog: Catalog::default(),
            volumes: BTreeMap::new(),
            next_number: ConnectionNumber(1),
            next_hold: HoldId(0),
            meters,
            fair_share: FairShare::new(Role::Target),
            refusals: Throttle::default(),
        };
        target.install(catalog);
        // What is shared out is what is left once the volumes are open, as they are now.
        target.fair_share = FairShare::new(Role::Target);
        Ok(target)
    }

    /// A way to administer it from other threads.
    pub fn handle(&self) -> Handle<Self> {
        Handle::new(self.mailbox.sender(), Message::Command)
    }

    /// Serves until stopped.
    pub fn run(mut self, clock: &dyn Clock) -> Vec<WorkerStats> {
        while !self.has_finished() {
            self.reactor.sleep(clock);
            self.step(clock.now());
        }
        self.workers.join()
    }

    /// Whether it has been stopped and has fenced every connection. A shared volume whose storage does
    /// not answer is not waited for: its lock is then never released, so its next holder fences it.
    pub fn has_finished(&self) -> bool {
        let is_done = |volume: &VolumeState| match volume.locking {
            None => volume.connections.is_empty(),
            Some(_) => volume.is_at_rest() || self.shutdown.is_overdue(self.now),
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
                        self.on_task_event(key, task, event);
                    }
                }
                Source::Mailbox => {
                    while let Some(message) = self.mailbox.receive() {
                        self.on_message(message);
                    }
                }
                Source::Link(id) => self.read_link(id),
                Source::Map(key) => self.give_up_map(key),
                Source::Listener => self.accept(),
            }
        }
    }

    fn on_message(&mut self, message: Message) {
        match message {
            Message::JobDone(key, outcome) => self.on_job_done(key, outcome),
            Message::ClaimStored(volume) => self.on_claim_stored(volume),
            Message::Shared(volume, event) => self.on_shared_event(volume, event),
            Message::Mapped(volume, key, id, allocation) => {
                self.on_mapped(volume, key, id, allocation)
            }
            Message::Command(command) => command(self),
        }
    }

    fn check_shutdown(&mut self) {
        match self.shutdown.poll(self.now) {
            Some(ShutdownStep::Begin(deadline)) => {
                self.reactor.set_deadline(Source::Shutdown, Some(deadline));
                self.announce_leaving();
            }
            Some(ShutdownStep::Overdue) => self.end_all_links(),
            None => {}
        }
    }
}
