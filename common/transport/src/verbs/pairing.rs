//! Choosing the two addresses that a connection's queue pairs talk between.
//!
//! A port has many, and the first is usually link-local and of no use. Neither end can choose
//! alone, since the control link may run on another network; so the target lists its own, and the
//! relay picks the pair.

use std::cmp::Reverse;
use std::fmt;
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};
use zcstore_verbs::inventory::{Gid, GidKind};

use crate::Route;

/// One of a port's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Candidate {
    pub index: u8,
    pub gid: Ipv6Addr,
    pub kind: GidKind,
}

/// The best pair of one of ours and one of theirs, if any can work.
pub fn choose(ours: &[Candidate], theirs: &[Candidate], route: &Route) -> Option<[Candidate; 2]> {
    let pairs = ours.iter().flat_map(|&ours| theirs.iter().map(move |&theirs| [ours, theirs]));
    pairs.filter(|[ours, theirs]| ours.family() == theirs.family()).max_by_key(|[ours, theirs]| {
        let is_routable = !ours.gid.is_unicast_link_local();
        // Only the control link's own pair is known to work. Half of it says little.
        let is_control_path = ours.gid.to_canonical() == route.local.ip()
            && theirs.gid.to_canonical() == route.peer.ip();
        let shared_prefix = (ours.gid.to_bits() ^ theirs.gid.to_bits()).leading_zeros();
        (
            ours.kind,
            is_routable,
            is_control_path,
            shared_prefix,
            Reverse((ours.index, theirs.index)),
        )
    })
}

impl From<&Gid> for Candidate {
    fn from(gid: &Gid) -> Self {
        Self { index: gid.index, gid: gid.address, kind: gid.kind }
    }
}

impl Candidate {
    /// Equal for two addresses that could reach each other.
    fn family(&self) -> (GidKind, bool, bool) {
        let is_roce = self.kind != GidKind::InfiniBand;
        (
            self.kind,
            self.gid.to_ipv4_mapped().is_some(),
            is_roce && self.gid.is_unicast_link_local(),
        )
    }

    /// Whether packets to `peer` need a network header: always on Ethernet, and on InfiniBand
    /// between subnets.
    pub fn needs_global_route(&self, peer: &Self) -> bool {
        self.kind != GidKind::InfiniBand || self.gid.segments()[..4] != peer.gid.segments()[..4]
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GID {} ({}, {})", self.index, self.gid.to_canonical(), self.kind)
    }
}

/// Candidates in a sentence.
pub fn list(candidates: &[Candidate]) -> String {
    let names: Vec<_> = candidates.iter().map(ToString::to_string).collect();
    if names.is_empty() { "no GID".into() } else { names.join(", ") }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, SocketAddr};

    use super::*;

    /// A table as a NIC fills it: each address as RoCE v1, then as v2.
    fn table(addresses: &[(u8, &str)]) -> Vec<Candidate> {
        let both = |&(index, address): &(u8, &str)| {
            let gid = match address.parse().unwrap() {
                IpAddr::V4(address) => address.to_ipv6_mapped(),
                IpAddr::V6(address) => address,
            };
            [(index, GidKind::RoceV1), (index + 1, GidKind::RoceV2)]
                .map(|(index, kind)| Candidate { index, gid, kind })
        };
        addresses.iter().flat_map(both).collect()
    }

    fn indices(ours: &[Candidate], theirs: &[Candidate], control: [&str; 2]) -> Option<[u8; 2]> {
        let [local, peer] = control.map(|ip| SocketAddr::new(ip.parse().unwrap(), 7420));
        choose(ours, theirs, &Route::new(local, peer)).map(|pair| pair.map(|it| it.index))
    }

    const MANAGEMENT: [&str; 2] = ["203.0.113.1", "203.0.113.2"];

    #[test]
    fn the_v2_addresses_of_the_control_link_win() {
        let ours = table(&[(0, "fe80::1"), (2, "192.0.2.1"), (4, "2001:db8::1")]);
        let theirs = table(&[(0, "fe80::2"), (2, "192.0.2.2"), (4, "2001:db8::2")]);
        assert_eq!(indices(&ours, &theirs, ["192.0.2.1", "192.0.2.2"]), Some([3, 3]));
        assert_eq!(indices(&ours, &theirs, ["2001:db8::1", "2001:db8::2"]), Some([5, 5]));
    }

    #[test]
    fn with_control_elsewhere_the_shared_subnet_wins_even_in_a_sparse_table() {
        let ours = table(&[(0, "fe80::1"), (2, "192.0.2.1"), (90, "198.51.100.1")]);
        let theirs = table(&[(0, "fe80::2"), (40, "198.51.100.2")]);
        assert_eq!(indices(&ours, &theirs, MANAGEMENT), Some([91, 41]));
        assert_eq!(indices(&ours, &theirs, ["192.0.2.1", "203.0.113.2"]), Some([91, 41]));
    }

    #[test]
    fn an_ipv6_only_fabric_does_not_fall_back_to_link_local() {
        let ours = table(&[(0, "fe80::1"), (2, "192.0.2.1"), (4, "2001:db8:1::1")]);
        let theirs = table(&[(0, "fe80::2"), (2, "2001:db8:2::1")]);
        assert_eq!(indices(&ours, &theirs, MANAGEMENT), Some([5, 3]));
        assert_eq!(indices(&ours[..4], &theirs, MANAGEMENT), Some([1, 1]));
        assert_eq!(indices(&ours[2..4], &theirs, MANAGEMENT), None);
    }

    #[test]
    fn infiniband_pairs_only_with_itself_and_is_global_only_between_subnets() {
        let port = |gid: &str| Candidate {
            index: 0,
            gid: gid.parse().unwrap(),
            kind: GidKind::InfiniBand,
        };
        let (ours, near, far) = (port("fe80::1"), port("fe80::2"), port("fec0::2"));
        assert_eq!(indices(&[ours], &[far], MANAGEMENT), Some([0, 0]));
        assert_eq!(indices(&[ours], &table(&[(0, "fe80::2")]), MANAGEMENT), None);
        assert!(!ours.needs_global_route(&near) && ours.needs_global_route(&far));
    }
}
