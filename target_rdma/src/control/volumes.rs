//! Joins each volume's admission machine to its storage and to its connections.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, mpsc};

use jiff::Timestamp;
use zcstore_protocol::control::link::Answer;
use zcstore_protocol::control::{Cause, Fault, Location, VolumeId};
use zcstore_volume::{Problem, StepOutcome, StorageEvent, StorageStep};

use super::connection::{ConnectionKey, Event, MapId, State};
use super::health::Stalls;
use super::pooled::PooledKey;
use super::surveying::Survey;
use super::{Message, Target};
use crate::admission::{self, Action, Admissions, CommandResult, unavailable};
use crate::catalog::{ServedVolume, VolumeKey};
use crate::qos::VolumeRates;
use crate::queue::HoldId;

/// A volume that is in the catalog, or is being used.
pub struct VolumeState {
    pub served: Arc<ServedVolume>,
    pub is_in_catalog: bool,
    /// If it is a pool's volume.
    pub pooled: Option<PooledKey>,
    pub rates: Option<Arc<VolumeRates>>,
    /// If it stands for a pool.
    pub survey: Survey,
    pub admissions: Admissions<ConnectionKey>,
    pub connections: BTreeSet<ConnectionKey>,
    /// Writers whose `Closed` waits for the lock's release. Their clients can then move to another
    /// target without having this one blocklisted.
    pub closed: Vec<ConnectionKey>,
    /// Who waits for each of the operators' commands, oldest first.
    pub commands: VecDeque<mpsc::Sender<CommandResult>>,
    pub latest_hold: HoldId,
    pub on_held: Option<mpsc::Sender<()>>,
    pub latest_map: MapId,
    pub unfinished_maps: usize,
    pub stalls: Stalls,
    /// Which volume relays have been told that it is.
    pub listed_id: Option<VolumeId>,
    pub has_had_writer: bool,
    is_unlocked: bool,
}

impl VolumeState {
    pub fn new(served: Arc<ServedVolume>, now: Timestamp) -> Self {
        let volume = &served.volume;
        let is_multi_target = volume.multi_target().is_some();
        Self {
            admissions: Admissions::new(
                volume.identity().id,
                volume.records(),
                is_multi_target,
                now,
            ),
            served,
            is_in_catalog: false,
            pooled: None,
            rates: None,
            survey: Survey::default(),
            connections: BTreeSet::new(),
            closed: Vec::new(),
            commands: VecDeque::new(),
            latest_hold: HoldId(0),
            on_held: None,
            latest_map: MapId::default(),
            unfinished_maps: 0,
            stalls: Stalls::default(),
            listed_id: None,
            has_had_writer: false,
            is_unlocked: false,
        }
    }

    pub fn location(&self) -> Location {
        let (volume, multi_target) = (&self.served.volume, self.served.volume.multi_target());
        let is_known = multi_target.map_or(!self.served.is_absent, |storage| storage.is_known());
        Location {
            id: match self.served.pool {
                Some(_) => self.survey.space.map(|space| space.id),
                None => is_known.then(|| volume.identity().id),
            },
            is_shared: self.served.is_multi_target(),
            has_lock: self.admissions.has_lock(),
        }
    }

    pub fn problem(&self) -> Option<Problem> {
        let unreadable = || Problem {
            cause: Cause::Claimed,
            why: "its claim cannot be read, so it takes no writer until a take-over or a release"
                .into(),
        };
        let of_storage = self
            .served
            .volume
            .problem()
            .or_else(|| self.stalls.problem())
            .or(self.survey.problem.clone());
        of_storage.or_else(|| self.admissions.is_claim_unreadable().then(unreadable))
    }

    /// What its clients are told, if none of them can use it. A multi-target volume says so itself,
    /// in its steps and events.
    pub fn unavailability(&self) -> Option<Fault> {
        let volume = &self.served.volume;
        volume.problem().filter(|_| volume.multi_target().is_none()).as_ref().map(unavailable)
    }

    /// Whether it has been written, and its file has been deleted or replaced since.
    pub fn is_astray(&self) -> bool {
        self.has_had_writer
            && self.unavailability().is_some_and(|fault| fault.cause() == Cause::Unavailable)
    }

    /// Whether it has no connection, and nothing left to do for one.
    pub fn is_at_rest(&self) -> bool {
        self.connections.is_empty() && self.admissions.is_at_rest()
    }
}

