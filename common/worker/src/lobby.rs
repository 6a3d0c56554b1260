//! Peers that have connected and not yet said who they are.
//!
//! Each has a deadline, but until then it holds a descriptor. So there are only so many seats, and
//! a newcomer that finds them all taken gets the one that the most insistent origin has held
//! longest. An honest peer needs its seat for a round trip or two.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use zcstore_os::host;
use zcstore_protocol::limits::MAX_NEWCOMERS;

/// How long a newcomer may keep a descriptor that another needs.
const GRACE: Duration = Duration::from_millis(250);

/// The newcomers, by keys that rise with their time of arrival.
#[derive(Debug)]
pub struct Lobby<K, Origin> {
    seated: BTreeMap<K, (Origin, Instant)>,
    by_origin: BTreeMap<Origin, BTreeSet<K>>,
}

impl<K: Copy + Ord, Origin: Copy + Ord> Default for Lobby<K, Origin> {
    fn default() -> Self {
        Self { seated: BTreeMap::new(), by_origin: BTreeMap::new() }
    }
}

impl<K: Copy + Ord, Origin: Copy + Ord> Lobby<K, Origin> {
    /// Seats a newcomer, and returns the one that has to go for it.
    pub fn enter(&mut self, key: K, origin: Origin, now: Instant) -> Option<K> {
        // Most descriptors are left to the peers that are being served.
        self.enter_with(
            (host::descriptor_limit() / 4).min(MAX_NEWCOMERS as u64) as usize,
            key,
            origin,
            now,
        )
    }

    fn enter_with(&mut self, seats: usize, key: K, origin: Origin, now: Instant) -> Option<K> {
        let displaced = (self.seated.len() >= seats)
            .then(|| self.by_origin.values().max_by_key(|keys| keys.len())?.first().copied());
        self.seated.insert(key, (origin, now));
        self.by_origin.entry(origin).or_default().insert(key);
        displaced.flatten()
    }

    /// How many are seated.
    pub fn seated(&self) -> usize {
        self.seated.len()
    }

    /// The peer has introduced itself, or has gone.
    pub fn leave(&mut self, key: K) {
        if let Some((origin, _)) = self.seated.remove(&key)
            && self.by_origin.get_mut(&origin).is_some_and(|it| it.remove(&key) && it.is_empty())
        {
            self.by_origin.remove(&origin);
        }
    }

    /// The one to drop when descriptors have run out, if any has had time to speak.
    pub fn loiterer(&self, now: Instant) -> Option<K> {
        let (&key, &(_, since)) = self.seated.first_key_value()?;
        (now >= since + GRACE).then_some(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_displaces_only_itself() {
        let (mut lobby, now) = (Lobby::default(), Instant::now());
        assert_eq!(lobby.enter_with(4, 0, "honest", now), None);
        for key in 1..100 {
            let displaced = lobby.enter_with(4, key, "flood", now);
            assert_eq!(displaced, (key >= 4).then(|| key - 3));
            displaced.into_iter().for_each(|key| lobby.leave(key));
        }
        assert_eq!((lobby.loiterer(now), lobby.loiterer(now + GRACE)), (None, Some(0)));
    }
}
