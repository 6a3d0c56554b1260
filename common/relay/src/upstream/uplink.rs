//! One control link: dialing, greeting, choosing the fabric, and dialing again.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use log::Level;
use zcstore_control::{ControlLink, Reactor};
use zcstore_os::Doing;
use zcstore_protocol::control::link::{Answer, Call, ToRelay, ToTarget};
use zcstore_protocol::control::{
    Cause, Fault, Features, Role, Secrecy, Site, Text, Transport, Transports,
};
use zcstore_protocol::{ConnectionId, Incarnation, RelayId};
use zcstore_transport::{Dialer, Error, RelayFabric, Route};

use super::pauses::PauseDetector;

const REDIAL_INTERVAL: Duration = Duration::from_millis(100);
/// A target that will not do stays so until somebody changes its flags or upgrades it.
const REDIAL_AFTER_REJECTION: Duration = Duration::from_secs(1);
const DIAL_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// How long a new link may take before other targets are used without it.
const START_TIME: Duration = Duration::from_millis(500);

/// What is the same for every link.
pub struct LinkTerms {
    pub relay: RelayId,
    pub incarnation: Incarnation,
    pub site: Site,
    pub secrecy: Secrecy,
    /// How long a target may be silent.
    pub timeout: Duration,
    /// In order of preference.
    pub fabrics: Vec<Arc<dyn RelayFabric>>,
    pub log: LinkLog,
}

/// The levels at which a link's news is logged.
#[derive(Clone, Copy)]
pub struct LinkLog {
    up: Level,
    unreachable: Level,
    /// It was lost or rejected.
    ended: Level,
}

impl LinkLog {
    pub const RELAY: Self = Self { up: Level::Info, unreachable: Level::Warn, ended: Level::Warn };

    /// A direct client hears from its connection what becomes of the link that it uses.
    pub fn of_client(targets: usize) -> Self {
        match targets {
            1 => Self { up: Level::Debug, unreachable: Level::Warn, ended: Level::Debug },
            _ => Self { up: Level::Info, unreachable: Level::Info, ended: Level::Info },
        }
    }
}

/// The target answered, and will not do: waiting would not help.
#[derive(Debug, thiserror::Error)]
#[error("the target at {address} {reason}")]
pub struct Rejection {
    address: String,
    reason: Text,
}

impl Rejection {
    pub(crate) fn fault(&self) -> Fault {
        Fault::new(Role::Target, Cause::Denied, self.reason.as_str())
    }
}

/// What the link's owner has to act on.
pub enum LinkEvent {
    Up {
        transport: Transport,
        is_relinked: bool,
    },
    Answer(ConnectionId, Answer),
    Leaving,
    /// A probe or its answer, which needs nothing more done about it.
    Keepalive,
    Down(Fault),
    Rejected(Rejection),
}

/// What a new connection through a link gets.
pub struct Offer {
    pub fabric: Arc<dyn RelayFabric>,
    /// The same, or another in place of `shm`, if both have one.
    pub network_fabric: Option<Arc<dyn RelayFabric>>,
    pub route: Route,
    /// Those that both relay and target have.
    pub features: Features,
}

type Link = ControlLink<ToTarget, ToRelay>;

enum State {
    /// It dials again at this time.
    Down(Instant),
    /// It has sent its hello.
    Greeting(Link),
    Up(Link, Offer),
    /// The target is shutting down, and takes no new connection.
    Leaving(Link),
}

/// Why a link ends.
enum Disconnect {
    Lost(Error),
    Dropped(Fault),
    Rejected(Text),
    Outdated(Fault),
}

pub struct Uplink {
    dialer: Box<dyn Dialer>,
    state: State,
    /// Why there is no link, as last logged.
    down_reason: String,
    /// Whether that is a failure of this process, and not of the target or the network.
    is_down_here: bool,
    /// That reason, if waiting will not cure it: the target has to be upgraded, or has other flags.
    refusal: Option<Fault>,
    /// Its first attempt is under way, and is worth waiting for until then.
    pub starting_until: Option<Instant>,
    pauses: PauseDetector,
    has_been_up: bool,
    /// Until then, other targets are preferred, since this one has failed a connection.
    pub suspect_until: Option<Instant>,
}

