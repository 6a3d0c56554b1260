//! The control links of relays and direct clients: accepting, greeting, reading and ending them.

use zcstore_control::{ACCEPT_RETRY, Charge, ControlLink, Footprint};
use zcstore_protocol::control::link::{Answer, ToRelay, ToTarget};
use zcstore_protocol::control::{Cause, Fault, Features, Role, Text};
use zcstore_protocol::limits::MAX_LINKS;
use zcstore_protocol::{ConnectionId, KeyName};
use zcstore_transport::{Error, Link, Messages};

use super::connection::{Connection, ConnectionKey, Event, State, blame, explain};
use super::relay_link::{Handshake, LinkId, RelayIdentity, RelayLink};
use super::{Source, Target};
use crate::settings::Keyless;

const REPLACED: &str =
    "has linked anew (if that keeps happening, it lists this target under two addresses)";

impl Target {
    pub(super) fn accept(&mut self) {
        let Some(listener) = &mut self.listener else { return };
        let displaced = match listener.accept() {
            Ok(None) => return,
            Ok(Some(link)) => {
                let id = self.next_link;
                self.next_link.0 += 1;
                self.reactor.watch(Source::Link(id), link.pipe.event());
                let displaced = self.pending.insert(id, (link.route.peer.ip(), None), self.now);
                let deadline = self.now + self.settings.control_timeout;
                self.reactor.set_deadline(Source::Link(id), Some(deadline));
                self.handshakes.insert(id, Handshake { link, deadline });
                displaced
            }
            Err(error) => match self.pending.oldest_pending(self.now) {
                None => {
                    self.refusals.warn(self.now, error);
                    return self
                        .reactor
                        .set_deadline(Source::Listener, Some(self.now + ACCEPT_RETRY));
                }
                oldest => oldest,
            },
        };
        self.reactor.revisit(Source::Listener);
        if let Some(id) = displaced {
            let idle = Error::TimedOut("sent no hello, and others are waiting".into());
            self.end_handshake(id, Some(blame(idle)));
        }
    }

    /// Acts on one message, so that no link keeps the others waiting.
    pub(super) fn read_link(&mut self, id: LinkId) {
        let Some(RelayLink { link, .. }) = self.links.get_mut(id) else {
            return self.read_hello(id);
        };
        let received = link.receive(self.now);
        self.reactor.set_deadline(Source::Link(id), Some(link.deadline(self.now)));
        if let Ok(Some(_)) = received {
            self.reactor.revisit(Source::Link(id));
        }
        match received {
            Ok(None | Some(ToTarget::Probe | ToTarget::Alive)) => {}
            Ok(Some(ToTarget::Call(connection, call))) => self.on_call((id, connection), call),
            Ok(Some(ToTarget::Hello { .. })) => {
                self.end_link(id, Some(Fault::out_of_turn(Role::Relay)));
            }
            Err(Error::Closed) => _ = self.end_link(id, None),
            Err(error) => _ = self.end_link(id, Some(blame(error))),
        }
    }

    fn read_hello(&mut self, id: LinkId) {
        let Some(Handshake { link, deadline }) = self.handshakes.get_mut(&id) else { return };
        let fault = match link.pipe.receive() {
            Ok(None) if self.now < *deadline => {
                return self.pending.set_origin(id, (link.route.peer.ip(), link.pipe.named_key()));
            }
            Ok(None) => Some(blame(Error::TimedOut(format!(
                "sent no hello in {:?}",
                self.settings.control_timeout
            )))),
            Ok(Some(ToTarget::Hello { features, relay, incarnation })) => {
                let (address, key) = (link.route.peer.ip(), link.pipe.key());
                let peer = RelayIdentity { relay, incarnation, address, key };
                let checked = check_keyless(link, self.settings.keyless)
                    .map_err(blame)
                    .and_then(|()| features.require(Features::REQUIRED, Role::Relay));
                match checked.and_then(|()| {
                    self.welcome(id, peer, features & self.settings.secrecy.features())
                }) {
                    Ok(()) => return,
                    Err(fault) => Some(fault),
                }
            }
            Ok(Some(_)) => Some(Fault::out_of_turn(Role::Relay)),
            Err(Error::Closed) => None,
            Err(error) => Some(blame(error)),
        };
        self.end_handshake(id, fault);
    }

    /// The connections of a link that this one replaces are being fenced by the time that it can
    /// open any, and each volume's next writer waits for those.
    fn welcome(
        &mut self,
        id: LinkId,
        peer: RelayIdentity,
        features: Features,
    ) -> Result<(), Fault> {
        // It may have been withdrawn since this stream was accepted.
        if peer.key.is_some_and(|key| !self.catalog.has_key(key)) {
            return Err(withdrawn_key());
        }
        let replaced = || Fault::new(Role::Relay, Cause::Disconnected, REPLACED);
        match self.links.of(&peer) {
            // A hello that was held up must not end a link that was made after it.
            Some(other) if other > id => return Err(replaced()),
            Some(other) => _ = self.end_link(other, Some(replaced())),
            None => {}
        }
        let charge = self.make_room(peer.key)?;
        let Some(Handshake { mut link, .. }) = self.handshakes.remove(&id) else { return Ok(()) };
        self.pending.remove(id);
        link.route.encrypts = peer.key.is_some() && features.encrypts();
        log::debug!("peer {}: linked {}", link.route.peer, with_key(peer.key));

        let mut link = ControlLink::new(link, self.settings.control_timeout, self.now);
        link.send(&ToRelay::Welcome {
            features,
            incarnation: self.settings.incarnation,
            offers: self.fabrics.iter().map(|fabric| fabric.transport()).collect(),
            site: self.settings.site,
        });
        self.links.insert(id, RelayLink { link, peer, features, connections: 0, charge });
        self.reactor.revisit(Source::Link(id));
        Ok(())
    }

