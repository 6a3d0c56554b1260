//! The relay's control thread: it routes each event to the connection that it concerns.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

use zcstore_os::Clock;
use zcstore_protocol::ConnectionId;
use zcstore_protocol::control::channel::Answer;
use zcstore_protocol::control::{Fault, Role, Transport};
use zcstore_protocol::limits::MAX_CONNECTIONS;
use zcstore_transport::{Messages, RelayChannel};
use zcstore_worker::{ACCEPT_RETRY, Lobby, Pool, Reactor, Stop, Throttle, WorkerStats};

use crate::connection::Connection;
use crate::fences::Fences;
use crate::settings::{Channel, Io, Settings};
use crate::shared::Shared;
use crate::uplink::{News, Rejection, Uplink, UplinkId};

/// How long a relay that is shutting down waits for the target to acknowledge its closes.
const SHUTDOWN_TIME: Duration = Duration::from_millis(1200);

/// How much one link may bring up before the other sources get their turn.
const NEWS_PER_VISIT: usize = 64;

/// What the control thread waits on, in the order that it attends to them. Older connections come
/// first, so that an initiator's close is seen before its next open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Stop,
    Uplink(UplinkId),
    Workers,
    Connection(ConnectionId),
    Channel(usize),
}

/// A running relay.
pub struct Relay {
    settings: Settings,
    reactor: Reactor<Source>,
    stop: Stop,
    /// Set once shutting down: when to stop waiting for the target.
    exit_by: Option<Instant>,
    /// The links that the target has yet to welcome for the first time.
    unwelcomed: BTreeSet<UplinkId>,
    next_id: ConnectionId,
    awaiting_admission: BTreeSet<ConnectionId>,
    lobby: Lobby<ConnectionId, usize>,
    /// Before the connections, so that workers end before what their queues use is dropped.
    shared: Shared,
    connections: BTreeMap<ConnectionId, Connection>,
    channels: Vec<Channel>,
}

