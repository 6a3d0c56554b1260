//! One relay's control link at the target, and the connections that it carries.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use zcstore_os::Event;
use zcstore_protocol::control::link::{Answer, Call, ToRelay, ToTarget};
use zcstore_protocol::control::{Fault, Features, Role, Text};
use zcstore_protocol::limits::MAX_CONNECTIONS;
use zcstore_protocol::{ConnectionId, Incarnation, RelayId, Verdict, Watchdog};
use zcstore_transport::{Error, Link, Messages};
use zcstore_worker::{Notice, TaskId};

use crate::connection::Connection;
use crate::settings::Keyless;
use crate::shared::{LinkId, Shared};
use crate::task::Report;

/// Which relay a link comes from. The address keeps machines cloned from one image, which would
/// share an id, from fencing each other.
pub type Origin = (RelayId, IpAddr);

enum State {
    /// No hello yet, and it must come by then.
    Greeting(Instant),
    /// The same relay's earlier links are being fenced.
    Unwelcomed(Features),
    Serving,
    /// Its connections are being fenced.
    Dead,
}

pub struct RelayLink {
    id: LinkId,
    link: Link,
    state: State,
    origin: Option<Origin>,
    incarnation: Option<Incarnation>,
    watchdog: Watchdog,
    connections: BTreeMap<ConnectionId, Connection>,
}

impl RelayLink {
    pub fn new(id: LinkId, link: Link, shared: &Shared) -> Self {
        let timeout = shared.settings.control_timeout;
        Self {
            id,
            link,
            state: State::Greeting(shared.now + timeout),
            origin: None,
            incarnation: None,
            watchdog: Watchdog::new(timeout, shared.now),
            connections: BTreeMap::new(),
        }
    }

    pub fn origin(&self) -> Option<Origin> {
        self.origin
    }

    /// A relay has one link for each key, and only those of its latest run.
    pub fn replaces(&self, earlier: &Self) -> bool {
        self.origin == earlier.origin
            && (self.incarnation != earlier.incarnation
                || self.link.pipe.key() == earlier.link.pipe.key())
    }

    pub fn awaits_welcome(&self) -> bool {
        matches!(self.state, State::Unwelcomed(_))
    }

