//! The relay's control thread. [`Relay`] owns all of its state, and one loop takes each event to
//! the connection that it concerns.
//!
//! | File | Its events |
//! |---|---|
//! | `channels.rs` | an initiator connects, speaks, or has gone |
//! | `links.rs` | a target is reached, answers, or is lost |
//! | `reloading.rs` | channels and keys come, change and go |

mod channels;
mod links;
mod reloading;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Instant;

use zcstore_control::{
    Background, Command, ConnectionInfo, FairShare, Handle, Mailbox, PendingHandshakes, Reactor,
    Shutdown, ShutdownStep, Throttle,
};
use zcstore_os::Clock;
use zcstore_protocol::control::{Fault, Role, Transport};
use zcstore_protocol::{ConnectionId, KeyName};
use zcstore_worker::{Stop, TaskEvent, WorkerPool, WorkerStats};

pub use self::reloading::Reloaded;
use crate::connection::{Connection, Done, Ending, Event, Shared, TenantId};
use crate::queue::Report;
use crate::settings::{Io, Settings};
use crate::upstream::{LinkLog, LinkTerms, Rejection, UplinkId, Uplinks};

/// What the control thread waits on, in the order that it attends to them. Older connections come
/// first, so that an initiator's close is seen before its next open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Shutdown,
    Uplink(UplinkId),
    Workers,
    Background,
    Administrator,
    /// The failure of a fabric's device.
    Fabric,
    Connection(ConnectionId),
    Channel(TenantId),
}

impl From<UplinkId> for Source {
    fn from(via: UplinkId) -> Self {
        Self::Uplink(via)
    }
}

/// A running relay.
pub struct Relay {
    reactor: Reactor<Source>,
    shutdown: Shutdown,
    once: bool,
    /// Before the connections, so that workers end before what their queues use is dropped.
    shared: Shared,
    results: Mailbox<Done>,
    commands: Mailbox<Command<Self>>,

    /// The keys that no target has welcomed or rejected yet, while the relay starts.
    unwelcomed: BTreeSet<Option<KeyName>>,
    /// The transport to announce once there are none of those.
    unannounced: Option<Transport>,

    next_id: ConnectionId,
    connections: BTreeMap<ConnectionId, Connection>,
    pending: PendingHandshakes<ConnectionId, TenantId>,
    /// The connections that [wait](Connection::is_waiting), and whether any may be able to go on.
    waiting: BTreeSet<ConnectionId>,
    must_poll_waiting: bool,

    last_tenant: TenantId,
    /// Those whose channel has been removed. They stay until their connections have ended.
    retired_tenants: BTreeSet<TenantId>,
}

impl Relay {
    /// Starts its threads.
    pub fn new(settings: Settings, io: Io, stop: Stop, now: Instant) -> io::Result<Self> {
        let Settings { relay, incarnation, site, secrecy, workers, control_timeout, once } =
            settings;
        let Io { channels, fabrics, meters } = io;
        let (pool, results, commands) =
            (WorkerPool::start(&workers, now)?, Mailbox::new()?, Mailbox::new()?);
        let (mut reactor, shutdown) = (Reactor::new()?, Shutdown::new(stop));
        reactor.watch(Source::Shutdown, Some(shutdown.event()));
        reactor.watch(Source::Workers, Some(pool.event()));
        reactor.watch(Source::Background, Some(results.event()));
        reactor.watch(Source::Administrator, Some(commands.event()));
        for event in fabrics.iter().filter_map(|fabric| fabric.failure_event()) {
            reactor.watch(Source::Fabric, Some(event));
        }
        let terms = LinkTerms {
            relay,
            incarnation,
            site,
            secrecy,
            timeout: control_timeout,
            fabrics,
            log: LinkLog::RELAY,
        };
        let shared = Shared {
            now,
            // A little less than the initiator waits, so that it hears from us who was late.
            step_timeout: control_timeout * 9 / 10,
            workers: pool,
            background: Background::start(&workers, results.sender())?,
            uplinks: Uplinks::new(terms),
            tenants: BTreeMap::new(),
            clients: Default::default(),
            fair_share: FairShare::new(Role::Relay),
            meters,
            warnings: Throttle::default(),
        };
        let mut relay = Self {
            reactor,
            shutdown,
            once,
            shared,
            results,
            commands,
            unwelcomed: channels.channels.values().map(|channel| channel.key).collect(),
            unannounced: None,
            next_id: ConnectionId(1),
            connections: BTreeMap::new(),
            pending: PendingHandshakes::default(),
            waiting: BTreeSet::new(),
            must_poll_waiting: false,
            last_tenant: TenantId(0),
            retired_tenants: BTreeSet::new(),
        };
        relay.reload(channels);
        // What is shared out is what is left once the channels are open, as they are now.
        relay.shared.fair_share = FairShare::new(Role::Relay);
        relay.settle();
        Ok(relay)
    }

    /// A way to administer it from other threads.
    pub fn handle(&self) -> Handle<Self> {
        Handle::new(self.commands.sender(), |command| command)
    }

    /// The connections that have a volume, oldest first.
    pub fn connections(&self) -> Vec<ConnectionInfo> {
        self.connections
            .values()
            .filter_map(|connection| connection.describe(&self.shared))
            .collect()
    }