impl Relay {
    /// Starts the workers.
    pub fn new(settings: Settings, io: Io, stop: Stop, now: Instant) -> io::Result<Self> {
        let Io { channels, dialers, fabrics, meters } = io;
        let unwelcomed: BTreeSet<_> = (0..dialers.len()).map(UplinkId).collect();
        let shared = Shared {
            uplinks: unwelcomed
                .iter()
                .zip(dialers)
                .map(|(&id, it)| Uplink::new(id, it, now))
                .collect(),
            broken_uplinks: BTreeSet::new(),
            fabrics,
            meters,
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
        for (index, channel) in channels.iter().enumerate() {
            reactor.watch(Source::Channel(index), channel.listener.event());
        }
        unwelcomed.iter().for_each(|&id| reactor.revisit(Source::Uplink(id)));
        Ok(Self {
            settings,
            reactor,
            stop,
            exit_by: None,
            unwelcomed,
            next_id: ConnectionId(1),
            awaiting_admission: BTreeSet::new(),
            lobby: Lobby::default(),
            shared,
            connections: BTreeMap::new(),
            channels,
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

    /// Runs one round of a [stepped](zcstore_worker::Workers::Stepped) worker. Returns whether it found work.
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
                Source::Uplink(id) => self.visit_uplink(id, ready)?,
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
                Source::Channel(index) => self.accept(index),
            }
        }
        while let Some(id) = self.shared.broken_uplinks.pop_first() {
            self.reactor.revisit(Source::Uplink(id));
        }
        Ok(())
    }

    fn visit_uplink(
        &mut self,
        via: UplinkId,
        ready: &mut impl FnMut(Transport),
    ) -> Result<(), Rejection> {
        for turn in 0..NEWS_PER_VISIT {
            let Shared { uplinks, fabrics, now, .. } = &mut self.shared;
            let Some(news) = uplinks[via.0].poll(&self.settings, fabrics, &mut self.reactor, *now)
            else {
                return Ok(());
            };
            self.on_news(via, news, ready)?;
            if turn == 0 {
                self.awaiting_admission
                    .iter()
                    .for_each(|&id| self.reactor.revisit(Source::Connection(id)));
            }
        }
        self.reactor.revisit(Source::Uplink(via));
        Ok(())
    }

    fn on_news(
        &mut self,
        via: UplinkId,
        news: News,
        ready: &mut impl FnMut(Transport),
    ) -> Result<(), Rejection> {
        match news {
            News::Up(transport) => {
                self.shared.note_link_answered(via);
                if self.unwelcomed.remove(&via) && self.unwelcomed.is_empty() {
                    ready(transport);
                }
            }
            News::Answer(id, answer) => {
                self.with(id, |it, shared| (it.via == via).then(|| it.on_answer(answer, shared)));
            }
            News::Chatter => {}
            News::Leaving => {
                self.with_all(Some(via), |it, shared| it.drain(shutting_down(Role::Target), shared))
            }
            News::Rejected(rejection) if self.unwelcomed.contains(&via) => return Err(rejection),
            News::Rejected(rejection) => {
                self.shared.note_link_answered(via);
                self.with_all(Some(via), |it, shared| it.lose_target(&rejection.fault(), shared));
            }
            News::Down(fault) => {
                self.with_all(Some(via), |it, shared| it.lose_target(&fault, shared))
            }
        }
        Ok(())
    }

    fn accept(&mut self, index: usize) {
        let Some(Channel { listener, .. }) = self.channels.get_mut(index) else { return };
        let (source, now) = (Source::Channel(index), self.shared.now);
        let displaced = match listener.accept() {
            Ok(None) => return,
            Ok(Some(channel)) => self.receive(index, channel),
            Err(error) => match self.lobby.loiterer(now) {
                None => {
                    self.shared.refusals.warn(now, error);
                    return self.reactor.set_deadline(source, Some(now + ACCEPT_RETRY));
                }
                loiterer => loiterer,
            },
        };
        self.reactor.revisit(source);
        if let Some(id) = displaced {
            let idle = Fault::new(
                Role::Initiator,
                zcstore_protocol::control::Cause::Unknown,
                "opened no connection, and others are waiting",
            );
            self.with(id, |it, shared| it.abandon(idle, shared));
        }
    }

    /// Starts a connection, and returns the newcomer that has to go for it.
    fn receive(
        &mut self,
        index: usize,
        mut channel: Box<dyn RelayChannel>,
    ) -> Option<ConnectionId> {
        if self.connections.len() >= MAX_CONNECTIONS {
            let reason = format!("has its limit of {MAX_CONNECTIONS} connections");
            // It is turned away whether or not it hears why.
            let _ = channel.send(&Answer::Ended(Fault::new(
                Role::Relay,
                zcstore_protocol::control::Cause::Unknown,
                reason,
            )));
            return None;
        }
        let id = self.next_id;
        self.next_id.0 += 1;
        self.reactor.watch(Source::Connection(id), channel.event());
        let Channel { tenant, dialer, .. } = &self.channels[index];
        self.connections.insert(
            id,
            Connection::new(id, tenant.clone(), UplinkId(*dialer), channel, &self.shared),
        );
        self.lobby.enter(id, index, self.shared.now)
    }

    fn mind_stop(&mut self) {
        match self.exit_by {
            None if self.stop.is_requested() => {
                log::info!("shutting down");
                for (index, channel) in self.channels.drain(..).enumerate() {
                    self.reactor.forget(Source::Channel(index), channel.listener.event());
                }
                self.exit_by = Some(self.shared.now + SHUTDOWN_TIME);
                self.reactor.set_deadline(Source::Stop, self.exit_by);
                self.with_all(None, |it, shared| it.drain(shutting_down(Role::Relay), shared));
            }
            Some(deadline) if self.shared.now >= deadline => {
                self.with_all(None, |it, shared| it.abandon(shutting_down(Role::Relay), shared));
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

    /// Acts on the connections of one link, or of all.
    fn with_all(&mut self, via: Option<UplinkId>, act: impl Fn(&mut Connection, &mut Shared)) {
        let chosen = self.connections.iter().filter(|(_, it)| via.is_none_or(|via| via == it.via));
        for id in chosen.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.with(id, &act);
        }
    }
}

fn shutting_down(role: Role) -> Fault {
    Fault::new(role, zcstore_protocol::control::Cause::ShuttingDown, "is shutting down")
}
