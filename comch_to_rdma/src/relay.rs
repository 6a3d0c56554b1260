//! The relay's control thread: it routes each event to the connection that it concerns.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

use zcstore_os::Clock;
use zcstore_protocol::control::channel::Answer;
use zcstore_protocol::control::{Fault, Role, Site, Transport};
use zcstore_protocol::limits::MAX_CONNECTIONS;
use zcstore_protocol::{ConnectionId, Incarnation, RelayId};
use zcstore_transport::{ChannelListener, Dialer, Messages, RelayChannel, RelayFabric};
use zcstore_worker::{
    ACCEPT_RETRY, EVENTS_PER_VISIT, Lobby, Pool, Reactor, Stop, Throttle, WorkerStats, Workers,
};

use crate::connection::{Connection, Shared};
use crate::fences::Fences;
use crate::uplink::{News, Rejection, Uplink};

/// How long a relay that is shutting down waits for the target to acknowledge its closes.
const SHUTDOWN_TIME: Duration = Duration::from_millis(1200);

/// How a relay behaves.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Which relay this is, across restarts.
    pub relay: RelayId,
    /// Which run of it.
    pub incarnation: Incarnation,
    /// Where it runs.
    pub site: Site,
    /// What runs its workers.
    pub workers: Workers,
    /// How long a peer may take over a step of set-up, and the target may be silent.
    pub control_timeout: Duration,
    /// Shut down when the first connection that opened a queue has ended.
    pub once: bool,
}

/// A relay's ways to its peers.
pub struct Io {
    /// Where initiators come from.
    pub channel: Box<dyn ChannelListener>,
    /// The way to the target.
    pub dialer: Box<dyn Dialer>,
    /// The fabrics that it may use, in order of preference.
    pub fabrics: Vec<Box<dyn RelayFabric>>,
}

/// What the control thread waits on, in the order that it attends to them. Older connections come
/// first, so that an initiator's close is seen before its next open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Stop,
    Uplink,
    Workers,
    Connection(ConnectionId),
    Listener,
}

/// A running relay.
pub struct Relay {
    settings: Settings,
    reactor: Reactor<Source>,
    stop: Stop,
    /// Set once shutting down: when to stop waiting for the target.
    exit_by: Option<Instant>,
    has_been_ready: bool,
    next_id: ConnectionId,
    awaiting_admission: BTreeSet<ConnectionId>,
    lobby: Lobby<ConnectionId, ()>,
    /// Before the connections, so that workers end before what their queues use is dropped.
    shared: Shared,
    connections: BTreeMap<ConnectionId, Connection>,
    listener: Option<Box<dyn ChannelListener>>,
}

impl Relay {
    /// Starts the workers.
    pub fn new(settings: Settings, io: Io, stop: Stop, now: Instant) -> io::Result<Self> {
        let shared = Shared {
            uplink: Uplink::new(io.dialer, io.fabrics, now),
            workers: Pool::start(&settings.workers, now)?,
            fences: Fences::default(),
            refusals: Throttle::default(),
            // A little less than the initiator's, so that it hears from us who was late.
            patience: settings.control_timeout * 9 / 10,
            now,
        };
        let mut reactor = Reactor::new()?;
        reactor.watch(Source::Stop, Some(stop.event()));
        reactor.watch(Source::Workers, Some(shared.workers.event()));
        reactor.watch(Source::Listener, io.channel.event());
        reactor.revisit(Source::Uplink);
        Ok(Self {
            settings,
            reactor,
            stop,
            exit_by: None,
            has_been_ready: false,
            next_id: ConnectionId(1),
            awaiting_admission: BTreeSet::new(),
            lobby: Lobby::default(),
            shared,
            connections: BTreeMap::new(),
            listener: Some(io.channel),
        })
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
        Ok(self.shared.workers.dismiss())
    }

    /// Whether it has been stopped and has let go of every connection.
    pub fn has_finished(&self) -> bool {
        self.exit_by.is_some() && self.connections.is_empty()
    }

    /// Runs one round of a [stepped](Workers::Stepped) worker. Returns whether it found work.
    pub fn step_worker(&mut self, worker: usize, now: Instant) -> bool {
        self.shared.workers.step(worker, now)
    }

    /// Attends to whatever is due, without waiting.
    pub fn step(
        &mut self,
        now: Instant,
        ready: &mut impl FnMut(Transport),
    ) -> Result<(), Rejection> {
        self.shared.now = now;
        for source in self.reactor.take_due(now) {
            match source {
                Source::Stop => self.mind_stop(),
                Source::Uplink => self.visit_uplink(ready)?,
                Source::Workers => {
                    while let Some((id, task, notice)) = self.shared.workers.next_notice() {
                        self.with(id, |it, shared| it.on_notice(task, notice, shared));
                    }
                }
                Source::Connection(id) => {
                    if self.with(id, Connection::visit) == Some(true) {
                        self.reactor.revisit(source);
                    }
                }
                Source::Listener => self.accept(),
            }
        }
        if self.shared.uplink.has_failed() {
            self.reactor.revisit(Source::Uplink);
        }
        Ok(())
    }

