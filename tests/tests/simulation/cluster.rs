//! The lock of a multi-target volume, as Ceph behaves. It checks no write against the lock, and turns
//! away only a login that is on its blocklist, so all else is up to the targets.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use zcstore_volume::{LockOwner, LockState};

use crate::census::{self, events};
use crate::faults::{self, Fault, Incident, Manner, Path, Process};
use crate::timeline::{Time, at, ms, note, now};

/// How long a login that has fallen silent still seems to be there.
const WATCH_TIMEOUT: Duration = ms(300);
const FOR_GOOD: Time = Time::MAX;

events! {
    enum LockEvent {
        AbandonedLockBroken,
        LiveTargetsLockBroken,
        OutsiderYielded,
        OutsidersLockBroken,
        LockBrokenByOutsider,
        /// It came after the outsider's entry would have lapsed.
        LateWriteShutOut,
    }
}

pub type LoginId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum User {
    Target(usize),
    /// Such as an `rbd` command.
    Outsider(Manner),
}

struct Login {
    user: User,
    /// Whether it is on the list of holders.
    is_listed: bool,
    blocklisted_until: Time,
    /// When the entry that an outsider has given it lapses.
    lapse: Option<Time>,
    ended: Option<Time>,
}

#[derive(Default)]
pub struct Cluster {
    volume: usize,
    owner: Option<LoginId>,
    logins: Vec<Login>,
    /// The users of the logins that targets have blocklisted while those were in use.
    pub victims: Vec<User>,
}

impl Cluster {
    /// Schedules the script's outsiders.
    pub fn start(volume: usize) -> Arc<Mutex<Self>> {
        let cluster = Arc::new(Mutex::new(Self { volume, ..Self::default() }));
        for incident in faults::script() {
            if let Fault::Outsider(manner) = incident.fault {
                let cluster = cluster.clone();
                at(incident.from, move || intrude(cluster, manner, incident));
            }
        }
        cluster
    }

    pub fn log_in(&mut self, user: User) -> LoginId {
        let (is_listed, blocklisted_until, lapse, ended) = Default::default();
        self.logins.push(Login { user, is_listed, blocklisted_until, lapse, ended });
        self.logins.len() - 1
    }

    /// What it has sent may still arrive.
    pub fn give_up(&mut self, login: LoginId) {
        self.logins[login].ended.get_or_insert(now());
    }

    pub fn is_blocklisted(&self, login: LoginId) -> bool {
        now() < self.logins[login].blocklisted_until
    }

    pub fn note_refused_write(&self, login: LoginId) {
        let has_lapsed = self.logins[login].lapse.is_some_and(|lapse| lapse < now());
        census::record_if(has_lapsed, LockEvent::LateWriteShutOut);
    }

    /// Whether it seems to be alive.
    pub fn is_watching(&self, login: LoginId) -> bool {
        let is_long_ago = |time| time + WATCH_TIMEOUT < now();
        let is_silent = |target| {
            let silences =
                [Fault::Freeze(Process::Target(target)), Fault::Cut(Path::Storage(target))];
            faults::any(|incident| {
                silences.contains(&incident.fault) && incident.is_on() && is_long_ago(incident.from)
            })
        };
        let Login { user, ended, .. } = self.logins[login];
        !self.is_blocklisted(login)
            && !ended.is_some_and(is_long_ago)
            && !matches!(user, User::Target(target) if is_silent(target))
    }

    /// Whether a target has the lock, and would say so now.
    pub fn holder_answers(&self) -> bool {
        self.owner.is_some_and(|owner| match self.logins[owner] {
            Login { user: User::Target(target), ended: None, .. } => {
                !Process::Target(target).is_frozen()
                    && !faults::is_on(Fault::Cut(Path::Storage(target)))
            }
            _ => false,
        })
    }

