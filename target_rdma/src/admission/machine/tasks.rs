//! Whatever needs the storage is a task. Tasks take turns, and each takes one step at a time.

use zcstore_protocol::control::{Cause, ClientId, Fault, Features};
use zcstore_volume::{
    ClaimRecord, Holder, Inspection, LockState, PathId, Problem, StepOutcome, StorageStep,
    StoredClaim, Tenure,
};

use super::{Admissions, Step, Task};
use crate::admission::events::{Action, Applicant, Command};
use crate::admission::hosts::Departure;
use crate::admission::lock::{Acquisition, Lock};
use crate::admission::refusals::{self, unavailable};

impl<K: Copy + Ord> Admissions<K> {
    /// Returns whether there was anything to start.
    pub(super) fn start_next(&mut self) -> bool {
        let is_unused = !self.needs_lock();
        // An acquisition that was given up half way starts again from the beginning.
        let must_let_go = is_unused || matches!(self.lock, Some(Lock::Taken | Lock::Cleared));
        if (is_unused || self.tasks.is_empty())
            && std::mem::take(&mut self.is_store_behind)
            && let Some(record) = self.standing.record().filter(|_| self.owns_claim())
        {
            self.start(StorageStep::StoreClaim(record.clone()), None);
        } else if let Some(step) = self.lock.and_then(Lock::step_to_let_go).filter(|_| must_let_go)
        {
            self.start(step, None);
        } else if let Some(task) = self.tasks.pop_front() {
            let needs_records = match task {
                Task::Release(_) => false,
                Task::Command(Command::Evict(client)) => self.standing.has_controller(client),
                // Without a shutdown, the claimant's path stays.
                Task::Depart(left) => {
                    left.has_shut_down || self.standing.step_after(left).is_some()
                }
                Task::Apply(_) | Task::Command(_) => true,
            };
            match needs_records && self.lock.is_some() {
                true => self.start(StorageStep::Inspect, Some(task)),
                false => self.decide(task),
            }
        } else if self.lock > Some(Lock::Closed) && self.standing.members.is_empty() {
            self.start(StorageStep::Close, None);
        } else {
            return false;
        }
        true
    }

    fn start(&mut self, step: StorageStep, task: Option<Task<K>>) {
        self.actions.push(Action::Start(step.clone()));
        self.step = Some(Step { step, task, acquisition: Acquisition::default(), loss: None });
    }

    fn go_on(&mut self, task: Task<K>, mut acquisition: Acquisition) {
        self.step = acquisition.steps.pop_front().map(|step| {
            self.actions.push(Action::Start(step.clone()));
            Step { step, task: Some(task), acquisition, loss: None }
        });
    }

    pub(super) fn on_step_ended(&mut self, outcome: StepOutcome) {
        let Some(Step { step, task, mut acquisition, loss }) = self.step.take() else { return };
        let outcome = match loss {
            // An inspection logs in again by itself.
            Some(problem) if step != StorageStep::Inspect => Err(problem),
            _ => {
                self.lock = self.lock.map(|lock| lock.after(&step, outcome.is_ok()));
                outcome
            }
        };
        let Some(task) = task else { return };
        let is_withdrawn = matches!(task, Task::Apply(key) if !self.applicants.contains_key(&key));
        match (step, outcome) {
            (StorageStep::StoreClaim(record), Ok(_)) if !is_withdrawn => {
                self.on_stored(task, record)
            }
            (StorageStep::StoreClaim(record), outcome) => {
                // The storage may have either record now, and nobody is admitted by the new one.
                self.is_store_behind = true;
                if let Err(problem) = outcome {
                    self.on_not_stored(task, &record, &problem);
                }
            }
            (StorageStep::StoreEviction(client), Ok(_)) => {
                self.standing.records.apply(&StorageStep::StoreEviction(client));
                let own = self.standing.members.of_client(client).map(|(key, _)| key).collect();
                self.end(own, &refusals::evicted());
                self.actions.push(Action::CommandEnded(Ok(None)));
            }
            (StorageStep::StorePath(path), Ok(_)) => {
                self.standing.records.apply(&StorageStep::StorePath(path));
                match task {
                    Task::Apply(_) if is_withdrawn => self.depart(path.key(), false),
                    Task::Apply(key) => self.accept(key, false),
                    _ => {}
                }
            }
            (step @ (StorageStep::RemovePath(..) | StorageStep::Readmit(_)), Ok(_)) => {
                self.standing.records.apply(&step);
                if let Task::Command(_) = task {
                    self.actions.push(Action::CommandEnded(Ok(None)));
                }
            }
            (_, Ok(Some(inspection))) => self.on_inspected(task, inspection),
            _ if is_withdrawn => {}
            (_, Ok(None)) => self.go_on(task, acquisition),
            (StorageStep::Lock, Err(problem)) if acquisition.insist(&problem) => {
                self.go_on(task, acquisition)
            }
            (StorageStep::CheckSilent, Err(problem)) if problem.cause == Cause::Locked => {
                self.refuse(task, refusals::spreading())
            }
            (_, Err(problem)) => self.refuse(task, unavailable(&problem)),
        }
    }

