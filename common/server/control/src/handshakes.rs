//! Peers that have connected and not yet said who they are.
//!
//! Each has a deadline, but until then it holds a descriptor. So their number is limited, and one
//! that arrives at the limit displaces the oldest of the origin that has the most. An honest peer
//! is pending for a round trip or two.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use zcstore_os::host;
use zcstore_protocol::limits::MAX_PENDING_HANDSHAKES;

/// How long a pending peer may keep a descriptor that another needs.
const GRACE: Duration = Duration::from_millis(250);

/// Most descriptors are left to the peers that are being served.
pub(crate) fn most_pending() -> u64 {
    (host::descriptor_limit() / 4).min(MAX_PENDING_HANDSHAKES as u64)
}

/// The pending peers, by keys that rise with their time of arrival.
#[derive(Debug)]
pub struct PendingHandshakes<K, Origin> {
    arrivals: BTreeMap<K, (Origin, Instant)>,
    by_origin: BTreeMap<Origin, BTreeSet<K>>,
    limit: usize,
}

impl<K: Copy + Ord, Origin: Copy + Ord> Default for PendingHandshakes<K, Origin> {
    fn default() -> Self {
        Self::with_limit(usize::MAX)
    }
}

impl<K: Copy + Ord, Origin: Copy + Ord> PendingHandshakes<K, Origin> {
    /// For peers of which fewer may be pending than descriptors would allow.
    pub fn with_limit(limit: usize) -> Self {
        Self { arrivals: BTreeMap::new(), by_origin: BTreeMap::new(), limit }
    }

    /// Adds a peer, and returns the one that has to go for it.
    pub fn insert(&mut self, key: K, origin: Origin, now: Instant) -> Option<K> {
        self.insert_within(self.limit.min(most_pending() as usize), key, origin, now)
    }

    fn insert_within(&mut self, limit: usize, key: K, origin: Origin, now: Instant) -> Option<K> {
        let displaced = (self.arrivals.len() >= limit)
            .then(|| self.by_origin.values().max_by_key(|keys| keys.len())?.first().copied());
        self.arrivals.insert(key, (origin, now));
        self.by_origin.entry(origin).or_default().insert(key);
        displaced.flatten()
    }

    /// The peer has said more about where it comes from.
    pub fn set_origin(&mut self, key: K, origin: Origin) {
        if let Some(&(_, since)) = self.arrivals.get(&key) {
            self.remove(key);
            self.insert_within(usize::MAX, key, origin, since);
        }
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.arrivals.len()
    }

    /// The peer has introduced itself, or has gone.
    pub fn remove(&mut self, key: K) {
        if let Some((origin, _)) = self.arrivals.remove(&key)
            && self.by_origin.get_mut(&origin).is_some_and(|it| it.remove(&key) && it.is_empty())
        {
            self.by_origin.remove(&origin);
        }
    }

    /// The one to drop when descriptors have run out, if any has had time to speak.
    pub fn oldest_pending(&self, now: Instant) -> Option<K> {
        let (&key, &(_, since)) = self.arrivals.first_key_value()?;
        (now >= since + GRACE).then_some(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_displaces_only_itself() {
        let (mut pending, now) = (PendingHandshakes::default(), Instant::now());
        assert_eq!(pending.insert_within(4, 0, "honest", now), None);
        for key in 1..100 {
            let displaced = pending.insert_within(4, key, "flood", now);
            assert_eq!(displaced, (key >= 4).then(|| key - 3));
            displaced.into_iter().for_each(|key| pending.remove(key));
        }
        assert_eq!(
            (pending.oldest_pending(now), pending.oldest_pending(now + GRACE)),
            (None, Some(0))
        );
    }
}
