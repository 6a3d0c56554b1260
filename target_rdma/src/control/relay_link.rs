//! What the control thread keeps of its links. A direct client has a relay inside, and its own link.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Deref;
use std::time::Instant;

use zcstore_control::{Charge, ControlLink};
use zcstore_protocol::control::Features;
use zcstore_protocol::control::link::{ToRelay, ToTarget};
use zcstore_protocol::{Incarnation, KeyName, RelayId};
use zcstore_transport::Link;

/// Names a link, in order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId(pub u64);

/// A stream that has yet to say hello.
pub struct Handshake {
    pub link: Link,
    pub deadline: Instant,
}

/// A link that has been welcomed.
pub struct RelayLink {
    pub link: ControlLink<ToRelay, ToTarget>,
    pub peer: RelayIdentity,
    /// Those that both ends have.
    pub features: Features,
    pub connections: usize,
    /// It counts against its key until its first connection, and then against that one's tenant.
    pub charge: Charge,
}

/// The links that have been welcomed.
#[derive(Default)]
pub struct Links {
    all: BTreeMap<LinkId, RelayLink>,
    by_relay: BTreeSet<(RelayId, LinkId)>,
    /// Those that have never had a connection.
    unused: BTreeSet<(Option<KeyName>, LinkId)>,
}

impl Links {
    pub fn insert(&mut self, id: LinkId, link: RelayLink) {
        self.by_relay.insert((link.peer.relay, id));
        self.unused.insert((link.peer.key, id));
        self.all.insert(id, link);
    }

    pub fn remove(&mut self, id: LinkId) -> Option<RelayLink> {
        let link = self.all.remove(&id)?;
        self.by_relay.remove(&(link.peer.relay, id));
        self.unused.remove(&(link.peer.key, id));
        Some(link)
    }

    pub fn get_mut(&mut self, id: LinkId) -> Option<&mut RelayLink> {
        self.all.get_mut(&id)
    }

    /// The link that `peer` has already.
    pub fn of(&self, peer: &RelayIdentity) -> Option<LinkId> {
        ids_under(&self.by_relay, peer.relay).find(|id| self.all[id].peer.is_same_as(peer))
    }

    pub fn oldest_unused(&self, key: Option<KeyName>) -> Option<LinkId> {
        ids_under(&self.unused, key).next()
    }

    /// Counts a new connection. A link's first one brings the `charge` that the link has from now on.
    pub fn add_connection<E>(
        &mut self,
        id: LinkId,
        charge: impl FnOnce() -> Result<Charge, E>,
    ) -> Result<(), E> {
        let link = self.all.get_mut(&id).expect("a call comes on a link");
        if self.unused.contains(&(link.peer.key, id)) {
            link.charge = charge()?;
            self.unused.remove(&(link.peer.key, id));
        }
        link.connections += 1;
        Ok(())
    }
}

impl Deref for Links {
    type Target = BTreeMap<LinkId, RelayLink>;

    fn deref(&self) -> &Self::Target {
        &self.all
    }
}

fn ids_under<K: Copy + Ord>(index: &BTreeSet<(K, LinkId)>, key: K) -> impl Iterator<Item = LinkId> {
    index.range((key, LinkId(0))..=(key, LinkId(u64::MAX))).map(|&(_, id)| id)
}

/// Who made a link.
#[derive(Clone, Copy)]
pub struct RelayIdentity {
    pub relay: RelayId,
    pub incarnation: Incarnation,
    pub address: IpAddr,
    pub key: Option<KeyName>,
}

impl RelayIdentity {
    /// Whether both links are one relay's with one key, of which it has only one at a time.
    /// Machines that were cloned from one image share an id, but neither an address nor a run.
    fn is_same_as(&self, other: &Self) -> bool {
        (self.relay, self.key) == (other.relay, other.key)
            && (self.address == other.address || self.incarnation == other.incarnation)
    }
}
