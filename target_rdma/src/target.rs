//! The target's control thread: it routes each event to the link that it concerns.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use zcstore_os::Clock;
use zcstore_protocol::limits::MAX_LINKS;
use zcstore_transport::{Error, LinkListener};
use zcstore_worker::{ACCEPT_RETRY, Lobby, Pool, Reactor, Stop, Throttle, WorkerStats};

use crate::link::{Origin, RelayLink};
use crate::settings::{Io, Settings};
use crate::shared::{LinkId, Shared};

/// How long a target that is shutting down waits for its relays to drain and close.
const SHUTDOWN_TIME: Duration = Duration::from_millis(1200);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Stop,
    Workers,
    Link(LinkId),
    Listener,
}

/// A running target.
pub struct Target {
    reactor: Reactor<Source>,
    stop: Stop,
    /// Set once shutting down: when to stop waiting for the relays.
    exit_by: Option<Instant>,
    next_id: LinkId,
    shared: Shared,
    links: BTreeMap<LinkId, RelayLink>,
    lobby: Lobby<LinkId, IpAddr>,
    listener: Option<Box<dyn LinkListener>>,
}

impl Target {
    /// Starts the workers.
    pub fn new(settings: Settings, io: Io, stop: Stop, now: Instant) -> io::Result<Self> {
        let Io { listener, fabrics, catalog } = io;
        let workers = Pool::start(&settings.workers, now)?;
        let mut reactor = Reactor::new()?;
        reactor.watch(Source::Stop, Some(stop.event()));
        reactor.watch(Source::Workers, Some(workers.event()));
        reactor.watch(Source::Listener, listener.event());
        Ok(Self {
            reactor,
            stop,
            exit_by: None,
            next_id: LinkId(0),
            shared: Shared {
                workers,
                fabrics,
                catalog,
                settings,
                has_served: false,
                refusals: Throttle::default(),
                now,
            },
            links: BTreeMap::new(),
            lobby: Lobby::default(),
            listener: Some(listener),
        })
    }

    /// Serves until stopped.
    pub fn run(mut self, clock: &dyn Clock) -> Vec<WorkerStats> {
        while !self.has_finished() {
            self.reactor.sleep(clock);
            self.step(clock.now());
        }
        self.shared.workers.dismiss()
    }

    /// Whether it has been stopped and has fenced every connection.
    pub fn has_finished(&self) -> bool {
        self.exit_by.is_some() && !self.links.values().any(RelayLink::has_connections)
    }

    /// Runs one round of a [stepped](zcstore_worker::Workers::Stepped) worker. Returns whether it found work.
    pub fn step_worker(&mut self, worker: usize, now: Instant) -> bool {
        self.shared.workers.step(worker, now)
    }

    /// Attends to whatever is due, without waiting.
    pub fn step(&mut self, now: Instant) {
        self.shared.now = now;
        for source in self.reactor.take_due(now) {
            match source {
                Source::Stop => self.mind_stop(),
                Source::Workers => {
                    while let Some(((link, id), task, notice)) = self.shared.workers.next_notice() {
                        self.with(link, |link, shared| link.on_notice(id, task, notice, shared));
                    }
                }
                Source::Link(id) => {
                    if self.with(id, RelayLink::visit) == Some(true) {
                        self.reactor.revisit(source);
                    }
                }
                Source::Listener => self.accept(),
            }
        }
        if self.shared.settings.once && std::mem::take(&mut self.shared.has_served) {
            self.stop.request();
        }
    }

    fn accept(&mut self) {
        let Some(listener) = &mut self.listener else { return };
        let now = self.shared.now;
        let displaced = match listener.accept() {
            Ok(None) => return,
            Ok(Some(link)) => {
                let id = self.next_id;
                self.next_id.0 += 1;
                self.reactor.watch(Source::Link(id), link.pipe.event());
                let displaced = self.lobby.enter(id, link.route.peer.ip(), now);
                self.links.insert(id, RelayLink::new(id, link, &self.shared));
                displaced
            }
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
            let idle = Error::peer("sent no hello, and others are waiting");
            self.with(id, |link, shared| link.end(idle, shared));
        }
    }

    fn mind_stop(&mut self) {
        let links: Vec<_> = self.links.keys().copied().collect();
        match self.exit_by {
            None if self.stop.is_requested() => {
                log::info!("shutting down");
                if let Some(listener) = self.listener.take() {
                    self.reactor.forget(Source::Listener, listener.event());
                }
                self.exit_by = Some(self.shared.now + SHUTDOWN_TIME);
                self.reactor.set_deadline(Source::Stop, self.exit_by);
                links.into_iter().for_each(|id| _ = self.with(id, RelayLink::announce_leaving));
            }
            Some(deadline) if self.shared.now >= deadline => {
                let late = || Error::peer("did not close its connections in time");
                links
                    .into_iter()
                    .for_each(|id| _ = self.with(id, |it, shared| it.end(late(), shared)));
            }
            _ => {}
        }
    }

    /// Acts on a link if it is still there, then does what its new state calls for.
    fn with<T>(
        &mut self,
        id: LinkId,
        act: impl FnOnce(&mut RelayLink, &mut Shared) -> T,
    ) -> Option<T> {
        let link = self.links.get_mut(&id)?;
        let was_known = link.origin().is_some();
        let result = act(link, &mut self.shared);
        let (origin, is_over) = (link.origin(), link.is_over());
        self.reactor.set_deadline(Source::Link(id), link.deadline());
        if is_over || origin.is_some() {
            self.lobby.leave(id);
        }
        if is_over {
            self.reactor.forget(Source::Link(id), link.event());
            self.links.remove(&id);
        }
        if let Some(origin) = origin.filter(|_| is_over || !was_known) {
            self.settle(origin);
        }
        Some(result)
    }

    /// Welcomes a relay's new links, each once those that it replaces have been fenced.
    fn settle(&mut self, origin: Origin) {
        let is_new = |link: &RelayLink| link.origin() == Some(origin) && link.awaits_welcome();
        let new: Vec<_> =
            self.links.iter().filter(|(_, it)| is_new(it)).map(|(&id, _)| id).collect();
        for id in new {
            let Some(link) = self.links.get(&id).filter(|it| is_new(it)) else { continue };
            let rivals = self.links.iter().filter(|&(&other, it)| other != id && link.replaces(it));
            // A hello that was held up must not end a link that was made after it.
            let losers: Vec<_> = rivals.map(|(&other, _)| other.min(id)).collect();
            if losers.is_empty() && self.links.len() - self.lobby.seated() > MAX_LINKS {
                let full = Error::local(format_args!("has its limit of {MAX_LINKS} links"));
                self.with(id, |link, shared| link.end(full, shared));
            } else if losers.is_empty() {
                self.with(id, RelayLink::welcome);
            }
            for loser in losers {
                self.with(loser, |link, shared| link.end(Error::peer("has linked anew"), shared));
            }
        }
    }
}