impl Target {
    /// Starts to serve a volume, unless that is being served.
    pub(super) fn add_volume(&mut self, served: &Arc<ServedVolume>) -> &mut VolumeState {
        let now = self.date();
        self.volumes.entry(served.key).or_insert_with(|| {
            self.fair_share.add_own(served.footprint());
            if let Some(storage) = served.volume.multi_target() {
                let (mailbox, key) = (self.mailbox.sender(), served.key);
                storage
                    .subscribe(Box::new(move |event| mailbox.send(Message::Storage(key, event))));
                served.capacity.reset(served.volume.geometry().capacity);
            }
            VolumeState::new(served.clone(), now)
        })
    }

    /// Dropping the result may block.
    pub(super) fn remove_volume(&mut self, key: VolumeKey) -> Option<VolumeState> {
        self.volumes
            .remove(&key)
            .inspect(|volume| self.fair_share.remove_own(volume.served.footprint()))
    }

    /// Gives a volume's admission machine an event, and does what it says.
    pub(super) fn tell_admissions(
        &mut self,
        id: VolumeKey,
        event: admission::Event<ConnectionKey>,
    ) {
        // Its storage may have news after the volume has gone.
        let Some(volume) = self.volumes.get_mut(&id) else { return };
        let mut for_connection = |key, event| self.events.push_back((key, event));
        for action in volume.admissions.handle(event) {
            match action {
                Action::Admit { key, admission, has_lasting_claim } => {
                    for_connection(key, Event::Admitted { admission, has_lasting_claim })
                }
                Action::Refuse(key, fault) => for_connection(key, Event::Refused(fault)),
                Action::End(key, fault) => for_connection(key, Event::End(fault)),
                Action::Released(key, result) => for_connection(key, Event::Released(result)),
                Action::Start(step) => {
                    volume.stalls.on_step_started(&step, self.now);
                    let mailbox = self.mailbox.sender();
                    let done = move |outcome| mailbox.send(Message::StepEnded(id, outcome));
                    volume.served.volume.start(step, Box::new(done));
                }
                // Whoever asked for these two may have stopped waiting.
                Action::CommandEnded(result) => {
                    drop(volume.commands.pop_front().map(|operator| operator.send(result)))
                }
                Action::WritesHeld => _ = volume.on_held.take().map(|operator| operator.send(())),
                Action::Hold(key) => for_connection(key, Event::Hold(volume.latest_hold)),
                Action::Resume(key) => for_connection(key, Event::Resume),
            }
        }
        if !volume.admissions.is_letting_go() {
            for key in std::mem::take(&mut volume.closed) {
                self.answer(key, Answer::Closed);
            }
        }
        self.close_if_unused(id);
    }

    /// In a target that is stopping, lets go of each volume that nothing can reach any more. Exiting
    /// is not enough: while one thread waits for a frozen file system, every file stays open.
    pub(super) fn unlock_unused(&mut self, done: &mpsc::Sender<StepOutcome>) {
        if !self.links.is_empty() && !self.has_finished() {
            return;
        }
        for volume in self.volumes.values_mut().filter(|volume| volume.is_at_rest()) {
            // A multi-target volume's admission machine sees to its lock.
            if volume.served.volume.multi_target().is_none()
                && !std::mem::replace(&mut volume.is_unlocked, true)
            {
                let done = done.clone();
                let done = move |outcome| drop(done.send(outcome));
                volume.served.volume.start(StorageStep::Unlock, Box::new(done));
            }
        }
    }

    pub(super) fn on_storage_event(&mut self, id: VolumeKey, event: StorageEvent) {
        match event {
            StorageEvent::Lost(problem) => {
                self.tell_admissions(id, admission::Event::Lost(problem))
            }
            StorageEvent::Observed(seen) => {
                self.tell_admissions(id, admission::Event::Observed(seen, self.date()))
            }
            StorageEvent::Resized => {
                self.follow_size(id);
                if let Some(key) = self.volumes.get(&id).and_then(|volume| volume.pooled.clone()) {
                    self.follow_limits(&key);
                }
            }
        }
    }

    /// Has a multi-target volume's queues accept the size that its storage now gives.
    pub(super) fn follow_size(&mut self, id: VolumeKey) {
        let Some(VolumeState { served, connections, .. }) = self.volumes.get(&id) else { return };
        let is_in_use = |key| {
            let (connection, state) = &self.connections[key];
            connection.presence.is_some() && matches!(state, State::Open(_))
        };
        if connections.iter().any(is_in_use) {
            self.update_capacity(&served.clone());
        } else {
            // It may have been shrunk, or be another image by now.
            served.capacity.reset(served.volume.geometry().capacity);
        }
    }
}
