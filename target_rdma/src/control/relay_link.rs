//! What the control thread keeps of a relay's link.

use std::net::IpAddr;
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
    pub _charge: Charge,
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
    pub fn is_same_as(&self, other: &Self) -> bool {
        (self.relay, self.key) == (other.relay, other.key)
            && (self.address == other.address || self.incarnation == other.incarnation)
    }
}
