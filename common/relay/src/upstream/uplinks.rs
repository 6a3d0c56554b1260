//! The control links, of which there is one for each target and key.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;
use std::time::{Duration, Instant};

use zcstore_control::Reactor;
use zcstore_protocol::control::link::{Answer, Call};
use zcstore_protocol::control::{Features, TargetSummary, Text};
use zcstore_protocol::{ConnectionId, KeyName};
use zcstore_transport::Dialer;
use zcstore_transport::link::{Key, TcpDialer};

use super::directory::Directory;
use super::ranking::{Holding, TargetId};
use super::uplink::{LinkEvent, LinkLog, LinkTerms, Offer, Uplink};

/// What a link's calls for its target's list go by. No connection has it.
const LISTING: ConnectionId = ConnectionId(0);

/// The ways to one target.
pub struct TargetDialers {
    /// What names it from one reload to the next.
    pub address: String,
    /// One for each key of a channel.
    pub dialers: BTreeMap<Option<KeyName>, Box<dyn Dialer>>,
}

impl TargetDialers {
    /// Those for a target at `HOST:PORT`, each of whose addresses may take `timeout` to answer.
    pub fn by_tcp<'a>(
        address: &str,
        keys: impl IntoIterator<Item = Option<&'a Key>>,
        timeout: Duration,
    ) -> Self {
        let dialer = |key: Option<&Key>| {
            let dialer = TcpDialer::new(address.into(), timeout).with_key(key.cloned());
            (key.map(Key::name), Box::new(dialer) as _)
        };
        Self { address: address.into(), dialers: keys.into_iter().map(dialer).collect() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UplinkId {
    pub target: TargetId,
    pub key: Option<KeyName>,
}

pub struct Uplinks {
    terms: LinkTerms,
    /// With their addresses, in order of preference.
    targets: Vec<(TargetId, String)>,
    /// Every target that there has been, so that one which returns has its links back.
    target_ids: BTreeMap<String, TargetId>,
    links: BTreeMap<UplinkId, Uplink>,
    /// Of the links that have asked for one since they last came up.
    directories: BTreeMap<UplinkId, Directory>,
    /// Those whose target or key has been removed. They stay until their connections have ended.
    retired: BTreeSet<UplinkId>,
    /// Those that are new, or have been sent on. Only a poll reports that sending has failed.
    unpolled: BTreeSet<UplinkId>,
}

impl Uplinks {
    pub fn new(terms: LinkTerms) -> Self {
        let (targets, target_ids, links, directories, retired, unpolled) = Default::default();
        Self { terms, targets, target_ids, links, directories, retired, unpolled }
    }

    /// Has the links log only what a direct client's user needs.
    pub fn log_for_client(&mut self) {
        self.terms.log = LinkLog::of_client(self.targets.len());
    }

    /// Keeps the links that are still wanted, adds the new ones, and retires the rest.
    pub fn replace(&mut self, targets: Vec<TargetDialers>, now: Instant) {
        self.retired = self.links.keys().copied().collect();
        self.targets.clear();
        for TargetDialers { address, dialers } in targets {
            let unused = TargetId(self.target_ids.len() as u64);
            let target = *self.target_ids.entry(address.clone()).or_insert(unused);
            self.targets.push((target, address));
            for (key, dialer) in dialers {
                let via = UplinkId { target, key };
                self.retired.remove(&via);
                self.links.entry(via).or_insert_with(|| Uplink::new(dialer, now));
                self.unpolled.insert(via);
            }
        }
    }

    /// The links that have this key, with their targets' addresses, in order of preference.
    pub fn with_key(&self, key: Option<KeyName>) -> impl Iterator<Item = (UplinkId, &str)> {
        self.targets.iter().map(move |(target, at)| (UplinkId { target: *target, key }, &**at))
    }

    /// The link with this key, if there is only one target.
    pub fn only(&self, key: Option<KeyName>) -> Option<UplinkId> {
        if let [(target, _)] = self.targets[..] { Some(UplinkId { target, key }) } else { None }
    }

    pub fn summarize(&self, key: Option<KeyName>, index: u16) -> Option<TargetSummary> {
        let (via, address) = self.with_key(key).nth(index.into())?;
        let offer = self.links.get(&via).and_then(Uplink::offer);
        Some(TargetSummary {
            address: Text::of(address),
            is_up: offer.is_some(),
            transport: offer.map(|offer| offer.fabric.transport()),
            is_encrypted: offer.is_some_and(|offer| offer.is_encrypted()),
        })
    }

    /// What a link's target last listed under this name.
    pub fn look_up(&self, via: UplinkId, tenant: &Text, name: &Text) -> Holding {
        self.directories.get(&via).map_or(Holding::Unknown, |listed| listed.look_up(tenant, name))
    }

    pub fn is_up(&self, via: UplinkId) -> bool {
        self.links.get(&via).is_some_and(|uplink| uplink.offer().is_some())
    }

    /// Each target's address, and whether all the links to it are up.
    pub fn states(&self) -> Vec<(String, bool)> {
        let state = |(target, address): &(TargetId, _)| {
            let mut links = self.links.keys().filter(|via| via.target == *target);
            (
                ToString::to_string(address),
                links.all(|&via| self.is_up(via) || self.is_retired(via)),
            )
        };
        self.targets.iter().map(state).collect()
    }

    pub fn is_retired(&self, via: UplinkId) -> bool {
        self.retired.contains(&via)
    }

    /// Has new connections prefer other targets for a while.
    pub fn suspect(&mut self, via: UplinkId, now: Instant) {
        if let Some(uplink) = self.links.get_mut(&via) {
            uplink.suspect_until = Some(now + self.terms.timeout);
        }
    }

    pub fn call(&mut self, via: UplinkId, id: ConnectionId, call: Call) {
        if let Some(uplink) = self.links.get_mut(&via) {
            uplink.call(id, call);
            self.unpolled.insert(via);
        }
    }

    /// The next thing that has happened on a link. It has `reactor` watch the link.
    pub fn poll<K: Copy + Ord + From<UplinkId>>(
        &mut self,
        via: UplinkId,
        reactor: &mut Reactor<K>,
        now: Instant,
    ) -> Option<LinkEvent> {
        let event = self.links.get_mut(&via)?.poll(&self.terms, (reactor, via.into()), now);
        match event {
            Some(LinkEvent::Up { .. }) => _ = self.directories.remove(&via),
            Some(LinkEvent::Answer(_, Answer::Listed(listed))) => {
                if self.directories.get_mut(&via).is_some_and(|directory| directory.take(listed)) {
                    self.call(via, LISTING, Call::List);
                }
                return Some(LinkEvent::Keepalive);
            }
            _ => {}
        }
        self.ask_for_list(via);
        event
    }

    /// Only a choice of targets needs one.
    fn ask_for_list(&mut self, via: UplinkId) {
        let can_list = |offer: &Offer| offer.features.contains(Features::LISTING);
        if self.targets.len() > 1
            && !self.directories.contains_key(&via)
            && self.links[&via].offer().is_some_and(can_list)
        {
            self.directories.insert(via, Directory::default());
            self.call(via, LISTING, Call::List);
        }
    }

    /// Call before `reactor` sleeps. It also hangs up the retired links that are not `in_use`.
    pub fn settle<K: Copy + Ord + From<UplinkId>>(
        &mut self,
        reactor: &mut Reactor<K>,
        in_use: impl Fn(UplinkId) -> bool,
    ) {
        while let Some(via) = self.unpolled.pop_first() {
            reactor.revisit(via.into());
        }
        for via in self.retired.extract_if(.., |&via| !in_use(via)) {
            self.directories.remove(&via);
            if let Some(uplink) = self.links.remove(&via) {
                uplink.close(reactor, via.into());
            }
        }
    }
}

impl Index<UplinkId> for Uplinks {
    type Output = Uplink;

    fn index(&self, via: UplinkId) -> &Uplink {
        &self.links[&via]
    }
}
