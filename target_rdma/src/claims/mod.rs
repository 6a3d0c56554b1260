//! Who may write one volume, and when a new connection may start. It does no I/O and reads no clock.
//!
//! A volume has any number of writers that share it, or the connections of one claim. Three rules
//! keep an old write from landing over a newer one:
//!
//! 1. A client's new connection fences its older ones, and a take-over fences the present writers.
//! 2. A new writer waits until no writer that is being fenced has anything in flight.
//! 3. The claim is stored before its writer is admitted, and a client resumes only if the claim is
//!    still its own (`refusals.rs`).

mod lock;
mod record;
mod refusals;
mod request;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use zcstore_protocol::control::{Admission, ClientId, Fault, Generation, Intent, VolumeId};
use zcstore_volume::{ClaimRecord, Evictions, StoredClaim};

pub use self::lock::lock_to_break;
use self::record::{next_record, take_overs, writer_of};
pub use self::refusals::evicted;
pub use self::request::{ClaimRequest, Writer};

/// Connections of one claim without a client id. Each new one has all the others' links probed.
const MAX_OF_ONE_CLAIM: usize = 64;

/// What follows from a request that is accepted.
#[derive(Debug)]
pub struct Consequences<K> {
    /// Connections that have to be ended, each with its reason.
    pub to_fence: Vec<(K, Fault)>,
    /// Connections with the same claim that may be the request's lost ones. It has no client id
    /// to tell, and waits for each until that is gone or is [known to live](Claims::note_alive).
    pub to_probe: Vec<K>,
}

/// What the target has to do next for a volume.
#[derive(Debug, PartialEq, Eq)]
pub enum Step<K> {
    /// Store this connection's claim, and then call [`Claims::note_stored`].
    Store(K, ClaimRecord),
    /// Answer this connection's `Open`.
    Admit(K, Option<Admission>),
}

/// Sets of connections that have to be found without looking at all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    Waiting,
    SharedWriters,
    ExclusiveWriters,
    /// Writers that are being fenced. They are in none of the groups above.
    FencedWriters,
    Client(ClientId),
}

struct Member<K> {
    request: ClaimRequest,
    /// The connections that have to be gone before it is admitted.
    awaited: BTreeSet<K>,
    is_fenced: bool,
}

/// One volume's connections, each named by a `K`.
pub struct Claims<K> {
    volume: VolumeId,
    members: BTreeMap<K, Member<K>>,
    groups: BTreeMap<Group, BTreeSet<K>>,
    record: StoredClaim,
    evictions: Evictions,
    is_storing: bool,
    /// The last writer, and how often that has changed in this run. The stored claim counts as the
    /// first, so a client that cannot resume by its id still sees that another has been there.
    last_writer: Option<Writer>,
    handovers: u64,
}

impl<K: Copy + Ord> Claims<K> {
    pub fn new(volume: VolumeId, record: StoredClaim, evictions: Evictions) -> Self {
        let (members, groups) = Default::default();
        let (last_writer, handovers) =
            (record.record().map(writer_of), (record != StoredClaim::None).into());
        Self {
            volume,
            members,
            groups,
            record,
            evictions,
            is_storing: false,
            last_writer,
            handovers,
        }
    }

    /// A shared volume has been found to be this one.
    pub fn set_volume(&mut self, volume: VolumeId) {
        self.volume = volume;
    }

    /// This target has just got a shared volume's lock, and others may have had it meanwhile.
    pub fn adopt(&mut self, record: StoredClaim) {
        let writer = record.record().map(writer_of);
        self.handovers += u64::from(std::mem::replace(&mut self.last_writer, writer) != writer);
        self.record = record;
    }

    /// Refuses a client from now on. Its connections have yet to be fenced.
    pub fn evict(&mut self, client: ClientId) {
        self.evictions.add(client);
    }

    /// Whether any connection may write.
    pub fn has_writer(&self) -> bool {
        self.group(Group::SharedWriters).chain(self.group(Group::ExclusiveWriters)).next().is_some()
    }

    /// Whether a request would take the place of a connection that is there.
    pub fn would_replace(&self, request: &ClaimRequest) -> bool {
        request.client.is_some_and(|client| {
            self.connections_of(client.id).next().is_some()
                || (client.intent == Intent::TakeOver
                    && !self.conflicting(request.writer).is_empty())
        })
    }

