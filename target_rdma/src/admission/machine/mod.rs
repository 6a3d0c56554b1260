//! The admission machine itself: its state, its events, and its members' comings and goings.

mod tasks;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use jiff::Timestamp;
use zcstore_admin::Claim;
use zcstore_os::host;
use zcstore_protocol::control::{Cause, ClaimSummary, ClientId, Fault, VolumeId, WritersSummary};
use zcstore_volume::{
    ClaimRecord, Holder, LockState, Problem, Records, StorageStep, StoredClaim, Tenure,
};

use super::events::{Action, Applicant, Command, Controller, Event};
use super::hosts::{Contest, Departure};
use super::lock::{Acquisition, Lock};
use super::members::{History, Member, Members};
use super::refusals::{self, unavailable};
use super::rules::Standing;

#[derive(Clone, Copy)]
enum Task<K> {
    Apply(K),
    Release(K),
    Command(Command),
    Depart(Departure),
}

/// The step that the storage is taking.
struct Step<K> {
    step: StorageStep,
    /// `None` if it only tidies up.
    task: Option<Task<K>>,
    acquisition: Acquisition,
    /// The login that it was started on has been lost since.
    loss: Option<Problem>,
}

/// One volume's admissions. A `K` names a connection.
pub struct Admissions<K> {
    standing: Standing<K>,
    /// Whether the stored claim may differ from the one in `standing`, in a way that admits nobody.
    is_store_behind: bool,
    /// If other targets can serve the volume too.
    lock: Option<Lock>,
    /// As the storage last described it.
    seen_lock: LockState,
    /// Rises when somebody may write of whom the stored claim says nothing.
    unrecorded_writers: u64,
    applicants: BTreeMap<K, Applicant>,
    contest: Contest,
    tasks: VecDeque<Task<K>>,
    step: Option<Step<K>>,
    /// While writes are held, the writers that may still have something in the volume.
    hold: Option<BTreeSet<K>>,
    actions: Vec<Action<K>>,
}

impl<K: Copy + Ord> Admissions<K> {
    pub fn new(volume: VolumeId, records: Records, is_multi_target: bool, now: Timestamp) -> Self {
        Self {
            standing: Standing { volume, records, members: Members::new(), maybe_used_at: now },
            is_store_behind: false,
            lock: is_multi_target.then_some(Lock::Closed),
            seen_lock: LockState::Free,
            unrecorded_writers: 0,
            applicants: BTreeMap::new(),
            contest: Contest::default(),
            tasks: VecDeque::new(),
            step: None,
            hold: None,
            actions: Vec::new(),
        }
    }

    /// Takes an event, and returns what has to be done about it, in order.
    pub fn handle(&mut self, event: Event<K>) -> Vec<Action<K>> {
        match event {
            Event::Apply(key, applicant) => {
                // A reader of a file needs nothing of a disk that may be stuck.
                let needs_storage = applicant.is_writer()
                    || applicant.stands_by()
                    || applicant.controller.is_some_and(|controller| controller.may_write)
                    || self.lock.is_some();
                self.applicants.insert(key, applicant);
                match needs_storage {
                    true => self.tasks.push_back(Task::Apply(key)),
                    false => self.decide(Task::Apply(key)),
                }
            }
            Event::Fenced(key) => self.on_fenced(key),
            Event::Gone(key, now) => self.on_gone(key, now),
            Event::Release(key) => self.tasks.push_back(Task::Release(key)),
            Event::ShutDown(key) => {
                if let Some(member) = self.standing.members.get_mut(key) {
                    member.has_shut_down = true;
                }
            }
            Event::Command(command) => self.tasks.push_back(Task::Command(command)),
            Event::StepEnded(outcome) => self.on_step_ended(outcome),
            Event::Lost(problem) => self.on_lost(problem),
            Event::Observed(inspection, now) if !self.has_lock() => {
                if matches!(self.learn(inspection), LockState::Target(_)) {
                    self.standing.maybe_used_at = now;
                }
            }
            Event::Observed(..) => {}
            Event::HoldWrites => {
                let writers = self.hold.insert(self.standing.members.all_writers().collect());
                self.actions.extend(writers.iter().copied().map(Action::Hold));
                self.actions.extend(writers.is_empty().then_some(Action::WritesHeld));
            }
            Event::Held(key) => self.on_held(key),
            Event::ResumeWrites => {
                self.hold = None;
                self.actions.extend(self.standing.members.all_writers().map(Action::Resume));
            }
        }
        while self.step.is_none() && self.start_next() {}
        self.admit_ready();
        std::mem::take(&mut self.actions)
    }