    pub fn state_for(&self, login: LoginId) -> LockState {
        let name = |login: LoginId| LockOwner(login.to_string());
        match self.owner {
            Some(owner) if owner == login => LockState::Ours,
            Some(owner) if !self.is_watching(owner) => LockState::Abandoned(name(owner)),
            Some(owner) if self.logins[owner].is_listed => LockState::Target(name(owner)),
            Some(owner) => LockState::Stranger(name(owner)),
            // Such a peer is about to take the lock, or has just released it.
            None => {
                match self.others_listed(login).into_iter().find(|&peer| self.is_watching(peer)) {
                    Some(peer) => LockState::Target(name(peer)),
                    None => LockState::Free,
                }
            }
        }
    }

    pub fn others_listed(&self, login: LoginId) -> Vec<LoginId> {
        let is_listed = |&other: &LoginId| other != login && self.logins[other].is_listed;
        (0..self.logins.len()).filter(is_listed).collect()
    }

    pub fn set_listed(&mut self, login: LoginId, is_listed: bool) {
        self.logins[login].is_listed = is_listed;
    }

    /// Asks for the lock, and returns whether it has got it.
    pub fn lock(&mut self, login: LoginId) -> bool {
        match self.owner.map(|owner| self.logins[owner].user) {
            None => {}
            Some(User::Outsider(Manner::Yields | Manner::Breaks)) => {
                census::record(LockEvent::OutsiderYielded)
            }
            Some(_) => return false,
        }
        self.note(login, "has the lock");
        self.owner = Some(login);
        true
    }

    pub fn unlock(&mut self, login: LoginId) {
        if self.owner.take_if(|owner| *owner == login).is_some() {
            self.note(login, "releases the lock");
        }
    }

    /// A login that has a short entry already keeps that.
    pub fn break_lock(&mut self, LockOwner(name): &LockOwner) {
        let Some(owner) = self.owner.take_if(|owner| owner.to_string() == *name) else { return };
        census::record(match self.logins[owner].user {
            User::Outsider(_) => LockEvent::OutsidersLockBroken,
            User::Target(_) if self.is_watching(owner) => LockEvent::LiveTargetsLockBroken,
            User::Target(_) => LockEvent::AbandonedLockBroken,
        });
        if !self.is_blocklisted(owner) {
            self.blocklist_for_good(owner);
        }
        self.set_listed(owner, true);
    }

    pub fn blocklist_for_good(&mut self, login: LoginId) {
        let Login { user, ended, blocklisted_until, .. } = self.logins[login];
        if blocklisted_until != FOR_GOOD {
            self.note(login, "is blocklisted for good");
            self.victims.extend(ended.is_none().then_some(user));
            self.logins[login].blocklisted_until = FOR_GOOD;
        }
    }

    fn note(&self, login: LoginId, what: &str) {
        let (volume, user) = (self.volume, self.logins[login].user);
        note(format_args!("volume {volume}: login {login}, of {user:?}, {what}"));
    }
}

/// An outsider gets the lock as soon as its manner lets it.
fn intrude(shared: Arc<Mutex<Cluster>>, manner: Manner, incident: Incident) {
    let mut cluster = shared.lock().unwrap();
    let mut leaves = incident.until;
    match cluster.owner {
        Some(owner) if manner == Manner::Breaks => {
            census::record(LockEvent::LockBrokenByOutsider);
            cluster.note(owner, "is blocklisted for a while");
            if !cluster.is_blocklisted(owner) {
                let login = &mut cluster.logins[owner];
                (login.blocklisted_until, login.lapse) = (incident.until, Some(incident.until));
            }
            leaves = leaves.min(now() + ms(50));
        }
        Some(_) => {
            let shared = shared.clone();
            if incident.is_on() {
                at(now() + ms(2), move || intrude(shared, manner, incident));
            }
            return;
        }
        None => {}
    }
    let (login, shared) = (cluster.log_in(User::Outsider(manner)), shared.clone());
    cluster.owner = None;
    cluster.lock(login);
    at(leaves, move || {
        let mut cluster = shared.lock().unwrap();
        cluster.unlock(login);
        cluster.give_up(login);
    });
}
