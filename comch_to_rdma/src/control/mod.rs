//! The relay's control thread. [`Relay`] owns all of its state, and one loop applies each event.
//!
//! | File | Its events |
//! |---|---|
//! | `channels.rs` | an initiator connects, speaks, or is late |
//! | `links.rs` | the target is reached, answers, or is lost |
//! | `opening.rs` | a connection asks for a volume, and gets it |
//! | `paths.rs` | one of several targets is chosen for it |
//! | `calls.rs` | the initiator makes a call |
//! | `progress.rs` | the target, a worker or a background thread has done its part of one |
//! | `closing.rs` | a connection fails, is fenced and is released |
//! | `reloading.rs` | channels and keys come, change and go |
//! | `connections.rs` | an administrator lists connections |

mod calls;
mod channels;
mod closing;
mod connections;
mod links;
mod opening;
mod paths;
mod progress;
mod reloading;
mod state;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use zcstore_control::{
    Background, FairShare, Handle, Mailbox, PendingHandshakes, Reactor, Shutdown, ShutdownStep,
    Throttle,
};
use zcstore_metrics::Registry;
use zcstore_os::Clock;
use zcstore_protocol::control::{BootId, ClientId, Fault, Role, Transport};
use zcstore_protocol::{ConnectionId, KeyName};
use zcstore_transport::RelayFabric;
use zcstore_worker::{Stop, TaskEvent, WorkerPool, WorkerStats};

use self::state::{Connection, Message, Source, Tenant, TenantId, UplinkId};
use crate::queue::{RelayTask, Report};
use crate::search::TargetId;
use crate::settings::{Io, Settings};
use crate::uplink::{Rejection, Uplink};

/// A running relay.
pub struct Relay {
    settings: Settings,
    now: Instant,
    reactor: Reactor<Source>,
    shutdown: Shutdown,
    /// Before the connections, so that workers end before what their queues use is dropped.
    workers: WorkerPool<RelayTask, ConnectionId>,
    background: Background<Message>,
    mailbox: Mailbox<Message>,

    /// In order of preference.
    fabrics: Vec<Arc<dyn RelayFabric>>,
    /// With their addresses, in order of preference.
    targets: Vec<(TargetId, String)>,
    /// Every target that there has been, so that one which returns has its links back.
    target_ids: BTreeMap<String, TargetId>,
    uplinks: BTreeMap<UplinkId, Uplink>,
    /// Those whose target or key has been removed. They stay until their connections have ended.
    retired_uplinks: BTreeSet<UplinkId>,
    /// The keys that no target has welcomed yet, while the relay starts.
    unwelcomed: BTreeSet<Option<KeyName>>,
    /// The transport to announce once there are none of those.
    unannounced: Option<Transport>,

    next_id: ConnectionId,
    connections: BTreeMap<ConnectionId, Connection>,
    pending: PendingHandshakes<ConnectionId, TenantId>,
    /// The connections that are `Waiting`, and whether any of them may be able to go on.
    waiting: BTreeSet<ConnectionId>,
    must_review_waiting: bool,
    /// Each client's connections. Clones of one machine differ only in their boot.
    clients: BTreeSet<(TenantId, (ClientId, BootId), ConnectionId)>,

    tenants: BTreeMap<TenantId, Tenant>,
    /// Those whose channel has been removed. They too stay until their connections have ended.
    retired_tenants: BTreeSet<TenantId>,
    next_tenant: TenantId,
    meters: Option<Registry>,
    fair_share: FairShare,
    refusals: Throttle,
}

impl Relay {
    /// Starts its threads.
    pub fn new(settings: Settings, io: Io, stop: Stop, now: Instant) -> io::Result<Self> {
        let Io { channels, fabrics, meters } = io;
        let (workers, mailbox) = (WorkerPool::start(&settings.workers, now)?, Mailbox::new()?);
        let (mut reactor, shutdown) = (Reactor::new()?, Shutdown::new(stop));
        reactor.watch(Source::Shutdown, Some(shutdown.event()));
        reactor.watch(Source::Workers, Some(workers.event()));
        reactor.watch(Source::Mailbox, Some(mailbox.event()));
        for event in fabrics.iter().filter_map(|it| it.failure_event()) {
            reactor.watch(Source::Fabric, Some(event));
        }
        let unwelcomed = channels.channels.values().map(|it| it.key).collect();
        let mut relay = Self {
            background: Background::start(&settings.workers, mailbox.sender())?,
            settings,
            now,
            reactor,
            shutdown,
            workers,
            mailbox,
            fabrics,
            targets: Vec::new(),
            target_ids: BTreeMap::new(),
            uplinks: BTreeMap::new(),
            retired_uplinks: BTreeSet::new(),
            unwelcomed,
            unannounced: None,
            next_id: ConnectionId(1),
            connections: BTreeMap::new(),
            pending: PendingHandshakes::default(),
            waiting: BTreeSet::new(),
            must_review_waiting: false,
            clients: BTreeSet::new(),
            tenants: BTreeMap::new(),
            retired_tenants: BTreeSet::new(),
            next_tenant: TenantId(0),
            meters,
            fair_share: FairShare::new(Role::Relay),
            refusals: Throttle::default(),
        };
        relay.reload(channels);
        // What is shared out is what is left once the channels are open, as they are now.
        relay.fair_share = FairShare::new(Role::Relay);
        Ok(relay)
    }