    /// Whether any connection may write.
    pub fn has_writer(&self) -> bool {
        self.standing.members.writers().next().is_some()
    }

    pub fn has_lock(&self) -> bool {
        self.lock >= Some(Lock::Taken)
    }

    /// Whether a writer's new queue has to start out held.
    pub fn is_holding_writes(&self) -> bool {
        self.hold.is_some()
    }

    /// Whether another target would still find something of a client that has gone: the lock, or a path.
    pub fn is_letting_go(&self) -> bool {
        let mut tasks = self.tasks.iter().chain(self.step.iter().flat_map(|step| &step.task));
        (self.lock >= Some(Lock::Listed) && !self.needs_lock())
            || tasks.any(|task| matches!(task, Task::Depart(_)))
    }

    /// Whether no other controller of its host has been active since this one connected. None of its
    /// commands can then have been carried out elsewhere.
    pub fn has_been_alone(&self, key: K, host: ClientId) -> bool {
        let mut own = self.standing.members.of_client(host);
        own.any(|(other, member)| other == key && member.alone_since.is_some())
    }

    fn history(&self) -> History {
        (self.standing.last_admission(), self.unrecorded_writers)
    }

    /// Whether the storage has nothing left to do for it.
    pub fn is_at_rest(&self) -> bool {
        self.step.is_none()
    }

    pub fn claim_summary(&self) -> Option<ClaimSummary> {
        self.standing.claim_summary(matches!(self.seen_lock, LockState::Target(_)))
    }

    /// The revision comes from the record, so it holds through a restart and at another target.
    pub fn writers_summary(&self) -> WritersSummary {
        let any = self.standing.members.all_writers().next().is_some()
            || self.standing.lasting_claimant().is_some()
            || matches!(self.seen_lock, LockState::Target(_) | LockState::Stranger(_));
        // A holder that was only frozen may wake and write. Its lock is then no longer abandoned.
        let is_abandoned = matches!(self.seen_lock, LockState::Abandoned(_));
        let history = (self.standing.last_admission(), self.unrecorded_writers, is_abandoned);
        WritersSummary { any, revision: host::digest(&format!("{history:?}")) }
    }

    /// Whether writers are refused because nobody can tell who has the claim.
    pub fn is_claim_unreadable(&self) -> bool {
        self.standing.records.claim == StoredClaim::Unreadable
    }

    /// Whether a connection would take the place of one that is there.
    pub fn would_replace(&self, applicant: &Applicant) -> bool {
        let is_on_same_path =
            |new: Controller| self.standing.has_controller_on(applicant.client.id, new.path);
        !self.standing.members.replaced_by(applicant).is_empty()
            || applicant.controller.is_some_and(is_on_same_path)
            || (applicant.takes_over() && self.standing.rivals(applicant).next().is_some())
    }

    fn needs_lock(&self) -> bool {
        self.standing.members.all_writers().next().is_some()
            || self.applicants.values().any(Applicant::is_writer)
    }

    /// Whether no other target can change the claim.
    fn owns_claim(&self) -> bool {
        self.lock.is_none_or(|lock| lock == Lock::Held)
    }