    /// Takes in what the storage says, and returns the state of its lock.
    pub(super) fn learn(&mut self, Inspection { volume, lock, records }: Inspection) -> LockState {
        if self.has_lock() && lock != LockState::Ours {
            self.on_lost(Problem { cause: Cause::System, why: "its lock has been broken".into() });
        }
        self.seen_lock = lock.clone();
        self.unrecorded_writers += u64::from(matches!(lock, LockState::Stranger(_)));
        if self.owns_claim() {
            self.standing.records.evictions = records.evictions;
            self.standing.records.paths = records.paths;
        } else {
            (self.standing.volume, self.standing.records) = (volume, records);
        }
        if self.lock == Some(Lock::Cleared) {
            self.lock = Some(Lock::Held);
        }
        lock
    }

    /// A writer is checked before the lock is touched, so two targets never take that from each other
    /// in turn. It is checked again once the lock is ours.
    fn on_inspected(&mut self, task: Task<K>, inspection: Inspection) {
        let lock = self.learn(inspection);
        let writer = match task {
            Task::Apply(key) => self.applicants.get(&key).filter(|applicant| {
                applicant.is_writer() || self.standing.amended_by(applicant).is_some()
            }),
            _ => None,
        };
        let needs_lock = writer.is_some() || matches!(task, Task::Command(Command::Release(_)));
        if self.owns_claim() || !needs_lock {
            return self.decide(task);
        }
        let must_yield = writer.is_some_and(|writer| {
            writer.controller.is_some()
                && matches!(lock, LockState::Target(_))
                && self.standing.is_claimant(writer.client.id)
                && self.contest.must_yield(writer.since)
        });
        let checked = writer.map_or(Ok(()), |writer| self.standing.check(writer));
        match checked.and_then(|()| Acquisition::plan(lock, writer, self.standing.claimant())) {
            Ok(mut acquisition) => {
                if must_yield {
                    acquisition.steps.push_front(StorageStep::CheckSilent);
                }
                self.go_on(task, acquisition)
            }
            Err(fault) => self.refuse(task, fault),
        }
    }

