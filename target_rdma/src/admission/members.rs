//! The connections that a volume has accepted, and whom each has to wait for.

use std::collections::{BTreeMap, BTreeSet};

use zcstore_protocol::control::ClientId;

use super::events::Applicant;

pub struct Member {
    pub applicant: Applicant,
    /// It has made a claim that its client will not know of until it has been admitted.
    pub has_unannounced_claim: bool,
    pub is_fenced: bool,
    pub has_shut_down: bool,
    /// A later controller on its path has been lost, for which its shutdown does not speak.
    pub has_lost_successor: bool,
    /// If its controller was its host's only one when it connected: the volume's writers until then.
    pub alone_since: Option<History>,
}

/// Changes whenever a writer is admitted to a volume that has none, or a claim moves.
pub type History = ((u64, u64), u64);

pub struct Members<K> {
    all: BTreeMap<K, Member>,
    by_client: BTreeMap<ClientId, BTreeSet<K>>,
    /// Those that are not being fenced: any number that share the volume, or one that has claimed it.
    writers: BTreeSet<K>,
    fenced_writers: BTreeSet<K>,
    /// Those that have yet to be admitted, each with the ones that have to be gone by then.
    waiting: BTreeMap<K, BTreeSet<K>>,
}

impl<K: Copy + Ord> Members<K> {
    pub fn new() -> Self {
        let (all, by_client, writers, fenced_writers, waiting) = Default::default();
        Self { all, by_client, writers, fenced_writers, waiting }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn keys(&self) -> Vec<K> {
        self.all.keys().copied().collect()
    }

    pub fn of_client(&self, client: ClientId) -> impl Iterator<Item = (K, &Member)> {
        self.by_client.get(&client).into_iter().flatten().map(|key| (*key, &self.all[key]))
    }

    pub fn get_mut(&mut self, key: K) -> Option<&mut Member> {
        self.all.get_mut(&key)
    }

    /// The writers that are not being fenced.
    pub fn writers(&self) -> impl Iterator<Item = (K, &Applicant)> {
        self.writers.iter().map(|key| (*key, &self.all[key].applicant))
    }

    /// Those of which a change can still land.
    pub fn all_writers(&self) -> impl Iterator<Item = K> {
        self.writers.iter().chain(&self.fenced_writers).copied()
    }

    /// The older connections of its own client that an applicant takes the place of. An NVMe host
    /// keeps its other controllers, except the active one.
    pub fn replaced_by(&self, applicant: &Applicant) -> Vec<K> {
        let is_replaced = |old: &Applicant| match applicant.controller.zip(old.controller) {
            Some((new, known)) => {
                applicant.is_writer() && (old.is_writer() || new.number == known.number)
            }
            None => true,
        };
        let own = self.of_client(applicant.client.id);
        own.filter(|(_, member)| is_replaced(&member.applicant)).map(|(key, _)| key).collect()
    }

    /// Adds one that waits for those that it replaces, and if it writes, for every writer that is
    /// being fenced now.
    pub fn add(&mut self, key: K, member: Member) {
        let mut awaited = BTreeSet::from_iter(self.replaced_by(&member.applicant));
        self.by_client.entry(member.applicant.client.id).or_default().insert(key);
        if member.applicant.is_writer() {
            awaited.extend(&self.fenced_writers);
            self.writers.insert(key);
        }
        self.waiting.insert(key, awaited);
        self.all.insert(key, member);
    }

    /// Takes one off those that wait, if it has nobody left to wait for.
    pub fn next_to_admit(&mut self) -> Option<(K, &Applicant)> {
        let (&key, _) = self.waiting.iter().find(|(_, awaited)| awaited.is_empty())?;
        self.waiting.remove(&key);
        let member = self.all.get_mut(&key)?;
        member.has_unannounced_claim = false;
        Some((key, &member.applicant))
    }

    /// Returns whether that is news.
    pub fn fence(&mut self, key: K) -> bool {
        self.waiting.remove(&key);
        if self.writers.remove(&key) {
            self.fenced_writers.insert(key);
        }
        self.all.get_mut(&key).is_some_and(|member| !std::mem::replace(&mut member.is_fenced, true))
    }

    pub fn remove(&mut self, key: K) -> Option<Member> {
        self.fence(key);
        self.fenced_writers.remove(&key);
        for awaited in self.waiting.values_mut() {
            awaited.remove(&key);
        }
        let member = self.all.remove(&key)?;
        let client = member.applicant.client.id;
        if self.by_client.get_mut(&client).is_some_and(|own| own.remove(&key) && own.is_empty()) {
            self.by_client.remove(&client);
        }
        Some(member)
    }
}
