//! One of the relay's control links: dialing, greeting, choosing the fabric, and dialing again.

use std::task::Poll;
use std::time::{Duration, Instant};

use zcstore_protocol::control::link::{Answer, Call, ToRelay, ToTarget};
use zcstore_protocol::control::{Blob, Fault, Features, Role, Text, Transport, Transports};
use zcstore_protocol::{ConnectionId, Verdict, Watchdog};
use zcstore_transport::{Dialer, Error, Link, Messages, RelayAttachment, RelayFabric};
use zcstore_worker::Reactor;

use crate::fences::Fence;
use crate::relay::Source;
use crate::settings::Settings;

const REDIAL_INTERVAL: Duration = Duration::from_millis(100);
/// A target that has refused us will do so again until somebody changes its flags.
const REDIAL_AFTER_REJECTION: Duration = Duration::from_secs(1);
const DIAL_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The target answered, and will not do: waiting would not help.
#[derive(Debug, thiserror::Error)]
#[error("the target at {address} {reason}")]
pub struct Rejection {
    address: String,
    reason: Text,
}

impl Rejection {
    pub(crate) fn fault(&self) -> Fault {
        Fault::new(Role::Target, zcstore_protocol::control::Cause::Denied, self.reason.as_str())
    }
}

/// What the rest of the relay has to act on.
pub enum News {
    Up(Transport),
    Answer(ConnectionId, Answer),
    Leaving,
    /// A message that needs nothing more done about it.
    Chatter,
    Down(Fault),
    Rejected(Rejection),
}

enum State {
    Down { retry: Instant },
    Linked(Linked),
}

struct Linked {
    link: Link,
    watchdog: Watchdog,
    /// Known once the target has welcomed us.
    transport: Option<Transport>,
    leaving: bool,
    /// Sending failed. It is acted on after what the target has said has been read.
    failure: Option<Error>,
}

impl Linked {
    fn send(&mut self, message: &ToTarget) {
        if self.failure.is_none() {
            self.failure = self.link.pipe.send(message).err();
        }
    }
}

/// An index into a relay's links, of which it has one for each key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UplinkId(pub usize);

/// In order of preference.
pub type Fabrics = [Box<dyn RelayFabric>];

pub struct Uplink {
    source: Source,
    dialer: Box<dyn Dialer>,
    state: State,
    /// Why there is no link, as last logged.
    obstacle: String,
    /// Stands for the connections that were lost with the link, until the target answers again.
    pub unfenced: Option<Fence>,
}

impl Uplink {
    pub fn new(id: UplinkId, dialer: Box<dyn Dialer>, now: Instant) -> Self {
        let (source, state) = (Source::Uplink(id), State::Down { retry: now });
        Self { source, dialer, state, obstacle: String::new(), unfenced: None }
    }

    /// The fabric for a new connection, if the target is there to take one.
    pub fn transport(&self) -> Option<Transport> {
        match &self.state {
            State::Linked(Linked { transport, leaving: false, .. }) => *transport,
            _ => None,
        }
    }

    /// Why a connection cannot be had now.
    pub fn absence(&self) -> Fault {
        let reason = format!("at {} is not answering the relay: {}", self.dialer, self.obstacle);
        Fault::new(Role::Target, zcstore_protocol::control::Cause::Unknown, reason)
    }

    pub fn call(&mut self, id: ConnectionId, call: Call) {
        if let State::Linked(linked) = &mut self.state {
            linked.send(&ToTarget::Call(id, call));
        }
    }

    /// Whether a call could not be sent, and [`Self::poll`] is therefore due.
    pub fn has_failed(&self) -> bool {
        matches!(self.state, State::Linked(Linked { failure: Some(_), .. }))
    }

    pub fn attach(
        &self,
        fabrics: &mut Fabrics,
        invitation: &Blob,
    ) -> Result<Box<dyn RelayAttachment>, Error> {
        let State::Linked(Linked { link, transport, .. }) = &self.state else {
            return Err(Error::Closed);
        };
        let fabric = fabrics.iter_mut().find(|fabric| Some(fabric.transport()) == *transport);
        fabric.ok_or(Error::Closed)?.attach(&link.route, invitation)
    }

