//! Who has the volume, judged only by what writers and the operator have done and seen.
//!
//! A *turn* is the time for which a writer's users rely on the volume being as they left it. It lasts
//! through reconnects and restarts. A reboot ends it, and so does a start that is allowed to be afresh.

use std::cell::RefCell;

use zcstore_client::{Cause, Error};

use super::script::{Kind, Part};
use crate::census::{self, events};
use crate::faults::{self, Fault, Process};
use crate::gateway::REFRESH;
use crate::timeline::{Time, now};

events! {
    enum RightsEvent {
        TakenOver,
        SharedWriterKeptFromResuming,
        TransientClaimLost,
        DisplacedByClone,
        ReleasedByOperator,
        Evicted,
    }
}

thread_local! {
    static RIGHTS: RefCell<Rights> = RefCell::default();
}

pub fn reset() {
    RIGHTS.take();
}

pub fn with<T>(act: impl FnOnce(&mut Rights) -> T) -> T {
    RIGHTS.with_borrow_mut(act)
}

/// Names one state, from its creation until it is removed.
pub type ClientNumber = usize;
pub type TurnId = usize;

struct Client {
    /// The client whose state it has begun with. That is itself, unless it is a clone.
    original: ClientNumber,
    is_eviction_asked: bool,
    evicted: Option<Time>,
}

struct Turn {
    client: ClientNumber,
    process: Process,
    part: Part,
    began: Time,
    admitted: Option<Time>,
    /// A request that it submitted at this time has been answered.
    last_served: Time,
    has_written: bool,
    is_closing: bool,
    released: Option<Time>,
    displaced_by: Option<TurnId>,
}

impl Turn {
    fn is_rival_of(&self, other: &Self) -> bool {
        self.part.kind != Kind::Shared || other.part.kind != Kind::Shared
    }

    fn was_admitted_before(&self, time: Time) -> bool {
        self.admitted.is_some_and(|admitted| admitted < time)
    }

    /// Whether a fault may have ended its connection since it was last served.
    fn is_troubled(&self) -> bool {
        faults::any(|incident| {
            let is_harmless = match incident.fault {
                Fault::Freeze(process) | Fault::Kill(process) | Fault::PowerCut(process) => {
                    matches!(process, Process::Initiator(_)) && process != self.process
                }
                fault => matches!(fault, Fault::Pause(_) | Fault::Release | Fault::Evict),
            };
            !is_harmless && self.last_served < incident.over() + REFRESH
        })
    }
}

#[derive(Default)]
pub struct Rights {
    clients: Vec<Client>,
    turns: Vec<Turn>,
    pub is_release_asked: bool,
}

impl Rights {
    pub fn add_client(&mut self, original: Option<ClientNumber>) -> ClientNumber {
        let number = self.clients.len();
        let original = original.unwrap_or(number);
        self.clients.push(Client { original, is_eviction_asked: false, evicted: None });
        number
    }

    pub fn begin_turn(&mut self, client: ClientNumber, process: Process, part: Part) -> TurnId {
        self.turns.push(Turn {
            client,
            process,
            part,
            began: now(),
            admitted: None,
            last_served: now(),
            has_written: false,
            is_closing: false,
            released: None,
            displaced_by: None,
        });
        self.turns.len() - 1
    }

    /// It has a connection, which it asked for no earlier than `dialled`.
    pub fn note_connection(&mut self, id: TurnId, dialled: Time) {
        let Turn { client, released, began, .. } = self.turns[id];
        let is_before = |time: Option<Time>| time.is_some_and(|time| time < dialled);
        // A client that finds its id to be a clone's takes another.
        let is_evicted = is_before(self.clients[client].evicted) && !self.has_clone(client);
        assert!(!is_evicted, "client {client} is admitted after its eviction");
        assert!(!is_before(released), "turn {id} resumes after its release");
        if self.turns[id].admitted.is_none() {
            self.turns[id].admitted = Some(now());
            self.displace(id, |earlier| earlier.was_admitted_before(began));
        }
    }

    /// One of its writes lands. So two rivals never write at once, and never take turns.
    pub fn note_landing(&mut self, id: TurnId) {
        if let Some(rival) = self.turns[id].displaced_by {
            panic!("a write of turn {id} lands after turn {rival} has had the volume");
        }
        if !std::mem::replace(&mut self.turns[id].has_written, true) {
            self.displace(id, |earlier| earlier.has_written);
        }
    }

    fn displace(&mut self, id: TurnId, is_earlier: impl Fn(&Turn) -> bool) {
        for other in (0..self.turns.len()).filter(|&other| other != id) {
            let (old, new) = (&self.turns[other], &self.turns[id]);
            if old.displaced_by.is_none() && is_earlier(old) && old.is_rival_of(new) {
                let is_fair = old.client == new.client || self.may_lose(other);
                assert!(is_fair, "turn {id} gets the volume, which turn {other} should have kept");
                let is_clone = self.are_clones(old.client, new.client);
                census::record_if(is_clone, RightsEvent::DisplacedByClone);
                self.turns[other].displaced_by = Some(id);
            }
        }
    }