impl Uplink {
    pub fn new(dialer: Box<dyn Dialer>, now: Instant) -> Self {
        Self {
            dialer,
            state: State::Down(now),
            down_reason: String::new(),
            is_down_here: false,
            refusal: None,
            starting_until: Some(now + START_TIME),
            pauses: PauseDetector::new(now),
            has_been_up: false,
            suspect_until: None,
        }
    }

    /// Whether the target is there to take a new connection, and on what terms.
    pub fn offer(&self) -> Option<&Offer> {
        if let State::Up(_, offer) = &self.state { Some(offer) } else { None }
    }

    /// Hangs up, and has `reactor` forget it.
    pub fn close<K: Copy + Ord>(mut self, reactor: &mut Reactor<K>, source: K) {
        reactor.forget(source, self.link().and_then(|link| link.event()));
    }

    /// A fault that names the target's address.
    pub fn fault(&self, cause: Cause, reason: &str) -> Fault {
        Fault::new(Role::Target, cause, format_args!("at {} {reason}", self.dialer))
    }

    /// The target and the way to it, for the log.
    pub fn describe(&self, transport: Transport, route: &Route) -> String {
        let how = if is_encrypted(transport, route) { ", encrypted" } else { "" };
        format!("the target at {}, transport {transport}{how}", self.dialer)
    }

    /// What a connection is told at once, if the target will not do.
    pub fn refusal(&self) -> Option<Fault> {
        self.refusal.clone()
    }

    /// Why a connection cannot be had now.
    pub fn absence(&self) -> Fault {
        if self.is_down_here {
            let (target, why) = (&self.dialer, &self.down_reason);
            let reason = format_args!("cannot link to the target at {target}: {why}");
            return Fault::new(Role::Relay, Cause::Unreachable, reason);
        }
        let reason = match self.down_reason.as_str() {
            "" => "is not answering".into(),
            why => format!("is not answering: {why}"),
        };
        self.refusal().unwrap_or_else(|| self.fault(Cause::Unreachable, &reason))
    }

    /// Sends a call, if there is a link. The next poll reports a failure.
    pub fn call(&mut self, id: ConnectionId, call: Call) {
        if let Some(link) = self.link() {
            link.send(&ToTarget::Call(id, call));
        }
    }

    fn link(&mut self) -> Option<&mut Link> {
        match &mut self.state {
            State::Down(_) => None,
            State::Greeting(link) | State::Up(link, _) | State::Leaving(link) => Some(link),
        }
    }