    /// A way to administer it from other threads.
    pub(crate) fn handle(&self) -> Handle<Self> {
        Handle::new(self.mailbox.sender(), Message::Command)
    }

    /// Serves until stopped. Calls `ready` when the target has first been reached; fails only if
    /// that first target will not do.
    pub fn run(
        mut self,
        clock: &dyn Clock,
        mut ready: impl FnMut(Transport),
    ) -> Result<Vec<WorkerStats>, Rejection> {
        while !self.has_finished() {
            self.reactor.sleep(clock);
            self.step(clock.now(), &mut ready)?;
        }
        Ok(self.workers.join())
    }

    /// Whether it has been stopped and has let go of every connection.
    pub fn has_finished(&self) -> bool {
        self.shutdown.has_begun() && self.connections.is_empty()
    }

    /// Runs one round of a [stepped](zcstore_worker::Workers::Stepped) worker. Returns whether it
    /// found work.
    pub fn step_worker(&mut self, worker: usize, now: Instant) -> bool {
        self.workers.step(worker, now)
    }

    /// Runs one background job of a stepped relay.
    pub fn step_background(&mut self) {
        self.background.step();
    }

    /// Applies every event that is due, without waiting.
    pub fn step(
        &mut self,
        now: Instant,
        ready: &mut impl FnMut(Transport),
    ) -> Result<(), Rejection> {
        self.now = now;
        for source in self.reactor.take_due(now) {
            match source {
                Source::Shutdown => self.check_shutdown(),
                Source::Fabric => self.check_attachments(),
                Source::Uplink(id) => self.read_uplink(id)?,
                Source::Workers => {
                    while let Some((id, task, event)) = self.workers.next_event() {
                        // A target says why it ends a connection before it closes its queues.
                        if let (TaskEvent::Report(Report::Failed(_)), Some(via)) =
                            (&event, self.uplink_of(id))
                        {
                            self.read_uplink(via)?;
                        }
                        self.on_task_event(id, task, event);
                    }
                }
                Source::Mailbox => {
                    while let Some(message) = self.mailbox.receive() {
                        match message {
                            Message::JobDone(id, outcome) => self.on_job_done(id, outcome),
                            Message::ChannelClosed(tenant) => self.on_channel_closed(tenant),
                            Message::Command(command) => command(self),
                        }
                    }
                }
                Source::Connection(id) => self.read_channel(id),
                Source::Channel(tenant) => self.accept(tenant),
            }
        }
        self.review_waiting();
        self.remove_retired();
        self.unannounced.take_if(|_| self.unwelcomed.is_empty()).into_iter().for_each(ready);
        Ok(())
    }

    fn check_shutdown(&mut self) {
        let why = Fault::shutting_down(Role::Relay);
        match self.shutdown.poll(self.now) {
            Some(ShutdownStep::Begin(deadline)) => {
                self.reactor.set_deadline(Source::Shutdown, Some(deadline));
                self.stop_listening();
                self.for_connections(None, |relay, id| relay.drain(id, &why));
            }
            Some(ShutdownStep::Overdue) => {
                self.for_connections(None, |relay, id| relay.abandon(id, &why))
            }
            None => {}
        }
    }

    /// Acts on the connections of one link, or of all.
    fn for_connections(&mut self, via: Option<UplinkId>, act: impl Fn(&mut Self, ConnectionId)) {
        let chosen =
            self.connections.keys().filter(|&&id| via.is_none() || via == self.uplink_of(id));
        for id in chosen.copied().collect::<Vec<_>>() {
            act(self, id);
            self.advance(id);
        }
    }

    fn uplink_of(&self, id: ConnectionId) -> Option<UplinkId> {
        Some(self.connections.get(&id)?.uplink)
    }

    /// How long a step of set-up may take: a little less than the initiator waits, so that it
    /// hears from us who was late.
    fn step_timeout(&self) -> Duration {
        self.settings.control_timeout * 9 / 10
    }
}
