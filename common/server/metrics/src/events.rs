//! What has happened to a server as a whole, which is what an operator alerts on.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use zcstore_protocol::control::Cause;
use zcstore_protocol::control::pool::Space;

/// These are on the page from the start. An alert on a rise would miss a series' first count.
const USUAL_CAUSES: [Cause; 5] =
    [Cause::Denied, Cause::NoSuchVolume, Cause::Claimed, Cause::Shortage, Cause::Evicted];

/// Counts that change too rarely to need atomics.
#[derive(Clone, Debug)]
pub struct Events {
    /// By the label of their cause.
    pub(crate) refusals: BTreeMap<String, u64>,
    pub(crate) reloads: u64,
    pub(crate) failed_reloads: u64,
    pub(crate) has_last_reload_failed: bool,
    pub(crate) relinks: u64,
    /// A relay's time without one of its targets.
    pub(crate) link_downtime: Downtime,
    /// A relay's targets, and whether each is up.
    pub(crate) targets: Vec<(String, bool)>,
    /// A target's, by name. One that is unavailable has no figures.
    pub(crate) pools: BTreeMap<String, Option<Space>>,
    /// A target's, by the names that they are shown with.
    pub(crate) volumes: BTreeMap<String, VolumeHealth>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct VolumeHealth {
    pub problem: Option<(Cause, String)>,
    pub downtime: Downtime,
    pub oldest_request: Duration,
}

/// Adds up outages.
#[derive(Clone, Debug, Default)]
pub(crate) struct Downtime {
    since: Option<Instant>,
    earlier: Duration,
}

impl Downtime {
    fn set_up(&mut self, is_up: bool, now: Instant) {
        *self = Self { since: (!is_up).then_some(now), earlier: self.total(now) };
    }

    pub fn is_up(&self) -> bool {
        self.since.is_none()
    }

    pub fn total(&self, now: Instant) -> Duration {
        self.earlier + self.since.map_or(Duration::ZERO, |since| now - since)
    }
}

impl Default for Events {
    fn default() -> Self {
        Self {
            refusals: USUAL_CAUSES.map(|it| (label(it), 0)).into(),
            reloads: 0,
            failed_reloads: 0,
            has_last_reload_failed: false,
            relinks: 0,
            link_downtime: Downtime::default(),
            targets: Vec::new(),
            pools: BTreeMap::new(),
            volumes: BTreeMap::new(),
        }
    }
}

impl Events {
    /// A link, a connection or a call has been refused.
    pub fn note_refusal(&mut self, cause: Cause) {
        *self.refusals.entry(label(cause)).or_default() += 1;
    }

    /// A reload has ended.
    pub fn note_reload(&mut self, has_failed: bool) {
        self.reloads += 1;
        self.failed_reloads += u64::from(has_failed);
        self.has_last_reload_failed = has_failed;
    }

    /// A relay has a link again that it had lost.
    pub fn note_relink(&mut self) {
        self.relinks += 1;
    }

    /// Says which of a relay's targets have all their links.
    pub fn set_targets(&mut self, targets: Vec<(String, bool)>, now: Instant) {
        self.link_downtime.set_up(targets.iter().all(|(_, is_up)| *is_up), now);
        self.targets = targets;
    }

    /// Says which pools a target has.
    pub fn set_pools(&mut self, pools: BTreeMap<String, Option<Space>>) {
        self.pools = pools;
    }

    /// Says for how long a request has been waiting for a volume's storage.
    pub fn set_oldest_request(&mut self, volume: &str, age: Duration) {
        self.volumes.entry(volume.into()).or_default().oldest_request = age;
    }

    /// Says what is wrong with a volume now. Returns whether that is news.
    pub fn set_volume_problem(
        &mut self,
        volume: &str,
        problem: Option<(Cause, &str)>,
        now: Instant,
    ) -> bool {
        let health = self.volumes.entry(volume.into()).or_default();
        let problem = problem.map(|(cause, why)| (cause, why.to_owned()));
        health.downtime.set_up(problem.is_none(), now);
        std::mem::replace(&mut health.problem, problem) != health.problem
    }

    /// Forgets the volumes that are no longer served.
    pub fn retain_volumes(&mut self, is_served: impl Fn(&str) -> bool) {
        self.volumes.retain(|name, _| is_served(name));
    }
}

pub(crate) fn label(cause: Cause) -> String {
    let mut label = String::new();
    for letter in format!("{cause:?}").chars() {
        if letter.is_uppercase() && !label.is_empty() {
            label.push('_');
        }
        label.push(letter.to_ascii_lowercase());
    }
    label
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn downtime_adds_up_over_outages_and_grows_during_one() {
        let (mut events, start) = (Events::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        for (seconds, is_linked) in [(0, false), (1, false), (3, true), (10, true), (20, false)] {
            events.set_targets(vec![("a".into(), true), ("b".into(), is_linked)], at(seconds));
        }
        assert_eq!(events.link_downtime.total(at(25)), Duration::from_secs(8));
    }
}