    /// The next thing that has happened. It has `reactor` watch it as `source`.
    pub fn poll<K: Copy + Ord>(
        &mut self,
        terms: &LinkTerms,
        (reactor, source): (&mut Reactor<K>, K),
        now: Instant,
    ) -> Option<LinkEvent> {
        self.pauses.note_poll(now, terms.timeout);
        if let State::Down(retry) = self.state {
            let next = if now < retry { retry } else { self.dial(terms, now) };
            reactor.set_deadline(source, Some(next));
            reactor.watch(source, self.link()?.event());
        }
        let (event, pause) = match self.receive(terms, now) {
            Ok(event) => {
                let deadline = self.link()?.deadline(now).min(self.pauses.next_poll());
                reactor.set_deadline(source, Some(deadline));
                return event;
            }
            Err(Disconnect::Lost(error)) => {
                let is_ours = matches!(error, Error::Local(_));
                let who = if is_ours { "this end" } else { "it" };
                self.note_down(format!("{who} {error}"), terms.log.ended);
                self.is_down_here = is_ours;
                (LinkEvent::Down(error.blame(Role::Relay, Role::Target)), REDIAL_INTERVAL)
            }
            Err(Disconnect::Dropped(fault)) => {
                let why = match fault.role {
                    Role::Relay => format!("this end {}", fault.reason),
                    _ => fault.to_string(),
                };
                self.note_down(format!("it dropped the link: {why}"), terms.log.ended);
                (LinkEvent::Down(self.explain_drop(&fault, now)), REDIAL_INTERVAL)
            }
            Err(Disconnect::Rejected(reason)) => {
                self.note_down(format!("it {reason}"), terms.log.ended);
                self.refusal = Some(self.fault(Cause::Denied, reason.as_str()));
                let rejection = Rejection { address: self.dialer.to_string(), reason };
                (LinkEvent::Rejected(rejection), REDIAL_AFTER_REJECTION)
            }
            Err(Disconnect::Outdated(fault)) => {
                self.note_down(format!("it {}", fault.reason), terms.log.ended);
                self.refusal = Some(self.fault(fault.cause(), fault.reason.as_str()));
                (LinkEvent::Down(fault), REDIAL_AFTER_REJECTION)
            }
        };
        reactor.forget(source, self.link()?.event());
        reactor.set_deadline(source, Some(now + pause));
        self.state = State::Down(now + pause);
        Some(event)
    }

    /// The target cannot tell a relay that is stopped from a path that is cut, but the relay can.
    fn explain_drop(&self, fault: &Fault, now: Instant) -> Fault {
        let (role, cause, reason) = (fault.role, fault.cause(), &fault.reason);
        if (role, cause) == (Role::Relay, Cause::TimedOut) && !self.pauses.was_paused(now) {
            let reason = format_args!("dropped the link, saying that this end {reason}");
            return Fault::new(Role::Target, cause, reason);
        }
        Fault::new(role, cause, format_args!("{reason}, and the link was dropped"))
    }

    /// Returns when to call again.
    fn dial(&mut self, terms: &LinkTerms, now: Instant) -> Instant {
        match self.dialer.poll_dial() {
            Poll::Pending => now + DIAL_POLL_INTERVAL,
            Poll::Ready(Err(error)) => {
                self.note_down(error.to_string(), terms.log.unreachable);
                self.is_down_here = is_shortage(error);
                self.state = State::Down(now + REDIAL_INTERVAL);
                now + REDIAL_INTERVAL
            }
            Poll::Ready(Ok(link)) => {
                let mut link = Link::new(link, terms.timeout, now);
                let &LinkTerms { relay, incarnation, secrecy, .. } = terms;
                // Two names may lead to one target, which would take either link for the successor
                // of the other.
                let name = format!("{} {}", u128::from_le_bytes(relay.0), self.dialer);
                let relay = RelayId(zcstore_os::host::digest(&name));
                link.send(&ToTarget::Hello { features: secrecy.features(), relay, incarnation });
                self.state = State::Greeting(link);
                now
            }
        }
    }

    fn receive(
        &mut self,
        terms: &LinkTerms,
        now: Instant,
    ) -> Result<Option<LinkEvent>, Disconnect> {
        let is_greeting = matches!(self.state, State::Greeting(_));
        let Some(link) = self.link() else { return Ok(None) };
        let disconnect = |error| match error {
            Error::Peer(what) | Error::Denied(what) if is_greeting => {
                Disconnect::Rejected(what.into())
            }
            error => Disconnect::Lost(error),
        };
        let Some(message) = link.receive(now).map_err(disconnect)? else { return Ok(None) };
        Ok(Some(match message {
            ToRelay::Welcome { features, offers, site, .. } if is_greeting => {
                if link.key().is_none() && link.route().is_local() {
                    link.check_user().map_err(disconnect)?;
                }
                let offer = Offer::new(link, terms, features, offers, site)?;
                let transport = offer.fabric.transport();
                let way = self.describe(transport, &offer.route);
                log::log!(terms.log.up, "linked to {way}");
                (self.down_reason, self.refusal) = (String::new(), None);
                (self.starting_until, self.is_down_here) = (None, false);
                let is_relinked = std::mem::replace(&mut self.has_been_up, true);
                self.enter(|link| State::Up(link, offer), now);
                LinkEvent::Up { transport, is_relinked }
            }
            ToRelay::Answer(id, answer) if !is_greeting => LinkEvent::Answer(id, answer),
            ToRelay::Leaving => {
                self.enter(State::Leaving, now);
                LinkEvent::Leaving
            }
            ToRelay::Probe | ToRelay::Alive => LinkEvent::Keepalive,
            ToRelay::Refused(reason) => return Err(Disconnect::Rejected(reason)),
            ToRelay::Dropped(fault) => return Err(Disconnect::Dropped(fault)),
            _ => return Err(Disconnect::Lost(Error::peer("sent a message out of turn"))),
        }))
    }