    /// Carries out a task, now that the records are known.
    pub(super) fn decide(&mut self, task: Task<K>) {
        let standing = &self.standing;
        let record = match task {
            Task::Apply(key) => {
                let Some(applicant) = self.applicants.get(&key) else { return };
                let host = applicant.client.id;
                match (standing.check(applicant), applicant.controller) {
                    (Err(fault), _) => return self.refuse(task, fault),
                    (Ok(()), Some(controller)) if !applicant.is_writer() => {
                        return match standing.step_to_list(host, &controller) {
                            Some(step) => self.start(step, Some(task)),
                            None => self.accept(key, false),
                        };
                    }
                    (Ok(()), Some(controller))
                        if standing.is_active_on_other_path(host, &controller)
                            && self.contest.must_yield(applicant.since) =>
                    {
                        return self.refuse(task, refusals::spreading());
                    }
                    (Ok(()), _) if applicant.is_writer() => {
                        let record = standing.record_for(applicant);
                        self.end_solitude(host);
                        record
                    }
                    (Ok(()), _) => match standing.amended_by(applicant) {
                        Some(amended) => amended,
                        None => return self.accept(key, false),
                    },
                }
            }
            Task::Release(key) => {
                let is_writer = standing.members.writers().any(|(writer, _)| writer == key);
                let Some(mut record) = standing.record().filter(|_| is_writer).cloned() else {
                    return self.refuse(task, refusals::other_writer(None));
                };
                if let Holder::Client(claimant) = &mut record.holder {
                    claimant.tenure = Tenure::Transient;
                }
                record
            }
            Task::Command(Command::Evict(client)) => {
                let is_elsewhere = matches!(self.seen_lock, LockState::Target(_))
                    && !self.has_lock()
                    && standing.is_claimant(client);
                return match is_elsewhere && standing.has_controller(client) {
                    true => self.refuse(task, refusals::host_elsewhere()),
                    false => self.start(StorageStep::StoreEviction(client), Some(task)),
                };
            }
            Task::Command(Command::Readmit(host, cache)) => {
                return match standing.check_past(host, cache).is_err()
                    || standing.is_crowded_by(host)
                {
                    false => self.refuse(task, refusals::host_not_refused()),
                    true => self.start(StorageStep::Readmit(host), Some(task)),
                };
            }
            Task::Depart(departure) => {
                if let Some(step) = standing.step_after(departure) {
                    self.start(step, Some(task));
                }
                return;
            }
            Task::Command(Command::Release(now)) => {
                let in_use = standing.members.writers().next().map(|it| refusals::in_use(it.1));
                match in_use {
                    Some(fault) => return self.refuse(task, fault),
                    None => standing.next_generation(Holder::Nobody, now),
                }
            }
        };
        if self.standing.record() == Some(&record) {
            self.on_stored(task, record);
        } else {
            self.is_store_behind = false;
            self.start(StorageStep::StoreClaim(record), Some(task));
        }
    }

    /// Notes which of a host's controllers have seen another writer since they connected.
    fn end_solitude(&mut self, host: ClientId) {
        let history = self.history();
        for key in Vec::from_iter(self.standing.controllers_of(host).map(|(key, _)| key)) {
            if let Some(member) = self.standing.members.get_mut(key) {
                member.alone_since.take_if(|since| *since != history);
            }
        }
    }

    pub(super) fn depart(&mut self, path: (ClientId, PathId), has_shut_down: bool) {
        self.tasks.push_back(Task::Depart(Departure { path, has_shut_down }));
    }

    fn on_stored(&mut self, task: Task<K>, record: ClaimRecord) {
        let former = self.claim_summary();
        let had_claim = self.standing.lasting_claimant().map(|claimant| claimant.id)
            == record.claimant().map(|claimant| claimant.id);
        self.standing.records.claim = StoredClaim::Some(record);
        match task {
            // A guest's export goes on asking, and releases whatever it may have been given.
            Task::Apply(key) => {
                let is_for_guest =
                    |applicant: &Applicant| applicant.client.intent.needs() == Features::HAND_OVER;
                self.accept(key, !had_claim && !self.applicants.get(&key).is_some_and(is_for_guest))
            }
            Task::Release(key) => self.actions.push(Action::Released(key, Ok(()))),
            Task::Command(_) => self.actions.push(Action::CommandEnded(Ok(former))),
            Task::Depart(_) => {}
        }
    }

    fn on_not_stored(&mut self, task: Task<K>, record: &ClaimRecord, problem: &Problem) {
        let Task::Apply(key) = task else { return self.refuse(task, unavailable(problem)) };
        // Its right is on record already. Only another target would need to know its epoch.
        let stands_by = self.applicants.get(&key).is_some_and(Applicant::stands_by);
        if self.lock.is_none()
            && self.standing.admission().generation == record.generation
            && !stands_by
        {
            self.unrecorded_writers += 1;
            self.accept(key, false);
        } else if self.applicants.remove(&key).is_some() {
            self.actions.push(Action::End(key, unavailable(problem)));
        }
    }

    fn refuse(&mut self, task: Task<K>, fault: Fault) {
        self.actions.extend(match task {
            Task::Apply(key) => self.applicants.remove(&key).map(|_| Action::Refuse(key, fault)),
            Task::Release(key) => Some(Action::Released(key, Err(fault))),
            Task::Command(_) => Some(Action::CommandEnded(Err(fault))),
            // The path stays on record, which errs on the safe side.
            Task::Depart(_) => None,
        });
    }
}