    pub fn note_service(&mut self, id: TurnId, submitted: Time) {
        self.turns[id].last_served = self.turns[id].last_served.max(submitted);
    }

    pub fn note_closing(&mut self, id: TurnId) {
        self.turns[id].is_closing = true;
    }

    pub fn note_eviction_asked(&mut self, client: ClientNumber) {
        self.clients[client].is_eviction_asked = true;
    }

    pub fn note_eviction(&mut self, client: ClientNumber) {
        self.clients[client].evicted.get_or_insert(now());
    }

    /// A release that was `asked` for has succeeded.
    pub fn note_release(&mut self, asked: Time) {
        for turn in self.turns.iter_mut().filter(|turn| turn.was_admitted_before(asked)) {
            turn.released.get_or_insert(now());
        }
    }

    fn are_clones(&self, one: ClientNumber, other: ClientNumber) -> bool {
        one != other && self.clients[one].original == self.clients[other].original
    }

    fn has_clone(&self, client: ClientNumber) -> bool {
        (0..self.clients.len()).any(|other| self.are_clones(client, other))
    }

    fn may_be_evicted(&self, client: ClientNumber) -> bool {
        let original = self.clients[client].original;
        self.clients.iter().any(|other| other.original == original && other.is_eviction_asked)
    }

    /// Whether anything has happened that may cost a turn the volume.
    fn may_lose(&self, id: TurnId) -> bool {
        let turn = &self.turns[id];
        let others = || self.turns.iter().filter(|other| other.client != turn.client);
        let is_taken_over =
            others().any(|other| other.part.takes_over && !other.was_admitted_before(turn.began));
        let is_taken_while_away = match turn.part.kind {
            Kind::Export | Kind::Clone => self.has_clone(turn.client),
            Kind::Put | Kind::Shared => others().any(|other| other.is_rival_of(turn)),
        };
        turn.is_closing
            || is_taken_over
            || self.may_be_evicted(turn.client)
            // It gives the volume up when it finds its writes lost.
            || (turn.is_troubled() && has_lost_cache())
            || (turn.is_troubled() && (is_taken_while_away || self.is_release_asked))
    }

    /// Whether a client has had the volume, has no reason to lose it, and has not been served lately.
    pub fn is_owed_service(&self, client: ClientNumber, since: Time) -> bool {
        let latest =
            self.turns.iter().rposition(|turn| turn.client == client && turn.admitted.is_some());
        latest.is_some_and(|id| !self.may_lose(id) && !self.was_served(id, since))
    }

    pub fn was_served(&self, id: TurnId, since: Time) -> bool {
        let Turn { began, last_served, .. } = self.turns[id];
        last_served > since.max(began)
    }

    /// Whether a take-over may be under way.
    pub fn is_taking_over(&self) -> bool {
        let lately = now().saturating_sub(REFRESH);
        self.turns.iter().any(|turn| turn.part.takes_over && !turn.was_admitted_before(lately))
    }

    /// A Disk has ended for good. If it `was_open`, it has had a connection.
    pub fn check_end(&self, id: TurnId, was_open: bool, error: &Error) {
        let Turn { client, part, admitted, released, .. } = self.turns[id];
        let is_fair = match error.cause() {
            Cause::Evicted => self.may_be_evicted(client),
            Cause::Superseded => self.has_clone(client),
            Cause::Rebooted => has_lost_cache(),
            Cause::TakenOver | Cause::OtherWriter | Cause::Claimed => {
                admitted.is_none() || self.may_lose(id)
            }
            // A first connection does not outlast these, so the supervisor tries again.
            Cause::Disconnected | Cause::TimedOut | Cause::Unreachable | Cause::ShuttingDown => {
                !was_open
            }
            Cause::OtherBoot | Cause::Locked | Cause::System | Cause::NoSpace => !was_open,
            _ => false,
        };
        assert!(is_fair, "turn {id} has ended for no good reason: {error}");
        census::record(match (error.cause(), part.kind) {
            (Cause::Evicted, _) => RightsEvent::Evicted,
            (Cause::TakenOver, _) => RightsEvent::TakenOver,
            (Cause::OtherWriter, _) if released.is_some() => RightsEvent::ReleasedByOperator,
            (Cause::OtherWriter, Kind::Shared) => RightsEvent::SharedWriterKeptFromResuming,
            (Cause::OtherWriter, Kind::Put) => RightsEvent::TransientClaimLost,
            _ => return,
        });
    }
}

fn has_lost_cache() -> bool {
    faults::any(|incident| {
        matches!(incident.fault, Fault::PowerCut(Process::Target(_)) | Fault::FailSync)
    })
}