    /// Fences whom an applicant replaces, and has it wait for them.
    fn accept(&mut self, key: K, has_unannounced_claim: bool) {
        let Some(applicant) = self.applicants.remove(&key) else { return };
        let alone_since = applicant.controller.and_then(|controller| {
            let host = applicant.client.id;
            if !applicant.is_writer() {
                return self.standing.is_only_controller(host, &controller).then(|| self.history());
            }
            let mut own = self.standing.members.of_client(host).map(|(_, member)| member);
            own.find(|member| member.applicant.controller == Some(controller))?.alone_since
        });
        self.end(self.standing.members.replaced_by(&applicant), &refusals::superseded());
        let rivals = self.standing.rivals(&applicant).map(|(key, _)| key).collect();
        self.end(rivals, &refusals::taken_over(Some(&applicant)));
        let member = Member {
            applicant,
            has_unannounced_claim,
            is_fenced: false,
            has_shut_down: false,
            has_lost_successor: false,
            alone_since,
        };
        self.standing.members.add(key, member);
    }

    fn end(&mut self, members: Vec<K>, fault: &Fault) {
        let live = members.into_iter().filter(|&key| self.standing.members.fence(key));
        self.actions.extend(live.map(|key| Action::End(key, fault.clone())));
    }

    fn admit_ready(&mut self) {
        let (admission, lasts) =
            (self.standing.admission(), self.standing.lasting_claimant().is_some());
        while let Some((key, applicant)) = self.standing.members.next_to_admit() {
            let has_lasting_claim = lasts && applicant.right == Claim::Exclusive;
            self.actions.push(Action::Admit { key, admission, has_lasting_claim });
        }
    }

    fn on_fenced(&mut self, key: K) {
        self.standing.members.fence(key);
        if self.applicants.remove(&key).is_some() {
            self.tasks.retain(|task| !matches!(task, Task::Apply(queued) if *queued == key));
        }
    }

    fn on_gone(&mut self, key: K, now: Timestamp) {
        self.on_fenced(key);
        self.on_held(key);
        let Some(Member {
            applicant,
            has_unannounced_claim,
            has_shut_down,
            has_lost_successor,
            ..
        }) = self.standing.members.remove(key)
        else {
            return;
        };
        if let Some(controller) = applicant.controller {
            let (host, is_clean) = (applicant.client.id, has_shut_down && !has_lost_successor);
            if !is_clean {
                self.standing.note_lost(host, &controller);
            }
            self.depart((host, controller.path), is_clean);
        }
        if self.owns_claim()
            && !self.has_writer()
            && let StoredClaim::Some(ClaimRecord { holder: Holder::Client(claimant), .. }) =
                &mut self.standing.records.claim
            && (claimant.id, Claim::Exclusive) == (applicant.client.id, applicant.right)
            && claimant.tenure != Tenure::Transient
        {
            // A client would never come back for a claim that it has not been told of.
            claimant.tenure = if has_unannounced_claim { Tenure::Transient } else { Tenure::Away };
            (claimant.since, self.is_store_behind) = (now.as_second() as u64, true);
        }
    }

    fn on_held(&mut self, key: K) {
        if self.hold.as_mut().is_some_and(|writers| writers.remove(&key) && writers.is_empty()) {
            self.actions.push(Action::WritesHeld);
        }
    }

    /// Its clients connect again, here or elsewhere. The lost login stays on the list, since its
    /// writes may still be on their way.
    fn on_lost(&mut self, problem: Problem) {
        self.lock = self.lock.map(|lock| lock.min(Lock::Open));
        let mut ended = Vec::new();
        if problem.cause == Cause::Unreachable {
            ended.extend(std::mem::take(&mut self.applicants).into_keys());
            self.tasks.retain(|task| !matches!(task, Task::Apply(_)));
        }
        let fault = unavailable(&problem);
        for key in ended {
            let is_being_stored = matches!(
                self.step,
                Some(Step { step: StorageStep::StoreClaim(_), task: Some(Task::Apply(stored)), .. })
                    if stored == key
            );
            let action = if is_being_stored { Action::End } else { Action::Refuse };
            self.actions.push(action(key, fault.clone()));
        }
        self.end(self.standing.members.keys(), &fault);
        if let Some(step) = &mut self.step {
            step.loss = Some(problem);
        }
    }
}