    /// Adds a connection to those that wait, or refuses it and changes nothing.
    pub fn add(&mut self, key: K, request: ClaimRequest) -> Result<Consequences<K>, Fault> {
        if request.client_id().is_some_and(|id| self.evictions.contains(id)) {
            return Err(evicted());
        }
        let own: BTreeSet<_> =
            request.client.iter().flat_map(|it| self.connections_of(it.id)).collect();
        let conflicting = self.conflicting(request.writer);
        let holder = conflicting.first().map(|key| &self.members[key].request);
        let own_epochs = own.iter().filter_map(|key| self.members[key].request.client);
        refusals::check(
            &request,
            self.volume,
            self.record,
            own_epochs.map(|it| it.epoch).max(),
            holder,
        )?;

        let takes_over = request.client.is_some_and(|it| it.intent == Intent::TakeOver);
        if let Some(conflict) = conflicting.iter().find(|key| !takes_over && !own.contains(key)) {
            return Err(refusals::claimed(&self.members[conflict].request));
        }
        let to_probe: Vec<_> = match (request.writer, request.client) {
            (Some(Writer::Exclusive(_)), None) => self.group(Group::ExclusiveWriters).collect(),
            _ => Vec::new(),
        };
        if to_probe.len() >= MAX_OF_ONE_CLAIM {
            return Err(refusals::too_many_connections(MAX_OF_ONE_CLAIM));
        }
        let superseded = own.iter().map(|&key| (key, refusals::superseded()));
        let replaced = conflicting.iter().map(|&key| (key, refusals::taken_over(Some(&request))));
        let mut to_fence: Vec<_> = superseded.chain(replaced).collect();
        to_fence.retain(|&(key, _)| self.fence(key));

        let fenced = request.writer.into_iter().flat_map(|_| self.group(Group::FencedWriters));
        let awaited = fenced.chain(own).chain(to_probe.iter().copied()).collect();
        for group in groups_of(&request) {
            self.groups.entry(group).or_default().insert(key);
        }
        self.members.insert(key, Member { request, awaited, is_fenced: false });
        Ok(Consequences { to_fence, to_probe })
    }

    /// A client's connections, with those that came through a relay that drops the client id.
    fn connections_of(&self, client: ClientId) -> impl Iterator<Item = K> {
        let has_its_claim =
            move |key: &K| self.members[key].request.writer == Some(Writer::Exclusive(client));
        self.group(Group::Client(client))
            .chain(self.group(Group::ExclusiveWriters).filter(has_its_claim))
    }

    /// The present writers that cannot write beside `writer`.
    fn conflicting(&self, writer: Option<Writer>) -> Vec<K> {
        let Some(writer) = writer else { return Vec::new() };
        let shared = self.group(Group::SharedWriters).take_while(|_| writer != Writer::Shared);
        let exclusive = self.group(Group::ExclusiveWriters);
        shared
            .chain(exclusive.filter(|key| self.members[key].request.writer != Some(writer)))
            .collect()
    }

    /// A connection starts nothing more. Returns whether that is news.
    pub fn fence(&mut self, key: K) -> bool {
        let Some(member) = self.members.get_mut(&key).filter(|it| !it.is_fenced) else {
            return false;
        };
        member.is_fenced = true;
        if member.request.writer.is_some() {
            self.groups.entry(Group::FencedWriters).or_default().insert(key);
        }
        for group in [Group::Waiting, Group::SharedWriters, Group::ExclusiveWriters] {
            self.leave_group(group, key);
        }
        true
    }

    /// Nothing of a connection can land any more.
    pub fn remove(&mut self, key: K) {
        let Some(member) = self.members.remove(&key) else { return };
        for group in groups_of(&member.request).chain([Group::FencedWriters]) {
            self.leave_group(group, key);
        }
        for waiting in self.groups.get(&Group::Waiting).into_iter().flatten() {
            self.members.get_mut(waiting).into_iter().for_each(|it| _ = it.awaited.remove(&key));
        }
    }

    /// The link of `other`, for which `key` waits, is still there.
    pub fn note_alive(&mut self, key: K, other: K) {
        if self.members.get(&other).is_some_and(|it| !it.is_fenced)
            && let Some(member) = self.members.get_mut(&key)
        {
            member.awaited.remove(&other);
        }
    }

    pub fn is_storing(&self) -> bool {
        self.is_storing
    }

    pub fn note_stored(&mut self) {
        self.is_storing = false;
    }

    /// Call after any of the others, until it has nothing more.
    pub fn next_step(&mut self) -> Option<Step<K>> {
        let is_ready = |key: &K| {
            let Member { request, awaited, .. } = &self.members[key];
            awaited.is_empty() && !(self.is_storing && request.writer.is_some())
        };
        let key = self.group(Group::Waiting).find(is_ready)?;
        let request = &mut self.members.get_mut(&key)?.request;
        if let Some(writer) = request.writer {
            let record = next_record(self.record, writer, request.client);
            // A take-over is counted once.
            request.client.iter_mut().for_each(|it| it.intent = Intent::New);
            if std::mem::replace(&mut self.record, StoredClaim::Some(record)) != self.record {
                self.is_storing = true;
                return Some(Step::Store(key, record));
            }
            self.handovers += u64::from(self.last_writer.replace(writer) != Some(writer));
        }
        let (volume, take_overs) = (self.volume, take_overs(self.record));
        let admission = request.client.map(|it| Admission {
            volume,
            epoch: it.epoch,
            generation: Generation(take_overs),
        });
        self.leave_group(Group::Waiting, key);
        Some(Step::Admit(key, admission))
    }

    fn group(&self, group: Group) -> impl Iterator<Item = K> {
        self.groups.get(&group).into_iter().flatten().copied()
    }

    fn leave_group(&mut self, group: Group, key: K) {
        if self.groups.get_mut(&group).is_some_and(|keys| keys.remove(&key) && keys.is_empty()) {
            self.groups.remove(&group);
        }
    }
}

/// The groups that a connection starts in.
fn groups_of(request: &ClaimRequest) -> impl Iterator<Item = Group> + use<> {
    let writers = request.writer.map(|writer| match writer {
        Writer::Shared => Group::SharedWriters,
        Writer::Exclusive(_) => Group::ExclusiveWriters,
    });
    [Some(Group::Waiting), writers, request.client.map(|it| Group::Client(it.id))]
        .into_iter()
        .flatten()
}