    /// The next thing that has happened.
    pub fn poll(
        &mut self,
        settings: &Settings,
        fabrics: &Fabrics,
        reactor: &mut Reactor<Source>,
        now: Instant,
    ) -> Option<News> {
        if let State::Down { retry } = self.state {
            let next = if now < retry { retry } else { self.dial(settings, reactor, now) };
            reactor.set_deadline(self.source, Some(next));
        }
        let State::Linked(linked) = &mut self.state else { return None };
        let news = match converse(linked, fabrics, settings, now) {
            Ok(news) => {
                reactor.set_deadline(self.source, Some(linked.watchdog.deadline()));
                if let Some(News::Up(transport)) = news {
                    log::info!("linked to the target at {}, transport {transport}", self.dialer);
                    self.obstacle.clear();
                }
                return news;
            }
            Err(Parting::Lost(error)) => {
                self.note(format!("it {error}"));
                News::Down(error.blame(Role::Relay, Role::Target))
            }
            Err(Parting::Dropped(fault)) => {
                self.note(format!("it dropped the link: {fault}"));
                News::Down(Fault::new(
                    fault.role,
                    zcstore_protocol::control::Cause::Unknown,
                    format_args!("{}, and the link was dropped", fault.reason),
                ))
            }
            Err(Parting::Unfit(reason)) => {
                self.note(format!("it {reason}"));
                News::Rejected(Rejection { address: self.dialer.to_string(), reason })
            }
        };
        let is_rejected = matches!(news, News::Rejected(_));
        let retry = now + if is_rejected { REDIAL_AFTER_REJECTION } else { REDIAL_INTERVAL };
        if let State::Linked(old) = std::mem::replace(&mut self.state, State::Down { retry }) {
            reactor.forget(self.source, old.link.pipe.event());
        }
        reactor.set_deadline(self.source, Some(retry));
        Some(news)
    }

    /// Returns when to call again.
    fn dial(
        &mut self,
        settings: &Settings,
        reactor: &mut Reactor<Source>,
        now: Instant,
    ) -> Instant {
        match self.dialer.poll_dial() {
            Poll::Pending => now + DIAL_POLL_INTERVAL,
            Poll::Ready(Err(error)) => {
                self.note(error.to_string());
                self.state = State::Down { retry: now + REDIAL_INTERVAL };
                now + REDIAL_INTERVAL
            }
            Poll::Ready(Ok(link)) => {
                reactor.watch(self.source, link.pipe.event());
                let watchdog = Watchdog::new(settings.control_timeout, now);
                let mut linked =
                    Linked { link, watchdog, transport: None, leaving: false, failure: None };
                let &Settings { relay, incarnation, .. } = settings;
                linked.send(&ToTarget::Hello { features: Features::NONE, relay, incarnation });
                self.state = State::Linked(linked);
                now
            }
        }
    }

    /// Logs each new reason for waiting once.
    fn note(&mut self, obstacle: String) {
        if obstacle != self.obstacle {
            log::warn!("waiting for the target at {}: {obstacle}", self.dialer);
            self.obstacle = obstacle;
        }
    }
}

/// Why a link ends.
enum Parting {
    Lost(Error),
    Dropped(Fault),
    Unfit(Text),
}

/// Reads until there is news.
fn converse(
    linked: &mut Linked,
    fabrics: &Fabrics,
    settings: &Settings,
    now: Instant,
) -> Result<Option<News>, Parting> {
    let welcomed = linked.transport.is_some();
    let message = linked.link.pipe.receive().map_err(|error| match error {
        Error::Peer(what) | Error::Denied(what) if !welcomed => Parting::Unfit(what.into()),
        error => Parting::Lost(error),
    })?;
    let Some(message) = message else {
        match linked.watchdog.judge(now) {
            Verdict::Wait => {}
            Verdict::Probe => linked.send(&ToTarget::Probe),
            Verdict::Silent => linked.failure = Some(Error::silent(&linked.watchdog)),
        }
        return linked.failure.take().map_or(Ok(None), |error| Err(Parting::Lost(error)));
    };
    linked.watchdog.heard(now);
    Ok(Some(match (message, welcomed) {
        (ToRelay::Welcome { offers, site, .. }, false) => {
            News::Up(*linked.transport.insert(choose(fabrics, offers, site == settings.site)?))
        }
        (ToRelay::Answer(id, answer), true) => News::Answer(id, answer),
        (ToRelay::Leaving, _) => {
            linked.leaving = true;
            News::Leaving
        }
        (ToRelay::Probe, _) => {
            linked.send(&ToTarget::Alive);
            News::Chatter
        }
        (ToRelay::Alive, _) => {
            linked.watchdog.probe_answered(now);
            News::Chatter
        }
        (ToRelay::Refused(reason), _) => return Err(Parting::Unfit(reason)),
        (ToRelay::Dropped(fault), _) => return Err(Parting::Dropped(fault)),
        _ => return Err(Parting::Lost(Error::peer("sent a message out of turn"))),
    }))
}

/// The first of our fabrics that the target offers and that can work between us.
fn choose(fabrics: &Fabrics, offers: Transports, same_site: bool) -> Result<Transport, Parting> {
    let ours = || fabrics.iter().map(|fabric| fabric.transport());
    let fits = |transport| offers.contains(transport) && (same_site || transport != Transport::Shm);
    ours().find(|&transport| fits(transport)).ok_or_else(|| {
        let ours: Transports = ours().collect();
        let both_have_shm = ours.contains(Transport::Shm) && offers.contains(Transport::Shm);
        let fix = match both_have_shm {
            true => "shm needs both on one machine, as one user",
            false => "give both the same --transport, and for verbs a --device",
        };
        Parting::Unfit(format!("offers {offers} and this relay offers {ours}; {fix}").into())
    })
}