    /// The charge for a new link. Nothing says yet which tenant it is for, so one that has never had
    /// a connection gives way: clients that their tenant's share keeps waiting lock nobody out.
    fn make_room(&mut self, key: Option<KeyName>) -> Result<Charge, Fault> {
        let charge = if self.links.len() < MAX_LINKS {
            let holder = format!("the group of unused links {}", with_key(key));
            let tenants = self.catalog.tenant_count();
            self.fair_share.charge_unassigned(&holder.into(), Footprint::peer(), tenants)
        } else {
            let reason = format_args!(
                "has its limit of {MAX_LINKS} links; have each host's clients share a relay"
            );
            Err(Fault::new(Role::Target, Cause::Shortage, reason))
        };
        charge.or_else(|shortage| {
            let oldest = self.links.oldest_unused(key);
            oldest.and_then(|id| self.end_link(id, Some(shortage.clone()))).ok_or(shortage)
        })
    }

    fn end_handshake(&mut self, id: LinkId, fault: Option<Fault>) {
        let Some(Handshake { mut link, .. }) = self.handshakes.remove(&id) else { return };
        self.pending.remove(id);
        self.reactor.forget(Source::Link(id), link.pipe.event());
        let Some(fault) = fault else { return };
        let (peer, why) = (link.route.peer, explain(&fault, "it"));
        self.refusals.warn(self.now, format_args!("peer {peer}: refused: {why}"));
        self.meters.events().note_refusal(fault.cause());
        let farewell = match fault.cause() {
            Cause::Protocol | Cause::Denied | Cause::Outdated => {
                let why = explain(&fault, "this end");
                ToRelay::Refused(Text::of(format_args!("refused the link, since {why}")))
            }
            _ => ToRelay::Dropped(fault),
        };
        // It is dropped whether or not it hears why.
        let _ = link.pipe.send(&farewell);
    }

    /// Ends a link, fences its connections, and returns its charge. There is no fault if the peer has
    /// hung up.
    pub(super) fn end_link(&mut self, id: LinkId, fault: Option<Fault>) -> Option<Charge> {
        let RelayLink { mut link, charge, .. } = self.links.remove(id)?;
        self.listings.remove(&id);
        self.reactor.forget(Source::Link(id), link.event());
        let peer = link.route().peer;
        match fault {
            None => log::debug!("peer {peer}: unlinked"),
            Some(fault) => {
                let why = explain(&fault, "it");
                self.refusals.warn(self.now, format_args!("peer {peer}: dropped: {why}"));
                link.send(&ToRelay::Dropped(fault));
            }
        }
        self.lose_link(id);
        Some(charge)
    }

    /// Fences the connections of a link or a controller that has gone.
    pub(super) fn lose_link(&mut self, id: LinkId) {
        let keys = Vec::from_iter(self.connections_of(id).map(|(connection, _)| connection.key));
        self.events.extend(keys.into_iter().map(|key| (key, Event::LinkLost)));
    }

    pub(super) fn connections_of(&self, id: LinkId) -> impl Iterator<Item = &(Connection, State)> {
        let keys = (id, ConnectionId(0))..=(id, ConnectionId(u64::MAX));
        self.connections.range(keys).map(|(_, found)| found)
    }

    /// Stops listening, and asks the peers to finish and close their connections.
    pub(super) fn announce_leaving(&mut self) {
        if let Some(listener) = self.listener.take() {
            self.reactor.forget(Source::Listener, listener.event());
        }
        for id in self.handshakes.keys().copied().collect::<Vec<_>>() {
            self.end_handshake(id, None);
        }
        for id in self.links.keys().copied().collect::<Vec<_>>() {
            self.send(id, &ToRelay::Leaving);
        }
    }

    pub(super) fn end_all_links(&mut self) {
        for id in self.links.keys().copied().collect::<Vec<_>>() {
            let late = Error::TimedOut("did not close its connections in time".into());
            self.end_link(id, Some(blame(late)));
        }
    }

    /// Sends a connection's answer, unless its link has gone.
    pub(super) fn answer(&mut self, (link, id): ConnectionKey, answer: Answer) {
        match self.links.contains_key(&link) {
            true => self.send(link, &ToRelay::Answer(id, answer)),
            false => self.nvme.post((link, id), answer),
        }
    }

    fn send(&mut self, id: LinkId, message: &ToRelay) {
        if let Some(RelayLink { link, .. }) = self.links.get_mut(id) {
            link.send(message);
            self.reactor.set_deadline(Source::Link(id), Some(link.deadline(self.now)));
        }
    }
}

pub(super) fn with_key(key: Option<KeyName>) -> String {
    key.map_or("without a key".into(), |key| format!("with {key}"))
}

pub(super) fn withdrawn_key() -> Fault {
    Fault::new(Role::Relay, Cause::Denied, "has a key that the target no longer takes")
}

fn check_keyless(link: &Link, keyless: Keyless) -> Result<(), Error> {
    let why = match keyless {
        _ if link.pipe.key().is_some() => return Ok(()),
        Keyless::Nobody => {
            "has no key; give it its tenant's own key if there is one, or else the target's --psk-file"
        }
        Keyless::ThisMachine if !link.route.is_local() => {
            "is on another machine and has no key; give both ends a key (see `zcstore keygen`), as a \
             tenant's own or as --psk-file, or have the target started with --no-auth"
        }
        Keyless::ThisMachine => return link.pipe.check_user(),
        Keyless::Anybody => return Ok(()),
    };
    Err(Error::Denied(why.into()))
}
