//! Tells a control thread which of its many sockets and deadlines need attention.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

use slab::Slab;
use zcstore_os::{Clock, Event, Poller};

/// How often a source that has no event is visited.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// When to try a listener again after `accept` failed, since no new event will say.
pub const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// A set of sources, each named by a key. A visit may be spurious, but none is ever missed.
#[derive(Debug)]
pub struct Reactor<K> {
    poller: Poller,
    keys: Slab<K>,
    tokens: BTreeMap<K, usize>,
    eventless: BTreeSet<K>,
    deadlines: BTreeMap<K, Instant>,
    schedule: BTreeSet<(Instant, K)>,
    due: BTreeSet<K>,
}

impl<K: Copy + Ord> Reactor<K> {
    /// One with no sources.
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            poller: Poller::new()?,
            keys: Slab::new(),
            tokens: BTreeMap::new(),
            eventless: BTreeSet::new(),
            deadlines: BTreeMap::new(),
            schedule: BTreeSet::new(),
            due: BTreeSet::new(),
        })
    }

    /// Visits `key` now and whenever `event` signals, or all the time if that cannot be had.
    pub fn watch(&mut self, key: K, event: Option<Event<'_>>) {
        let token = *self.tokens.entry(key).or_insert_with(|| self.keys.insert(key));
        if event.is_none_or(|event| self.poller.watch(event, token as u64).is_err()) {
            self.eventless.insert(key);
        }
        self.revisit(key);
    }

    /// Drops a source.
    pub fn forget(&mut self, key: K, event: Option<Event<'_>>) {
        if let Some(event) = event {
            self.poller.forget(event);
        }
        if let Some(token) = self.tokens.remove(&key) {
            self.keys.remove(token);
        }
        self.eventless.remove(&key);
        self.due.remove(&key);
        self.set_deadline(key, None);
    }

    /// Visits `key` in the next step.
    pub fn revisit(&mut self, key: K) {
        self.due.insert(key);
    }

    /// Visits `key` once at `deadline`, in place of any earlier deadline.
    pub fn set_deadline(&mut self, key: K, deadline: Option<Instant>) {
        if let Some(old) = self.deadlines.remove(&key) {
            self.schedule.remove(&(old, key));
        }
        if let Some(deadline) = deadline {
            self.deadlines.insert(key, deadline);
            self.schedule.insert((deadline, key));
        }
    }

    /// The sources to visit now, in the order of their keys.
    pub fn take_due(&mut self, now: Instant) -> BTreeSet<K> {
        self.poller.collect(false, |token| self.due.extend(self.keys.get(token as usize)));
        while let Some(&(_, key)) = self.schedule.first().filter(|(at, _)| *at <= now) {
            self.set_deadline(key, None);
            self.due.insert(key);
        }
        self.due.extend(&self.eventless);
        std::mem::take(&mut self.due)
    }

    /// Waits until a source may be due.
    pub fn sleep(&self, clock: &dyn Clock) {
        if !self.due.is_empty() {
            return;
        }
        let mut timeout = if self.eventless.is_empty() { Duration::MAX } else { POLL_INTERVAL };
        if let Some((deadline, _)) = self.schedule.first() {
            timeout = timeout.min(deadline.saturating_duration_since(clock.now()));
        }
        clock.pause(Some(self.poller.event()), timeout);
    }
}