    pub fn event(&self) -> Option<Event<'_>> {
        self.link.pipe.event()
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.state {
            State::Greeting(deadline) => Some(deadline),
            State::Unwelcomed(_) | State::Serving => Some(self.watchdog.deadline()),
            State::Dead => None,
        }
    }

    pub fn has_connections(&self) -> bool {
        !self.connections.is_empty()
    }

    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Dead) && !self.has_connections()
    }

    /// Reads one message and minds the time. Returns whether there may be more to read.
    pub fn visit(&mut self, shared: &mut Shared) -> bool {
        if let State::Dead = self.state {
            return false;
        }
        let outcome = match self.read(shared) {
            Ok(true) => return true,
            Ok(false) => self.mind_the_time(shared),
            Err(error @ (Error::Peer(_) | Error::Denied(_))) if self.origin.is_none() => {
                self.part(error, refusal, shared);
                Ok(())
            }
            Err(error) => Err(error),
        };
        outcome.unwrap_or_else(|error| self.end(error, shared));
        false
    }

    fn read(&mut self, shared: &mut Shared) -> Result<bool, Error> {
        let Some(message) = self.link.pipe.receive()? else { return Ok(false) };
        self.watchdog.heard(shared.now);
        match (message, &self.state) {
            (ToTarget::Hello { features, relay, incarnation }, State::Greeting(_)) => {
                self.check_keyless(shared.settings.keyless)?;
                self.origin = Some((relay, self.link.route.peer.ip()));
                self.incarnation = Some(incarnation);
                self.state = State::Unwelcomed(features & Features::NONE);
            }
            (ToTarget::Call(id, call), State::Serving) => self.on_call(id, call, shared),
            (ToTarget::Probe, State::Unwelcomed(_) | State::Serving) => {
                self.send(&ToRelay::Alive, shared);
            }
            (ToTarget::Alive, State::Unwelcomed(_) | State::Serving) => {
                self.watchdog.probe_answered(shared.now);
            }
            _ => return Err(Error::peer("sent a message out of turn")),
        }
        Ok(true)
    }

    fn check_keyless(&self, keyless: Keyless) -> Result<(), Error> {
        match keyless {
            _ if self.link.pipe.key().is_some() => Ok(()),
            Keyless::Nobody => Err(Error::peer("has no key; give it the target's with --psk-file")),
            Keyless::ThisMachine if !self.link.route.is_local() => Err(Error::peer(
                "is on another machine and has no key; give both ends the same --psk-file (see \
                 `zcstore keygen`), or have the target started with --no-auth",
            )),
            Keyless::ThisMachine | Keyless::Anybody => Ok(()),
        }
    }

    fn mind_the_time(&mut self, shared: &mut Shared) -> Result<(), Error> {
        if let State::Greeting(deadline) = self.state {
            let late = || Error::Peer(format!("sent no hello in {:?}", self.watchdog.timeout()));
            return if shared.now < deadline { Ok(()) } else { Err(late()) };
        }
        match self.watchdog.judge(shared.now) {
            Verdict::Wait => Ok(()),
            Verdict::Probe => self.link.pipe.send(&ToRelay::Probe),
            Verdict::Silent => Err(Error::silent(&self.watchdog)),
        }
    }

    /// Call when no link that it replaces is left.
    pub fn welcome(&mut self, shared: &mut Shared) {
        let State::Unwelcomed(features) = self.state else { return };
        let key = self.link.pipe.key().map(|key| format!(" with {key}")).unwrap_or_default();
        log::info!("relay {}: linked{key}", self.link.route.peer);
        self.state = State::Serving;
        let welcome = ToRelay::Welcome {
            features,
            incarnation: shared.settings.incarnation,
            offers: shared.fabrics.iter().map(|fabric| fabric.transport()).collect(),
            site: shared.settings.site,
        };
        self.send(&welcome, shared);
    }

    fn on_call(&mut self, id: ConnectionId, call: Call, shared: &mut Shared) {
        if self.connections.len() >= MAX_CONNECTIONS && !self.connections.contains_key(&id) {
            let excess = format!("opened more than {MAX_CONNECTIONS} connections");
            return self.end(Error::Peer(excess), shared);
        }
        let connection = self.connections.entry(id).or_default();
        let answer = connection.on_call(call, (self.id, id), &self.link, shared);
        self.follow_up(id, answer, shared);
    }

    pub fn on_notice(
        &mut self,
        id: ConnectionId,
        task: TaskId,
        notice: Notice<Report>,
        shared: &mut Shared,
    ) {
        let answer = self.connections.get_mut(&id).and_then(|it| it.on_notice(task, notice));
        self.follow_up(id, answer, shared);
    }

    fn follow_up(&mut self, id: ConnectionId, mut answer: Option<Answer>, shared: &mut Shared) {
        if self.connections.get(&id).is_some_and(Connection::is_over) {
            // The regions go before the acknowledgement does.
            let served = self.connections.remove(&id).is_some_and(|it| it.has_served());
            shared.has_served |= served;
            answer = Some(Answer::Closed);
        }
        if let Some(Answer::Failed(reason, _)) = &answer {
            log::warn!("relay {}: {id} failed: the target {reason}", self.link.route.peer);
        }
        if let Some(answer) = answer {
            self.send(&ToRelay::Answer(id, answer), shared);
        }
    }

    /// Asks the relay to finish and close its connections.
    pub fn announce_leaving(&mut self, shared: &mut Shared) {
        match self.state {
            State::Serving => self.send(&ToRelay::Leaving, shared),
            _ => self.end(Error::Closed, shared),
        }
    }

    fn send(&mut self, message: &ToRelay, shared: &mut Shared) {
        if !matches!(self.state, State::Dead)
            && let Err(error) = self.link.pipe.send(message)
        {
            self.end(error, shared);
        }
    }

    /// Ends the link and fences its connections.
    pub fn end(&mut self, error: Error, shared: &mut Shared) {
        self.part(error, ToRelay::Dropped, shared);
    }

    fn part(&mut self, error: Error, farewell: fn(Fault) -> ToRelay, shared: &mut Shared) {
        if let State::Dead = std::mem::replace(&mut self.state, State::Dead) {
            return;
        }
        let peer = self.link.route.peer;
        if let Error::Closed = error {
            if self.origin.is_some() {
                log::info!("relay {peer}: unlinked");
            }
        } else {
            let fault = error.blame(Role::Target, Role::Relay);
            match self.origin {
                Some(_) => log::warn!("relay {peer}: dropped: {fault}"),
                None => {
                    shared.refusals.warn(shared.now, format_args!("relay {peer}: refused: {fault}"))
                }
            }
            // It is dropped whether or not it hears why.
            let _ = self.link.pipe.send(&farewell(fault));
        }
        self.connections.values_mut().for_each(|connection| connection.close(shared));
        self.connections.retain(|_, connection| !connection.is_over());
    }
}

fn refusal(fault: Fault) -> ToRelay {
    ToRelay::Refused(Text::of(format_args!("refused the link: {fault}")))
}