    /// Takes the link into another state.
    fn enter(&mut self, next: impl FnOnce(Link) -> State, now: Instant) {
        self.state = match std::mem::replace(&mut self.state, State::Down(now)) {
            State::Greeting(link) | State::Up(link, _) | State::Leaving(link) => next(link),
            down => down,
        };
    }

    /// Logs each new reason for waiting once.
    fn note_down(&mut self, reason: String, level: Level) {
        (self.starting_until, self.is_down_here) = (None, false);
        if reason != self.down_reason {
            log::log!(level, "waiting for the target at {}: {reason}", self.dialer);
            (self.down_reason, self.refusal) = (reason, None);
        }
    }
}

impl Offer {
    /// What comes of a target's welcome.
    fn new(
        link: &Link,
        terms: &LinkTerms,
        features: Features,
        offers: Transports,
        site: Site,
    ) -> Result<Self, Disconnect> {
        let features = features & terms.secrecy.features();
        let require = |needed| features.require(needed, Role::Target).map_err(Disconnect::Outdated);
        require(Features::REQUIRED)?;
        let fabric = choose(&terms.fabrics, offers, site == terms.site)?;
        let check = |fabric: &Arc<dyn RelayFabric>| match (link.key(), fabric.transport()) {
            (Some(_), Transport::Tcp) => require(terms.secrecy.needs()),
            _ => Ok(()),
        };
        check(&fabric)?;
        let network_fabric =
            choose(&terms.fabrics, offers, false).ok().filter(|fabric| check(fabric).is_ok());
        let route = Route { encrypts: link.key().is_some() && features.encrypts(), ..link.route() };
        Ok(Self { fabric, network_fabric, route, features })
    }

    pub fn is_encrypted(&self) -> bool {
        is_encrypted(self.fabric.transport(), &self.route)
    }
}

fn is_shortage(error: io::Error) -> bool {
    Err::<(), _>(error).doing("dial").is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
}

fn is_encrypted(transport: Transport, route: &Route) -> bool {
    route.encrypts && transport == Transport::Tcp
}

/// The first of our fabrics that the target offers and that can work between us.
fn choose(
    fabrics: &[Arc<dyn RelayFabric>],
    offers: Transports,
    same_site: bool,
) -> Result<Arc<dyn RelayFabric>, Disconnect> {
    let fits = |transport| offers.contains(transport) && (same_site || transport != Transport::Shm);
    fabrics.iter().find(|fabric| fits(fabric.transport())).cloned().ok_or_else(|| {
        let ours: Transports = fabrics.iter().map(|fabric| fabric.transport()).collect();
        let both_have_shm = ours.contains(Transport::Shm) && offers.contains(Transport::Shm);
        let fix = match both_have_shm {
            true => "shm needs both on one machine, as one user",
            false => "give both the same --transport, and for verbs a --device",
        };
        Disconnect::Rejected(format!("offers {offers} and this end offers {ours}; {fix}").into())
    })
}