    /// Serves until stopped. Calls `ready` when the target has first been reached; fails only if
    /// that first target will not do with any key.
    pub fn run(
        mut self,
        clock: &dyn Clock,
        mut ready: impl FnMut(Transport),
    ) -> Result<Vec<WorkerStats>, Rejection> {
        while !self.has_finished() {
            self.reactor.sleep(clock);
            self.step(clock.now(), &mut ready)?;
        }
        Ok(self.shared.workers.join())
    }

    /// Serves a direct client until stopped. A target's rejection is told to the connections.
    pub(crate) fn run_for_client(mut self, clock: &dyn Clock) {
        // The client has done its own waiting by the time it stops this, and may have to exit.
        self.shutdown.set_timeout(std::time::Duration::from_millis(100));
        self.unwelcomed.clear();
        self.shared.uplinks.log_for_client();
        let _ = self.run(clock, drop);
    }

    /// Whether it has been stopped and has let go of every connection.
    pub fn has_finished(&self) -> bool {
        self.shutdown.has_begun() && self.connections.is_empty()
    }

    /// Runs one round of a [stepped](zcstore_worker::Workers::Stepped) worker. Returns whether it
    /// found work.
    pub fn step_worker(&mut self, worker: usize, now: Instant) -> bool {
        self.shared.workers.step(worker, now)
    }

    /// Runs one background job of a stepped relay.
    pub fn step_background(&mut self) {
        self.shared.background.step();
    }

    /// Applies every event that is due, without waiting.
    pub fn step(
        &mut self,
        now: Instant,
        ready: &mut impl FnMut(Transport),
    ) -> Result<(), Rejection> {
        self.shared.now = now;
        for source in self.reactor.take_due(now) {
            match source {
                Source::Shutdown => self.check_shutdown(),
                Source::Uplink(via) => self.read_uplink(via)?,
                Source::Workers => self.read_workers()?,
                Source::Background => {
                    while let Some(done) = self.results.receive() {
                        match done {
                            Done::Job(id, outcome) => self.deliver(id, Event::Background(outcome)),
                            Done::ChannelClosed(tenant) => self.on_channel_closed(tenant),
                        }
                    }
                }
                Source::Administrator => {
                    while let Some(command) = self.commands.receive() {
                        command(self);
                    }
                }
                Source::Fabric => self.broadcast(|_, _| Some(Event::DeviceFailed)),
                Source::Connection(id) => self.read_channel(id),
                Source::Channel(tenant) => self.accept(tenant),
            }
        }
        self.settle();
        if let Some(transport) = self.unannounced.take_if(|_| self.unwelcomed.is_empty()) {
            ready(transport);
        }
        Ok(())
    }

    /// Gives a connection an event, unless that has crossed the connection's end.
    fn deliver(&mut self, id: ConnectionId, event: Event) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.handle(event, &mut self.shared);
        self.reactor.set_deadline(Source::Connection(id), connection.next_visit(self.shared.now));
        if !connection.is_greeting() {
            self.pending.remove(id);
        }
        match connection.is_waiting() {
            true => self.waiting.insert(id),
            false => self.waiting.remove(&id),
        };
        if connection.has_finished() {
            self.forget(id);
        }
        while let Some(older) = self.shared.clients.superseded.pop_front() {
            self.deliver(older, Event::End(Ending::Supersede));
        }
    }

    /// Gives each connection the event that `event_for` has for it.
    fn broadcast(&mut self, mut event_for: impl FnMut(&Connection, &Shared) -> Option<Event>) {
        let event = |(&id, connection)| Some((id, event_for(connection, &self.shared)?));
        for (id, event) in self.connections.iter().filter_map(event).collect::<Vec<_>>() {
            self.deliver(id, event);
        }
    }

    /// Does what the last events have left to do, before the thread sleeps.
    fn settle(&mut self) {
        while std::mem::take(&mut self.must_poll_waiting) {
            for id in self.waiting.clone() {
                self.deliver(id, Event::Poll);
            }
        }
        self.remove_retired_tenants();
        self.shared.uplinks.settle(&mut self.reactor, |via| {
            self.connections.values().any(|connection| connection.uplink() == Some(via))
        });
    }

    fn read_workers(&mut self) -> Result<(), Rejection> {
        while let Some((id, task, event)) = self.shared.workers.next_event() {
            // A target says why it ends a connection before it closes its queues.
            if let TaskEvent::Report(Report::Failed(_)) = event
                && let Some(via) = self.connections.get(&id).and_then(Connection::uplink)
            {
                self.read_uplink(via)?;
            }
            self.deliver(id, Event::Worker(task, event));
        }
        Ok(())
    }

    fn check_shutdown(&mut self) {
        let ending = match self.shutdown.poll(self.shared.now) {
            Some(ShutdownStep::Begin(deadline)) => {
                self.reactor.set_deadline(Source::Shutdown, Some(deadline));
                if self.stop_listening() {
                    log::info!("shutting down");
                }
                Ending::Drain
            }
            Some(ShutdownStep::Overdue) => Ending::Abandon,
            None => return,
        };
        self.broadcast(|_, _| Some(Event::End(ending(Fault::shutting_down(Role::Relay)))));
    }
}