    fn visit_uplink(&mut self, ready: &mut impl FnMut(Transport)) -> Result<(), Rejection> {
        for _ in 0..EVENTS_PER_VISIT {
            let Shared { uplink, now, .. } = &mut self.shared;
            let Some(news) = uplink.poll(&self.settings, &mut self.reactor, *now) else {
                return Ok(());
            };
            match news {
                News::Up(transport) => {
                    if !std::mem::replace(&mut self.has_been_ready, true) {
                        ready(transport);
                    }
                }
                News::Answer(id, answer) => {
                    self.with(id, |it, shared| it.on_answer(answer, shared));
                }
                News::Chatter => {}
                News::Leaving => {
                    self.with_all(|it, shared| it.drain(shutting_down(Role::Target), shared));
                }
                News::Rejected(rejection) if !self.has_been_ready => return Err(rejection),
                News::Rejected(rejection) => {
                    self.with_all(|it, shared| it.lose_target(&rejection.fault(), shared));
                }
                News::Down(fault) => self.with_all(|it, shared| it.lose_target(&fault, shared)),
            }
            for &id in &self.awaiting_admission {
                self.reactor.revisit(Source::Connection(id));
            }
        }
        self.reactor.revisit(Source::Uplink);
        Ok(())
    }

    fn accept(&mut self) {
        let Some(listener) = &mut self.listener else { return };
        let now = self.shared.now;
        let displaced = match listener.accept() {
            Ok(None) => return,
            Ok(Some(channel)) => self.receive(channel),
            Err(error) => match self.lobby.loiterer(now) {
                None => {
                    self.shared.refusals.warn(now, error);
                    return self.reactor.set_deadline(Source::Listener, Some(now + ACCEPT_RETRY));
                }
                loiterer => loiterer,
            },
        };
        self.reactor.revisit(Source::Listener);
        if let Some(id) = displaced {
            let idle = Fault::new(Role::Initiator, "opened no connection, and others are waiting");
            self.with(id, |it, shared| it.abandon(idle, shared));
        }
    }

    /// Starts a connection, and returns the newcomer that has to go for it.
    fn receive(&mut self, mut channel: Box<dyn RelayChannel>) -> Option<ConnectionId> {
        if self.connections.len() >= MAX_CONNECTIONS {
            let reason = format!("has its limit of {MAX_CONNECTIONS} connections");
            // It is turned away whether or not it hears why.
            let _ = channel.send(&Answer::Ended(Fault::new(Role::Relay, reason)));
            return None;
        }
        let id = self.next_id;
        self.next_id.0 += 1;
        self.reactor.watch(Source::Connection(id), channel.event());
        self.connections.insert(id, Connection::new(id, channel, &self.shared));
        self.lobby.enter(id, (), self.shared.now)
    }

    fn mind_stop(&mut self) {
        match self.exit_by {
            None if self.stop.is_requested() => {
                log::info!("shutting down");
                if let Some(listener) = self.listener.take() {
                    self.reactor.forget(Source::Listener, listener.event());
                }
                self.exit_by = Some(self.shared.now + SHUTDOWN_TIME);
                self.reactor.set_deadline(Source::Stop, self.exit_by);
                self.with_all(|it, shared| it.drain(shutting_down(Role::Relay), shared));
            }
            Some(deadline) if self.shared.now >= deadline => {
                self.with_all(|it, shared| it.abandon(shutting_down(Role::Relay), shared));
            }
            _ => {}
        }
    }

    /// Acts on a connection if it is still there, then does what its new phase calls for.
    fn with<T>(
        &mut self,
        id: ConnectionId,
        act: impl FnOnce(&mut Connection, &mut Shared) -> T,
    ) -> Option<T> {
        let connection = self.connections.get_mut(&id)?;
        let result = act(connection, &mut self.shared);
        self.reactor.set_deadline(Source::Connection(id), connection.deadline());
        if connection.awaits_admission() {
            self.awaiting_admission.insert(id);
        } else {
            self.awaiting_admission.remove(&id);
        }
        if !connection.is_newcomer() {
            self.lobby.leave(id);
        }
        if connection.is_over() {
            let connection = self.connections.remove(&id)?;
            self.reactor.forget(Source::Connection(id), connection.channel().event());
            if self.settings.once && connection.has_served() {
                self.stop.request();
            }
            connection.release();
        }
        Some(result)
    }

    fn with_all(&mut self, act: impl Fn(&mut Connection, &mut Shared)) {
        for id in self.connections.keys().copied().collect::<Vec<_>>() {
            self.with(id, &act);
        }
    }
}

fn shutting_down(role: Role) -> Fault {
    Fault::new(role, "is shutting down")
}
