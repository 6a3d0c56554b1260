use std::collections::{BTreeSet, VecDeque};

use jiff::Timestamp;
use zcstore_admin::Claim;
use zcstore_protocol::control::{
    BootId, Cause, Client, ClientId, Epoch, Host, Intent, Text, VolumeId,
};
use zcstore_volume::{
    Inspection, LockOwner, LockState, Problem, Records, StorageStep, StoredClaim,
};

use super::*;

const VOLUME: VolumeId = VolumeId([7; 16]);
const A: ClientId = ClientId([1; 16]);
const B: ClientId = ClientId([2; 16]);
const NOBODY: [u32; 0] = [];
/// When every run of the target starts.
const STARTED: i64 = 5000;
const VISITOR: u32 = 99;

/// A volume whose storage takes each step at once, unless it is stuck.
struct Rig {
    admissions: Admissions<u32>,
    stored: Records,
    /// Of a multi-target volume.
    lock: Option<LockState>,
    is_stuck: bool,
    /// Says which steps fail, and how.
    failure: fn(&StorageStep) -> Option<Cause>,
    started: VecDeque<StorageStep>,
    taken: Vec<StorageStep>,
    actions: Vec<Action<u32>>,
}

impl Rig {
    fn new() -> Self {
        Self::on(Records::default(), None)
    }

    fn on(stored: Records, lock: Option<LockState>) -> Self {
        let admissions = Admissions::new(
            VOLUME,
            stored.clone(),
            lock.is_some(),
            Timestamp::from_second(STARTED).unwrap(),
        );
        let (is_stuck, started, taken, actions) = Default::default();
        Self { admissions, stored, lock, is_stuck, failure: |_| None, started, taken, actions }
    }

    fn restart(&mut self) {
        *self = Self { failure: self.failure, ..Self::on(self.stored.clone(), None) };
    }

    /// Another target, which finds the lock in this state.
    fn peer(&self, lock: LockState) -> Self {
        Self::on(self.stored.clone(), Some(lock))
    }

    fn send(&mut self, event: Event<u32>) {
        for action in self.admissions.handle(event) {
            match action {
                Action::Start(step) => self.started.push_back(step),
                action => self.actions.push(action),
            }
        }
        self.take_step();
    }

    fn take_step(&mut self) {
        let Some(step) = self.started.pop_front_if(|_| !self.is_stuck) else { return };
        self.taken.push(step.clone());
        if let Some(cause) = (self.failure)(&step) {
            return self.send(Event::StepEnded(Err(Problem { cause, why: "it failed".into() })));
        }
        let mut inspection = None;
        match (step, &mut self.lock) {
            (step @ (StorageStep::StoreClaim(_) | StorageStep::StoreEviction(_)), _) => {
                self.stored.apply(&step)
            }
            (StorageStep::Inspect, Some(lock)) => {
                let (lock, records) = (lock.clone(), self.stored.clone());
                inspection = Some(Inspection { volume: VOLUME, lock, records });
            }
            (StorageStep::Lock, Some(LockState::Stranger(owner))) if owner.0 == "stubborn" => {
                let refusal = Problem { cause: Cause::Locked, why: "it refuses".into() };
                return self.send(Event::StepEnded(Err(refusal)));
            }
            (StorageStep::Lock, Some(lock)) => *lock = LockState::Ours,
            (StorageStep::BreakLock(_) | StorageStep::Unlock, Some(lock)) => {
                *lock = LockState::Free
            }
            (step, lock) => assert!(lock.is_some(), "a file is asked to {step:?}"),
        }
        self.send(Event::StepEnded(Ok(inspection)));
    }

    /// The connections that it ends, or why it is turned away.
    fn apply(&mut self, key: u32, applicant: Applicant) -> Result<Vec<(u32, Cause)>, Cause> {
        self.send(Event::Apply(key, applicant));
        let ended = self.ended();
        ended.iter().find(|(ended, _)| *ended == key).map_or(Ok(ended.clone()), |own| Err(own.1))
    }

    fn ended(&mut self) -> Vec<(u32, Cause)> {
        let mut ended = Vec::new();
        self.actions.retain(|action| {
            let (Action::End(key, fault) | Action::Refuse(key, fault)) = action else {
                return true;
            };
            ended.push((*key, fault.cause()));
            false
        });
        ended
    }

    /// Those that have been admitted since the last call, each with what it resumes with.
    fn admitted(&mut self) -> Vec<(u32, Intent)> {
        let admitted = self.actions.extract_if(.., |action| matches!(action, Action::Admit { .. }));
        let describe = |action| match action {
            Action::Admit { key, admission, .. } => (key, Intent::Resume(admission)),
            _ => unreachable!(),
        };
        admitted.map(describe).collect()
    }

    fn admitted_keys(&mut self) -> Vec<u32> {
        self.admitted().into_iter().map(|(key, _)| key).collect()
    }

    fn connect(&mut self, key: u32, applicant: Applicant) -> Result<Intent, Cause> {
        self.apply(key, applicant)?;
        Ok(self.admitted().pop().expect("it waits").1)
    }

    fn leave(&mut self, key: u32) {
        self.send(Event::Gone(key, Timestamp::from_second(86_400).unwrap()));
    }

    /// Opens a connection and loses it.
    fn visit(&mut self, applicant: Applicant) -> Result<Intent, Cause> {
        self.connect(VISITOR, applicant).inspect(|_| self.leave(VISITOR))
    }

    fn command(&mut self, command: Command) -> Result<(), Cause> {
        self.send(Event::Command(command));
        let Some(Action::CommandEnded(result)) = self.actions.pop() else { panic!("it waits") };
        result.map(drop).map_err(|fault| fault.cause())
    }

    fn release(&mut self) -> Result<(), Cause> {
        self.command(Command::Release(Timestamp::UNIX_EPOCH))
    }
}

/// A client such as `put`.
fn owner(id: ClientId, epoch: u64, intent: Intent) -> Applicant {
    Applicant {
        client: Client { id, epoch: Epoch(epoch), intent },
        right: Claim::Exclusive,
        tenant: "db".into(),
        host: Host { name: Text::of("h1"), ..Host::default() },
        since: Timestamp::from_second(1000 + epoch as i64).unwrap(),
        description: "somebody".into(),
        controller: None,
    }
}

fn export(id: ClientId, epoch: u64, intent: Intent) -> Applicant {
    let mut applicant = owner(id, epoch, intent);
    applicant.host.keeps_id = true;
    applicant
}

fn rebooted(id: ClientId, epoch: u64) -> Applicant {
    let mut applicant = export(id, epoch, Intent::New);
    applicant.host.boot = BootId([9; 16]);
    applicant
}

fn sharer(id: ClientId, epoch: u64, intent: Intent) -> Applicant {
    Applicant { right: Claim::Shared, ..owner(id, epoch, intent) }
}

fn reader(id: ClientId, epoch: u64) -> Applicant {
    Applicant { right: Claim::ReadOnly, ..owner(id, epoch, Intent::New) }
}

fn full_disk(step: &StorageStep) -> Option<Cause> {
    matches!(step, StorageStep::StoreClaim(_) | StorageStep::StoreEviction(_))
        .then_some(Cause::NoSpace)
}

#[test]
fn a_new_epoch_fences_the_old_one_waits_for_it_and_cannot_be_undone() {
    for client in [owner, sharer] {
        let mut rig = Rig::new();
        let resume = rig.connect(1, client(A, 1, Intent::New)).unwrap();
        assert_eq!(rig.apply(2, client(A, 3, resume)), Ok(vec![(1, Cause::Superseded)]));
        assert_eq!(rig.apply(3, client(A, 2, resume)), Err(Cause::Superseded));
        assert_eq!(rig.admitted_keys(), NOBODY);
        rig.leave(1);
        assert_eq!(rig.admitted_keys(), [2]);
    }
}

#[test]
fn a_writer_waits_for_earlier_fences_only_and_a_reader_for_nothing() {
    let mut rig = Rig::new();
    let shared = |key| sharer(ClientId([key as u8; 16]), 1, Intent::New);
    (1..=2).for_each(|key| _ = rig.connect(key, shared(key)).unwrap());
    rig.send(Event::Fenced(1));
    rig.apply(3, shared(3)).unwrap();
    rig.send(Event::Fenced(2));
    assert_eq!(rig.admitted_keys(), NOBODY);
    rig.leave(1);
    assert_eq!(rig.admitted_keys(), [3]);

    rig.is_stuck = true;
    rig.apply(4, owner(A, 2, Intent::TakeOver)).unwrap();
    rig.apply(5, reader(ClientId([5; 16]), 1)).unwrap();
    assert_eq!(rig.admitted_keys(), [5]);
}

#[test]
fn only_a_take_over_displaces_a_writer_and_that_never_returns() {
    for client in [owner, export, sharer] {
        let mut rig = Rig::new();
        let resume = rig.connect(1, client(A, 1, Intent::New)).unwrap();
        assert_eq!(rig.apply(2, owner(B, 1, Intent::New)), Err(Cause::Claimed));
        assert_eq!(rig.apply(2, owner(B, 2, Intent::TakeOver)), Ok(vec![(1, Cause::TakenOver)]));
        assert_eq!(rig.admitted_keys(), NOBODY);
        rig.leave(1);
        assert_eq!(rig.admitted_keys(), [2]);
        rig.restart();
        assert_eq!(rig.visit(client(A, 2, resume)), Err(Cause::TakenOver));
    }
}

#[test]
fn no_writer_resumes_once_somebody_has_come_between() {
    for (first, between) in
        [(owner as fn(_, _, _) -> _, owner as fn(_, _, _) -> _), (owner, sharer), (sharer, owner)]
    {
        let mut rig = Rig::new();
        let resume = rig.visit(first(A, 1, Intent::New)).unwrap();
        rig.visit(between(B, 1, Intent::New)).unwrap();
        // The volume is shared again, as a shared writer would have left it.
        rig.visit(sharer(ClientId([3; 16]), 1, Intent::New)).unwrap();
        rig.restart();
        assert_eq!(rig.visit(first(A, 2, resume)), Err(Cause::OtherWriter));
    }
    let mut rig = Rig::new();
    let resume = rig.visit(sharer(A, 1, Intent::New)).unwrap();
    rig.visit(sharer(B, 1, Intent::New)).unwrap();
    rig.restart();
    assert!(rig.visit(sharer(A, 2, resume)).is_ok());
}

#[test]
fn a_record_that_is_older_missing_or_damaged_lets_nobody_resume() {
    let mut rig = Rig::new();
    let first = rig.visit(owner(A, 1, Intent::New)).unwrap();
    let older = rig.stored.clone();
    let second = rig.visit(owner(A, 2, first)).unwrap();
    assert_eq!(Rig::on(older, None).visit(owner(A, 3, second)), Err(Cause::OtherVolume));

    let shared = Rig::new().visit(sharer(A, 1, Intent::New)).unwrap();
    let mut lost = Rig::new();
    assert_eq!(lost.visit(sharer(A, 2, shared)), Err(Cause::OtherWriter));
    lost.visit(sharer(B, 5, Intent::New)).unwrap();
    assert_eq!(lost.visit(sharer(A, 3, shared)), Err(Cause::OtherWriter));

    let damaged =
        || Rig::on(Records { claim: StoredClaim::Unreadable, ..Records::default() }, None);
    assert_eq!(damaged().visit(owner(A, 3, second)), Err(Cause::OtherWriter));
    assert_eq!(damaged().visit(owner(B, 1, Intent::New)), Err(Cause::Claimed));
    assert!(damaged().visit(owner(B, 1, Intent::TakeOver)).is_ok());
    let mut repaired = damaged();
    repaired.release().unwrap();
    assert!(repaired.visit(owner(B, 1, Intent::New)).is_ok());
}

#[test]
fn an_exports_claim_lasts_until_it_is_released_taken_over_or_evicted() {
    let ways: [fn(&mut Rig, Intent); 4] = [
        |rig, resume| {
            rig.connect(1, export(A, 2, resume)).unwrap();
            rig.send(Event::Release(1));
            assert_eq!(rig.actions.pop(), Some(Action::Released(1, Ok(()))));
            assert_eq!(rig.visit(owner(B, 2, Intent::New)), Err(Cause::Claimed));
            rig.leave(1);
        },
        |rig, _| rig.release().unwrap(),
        |rig, _| _ = rig.visit(owner(ClientId([3; 16]), 1, Intent::TakeOver)).unwrap(),
        |rig, _| rig.command(Command::Evict(A)).unwrap(),
    ];
    for end_claim in ways {
        let mut rig = Rig::new();
        let resume = rig.visit(export(A, 1, Intent::New)).unwrap();
        rig.restart();
        for writer in [owner, sharer] {
            assert_eq!(rig.visit(writer(B, 1, Intent::New)), Err(Cause::Claimed));
        }
        assert!(rig.visit(reader(B, 1)).is_ok());
        assert_eq!(rig.admissions.claim_summary().unwrap().away_since, Some(86_400));
        end_claim(&mut rig, resume);
        rig.restart();
        assert_eq!(rig.admissions.claim_summary(), None);
        assert!(rig.visit(owner(B, 3, Intent::New)).is_ok());
    }
}

#[test]
fn a_refusal_says_who_is_away_since_when_and_what_to_do() {
    let mut rig = Rig::new();
    rig.visit(export(A, 1, Intent::New)).unwrap();
    rig.send(Event::Apply(1, owner(B, 1, Intent::New)));
    let Some(Action::Refuse(1, fault)) = rig.actions.pop() else { panic!("it is not refused") };
    for part in ["tenant 'db' on host 'h1'", "at 1970-01-02T00:00:00Z", "--take-over", "release"] {
        assert!(fault.to_string().contains(part), "{fault}");
    }
}

#[test]
fn a_client_that_nobody_saw_leave_never_looks_long_gone() {
    let mut rig = Rig::new();
    rig.connect(1, export(A, 1, Intent::New)).unwrap();
    let away_since = |rig: &Rig| rig.admissions.claim_summary().unwrap().away_since;
    let mut standby = rig.peer(LockState::Free);
    rig.restart();
    assert_eq!(away_since(&rig), Some(STARTED as u64));

    for (lock, time, expected) in [
        (LockState::Target(owner_named("peer")), 6000, None),
        (LockState::Abandoned(owner_named("peer")), 7000, Some(6000)),
    ] {
        let seen = Inspection { volume: VOLUME, lock, records: rig.stored.clone() };
        standby.send(Event::Observed(seen, Timestamp::from_second(time).unwrap()));
        assert_eq!(away_since(&standby), expected);
    }
}

#[test]
fn an_operator_releases_no_claim_that_is_in_use_and_its_client_never_resumes() {
    let mut rig = Rig::new();
    let resume = rig.connect(1, export(A, 1, Intent::New)).unwrap();
    assert_eq!(rig.release(), Err(Cause::Claimed));
    rig.leave(1);
    rig.release().unwrap();
    assert_eq!(rig.visit(export(A, 2, resume)), Err(Cause::OtherWriter));
}

#[test]
fn a_claim_that_its_client_was_never_told_of_does_not_last() {
    for is_stuck in [false, true] {
        let mut rig = Rig::new();
        rig.connect(1, owner(B, 1, Intent::New)).unwrap();
        rig.send(Event::Fenced(1));
        rig.is_stuck = is_stuck;
        rig.apply(2, export(A, 1, Intent::New)).unwrap();
        rig.leave(2);
        rig.is_stuck = false;
        rig.take_step();
        rig.restart();
        assert!(rig.visit(owner(B, 2, Intent::New)).is_ok());
    }
}

#[test]
fn two_clones_of_one_machine_never_take_turns() {
    let mut rig = Rig::new();
    let resume = rig.connect(1, export(A, 1, Intent::New)).unwrap();
    assert_eq!(rig.apply(2, rebooted(A, 100)), Err(Cause::OtherBoot));
    rig.leave(1);
    rig.visit(rebooted(A, 101)).unwrap();
    assert_eq!(rig.visit(export(A, 2, resume)), Err(Cause::Superseded));
    assert_eq!(rig.visit(export(A, 200, resume)), Err(Cause::OtherWriter));
}

#[test]
fn an_attempt_that_was_held_up_does_not_win_the_volume_back() {
    let mut rig = Rig::new();
    rig.visit(export(A, 2, Intent::TakeOver)).unwrap();
    rig.connect(1, export(B, 1, Intent::TakeOver)).unwrap();
    assert_eq!(rig.apply(2, export(A, 1, Intent::TakeOver)), Err(Cause::Superseded));
}

#[test]
fn what_cannot_be_recorded_changes_nothing_but_a_holder_can_still_resume() {
    let mut rig = Rig::new();
    let resume = rig.connect(1, export(A, 1, Intent::New)).unwrap();
    rig.failure = full_disk;
    assert_eq!(rig.apply(2, owner(B, 1, Intent::TakeOver)), Err(Cause::NoSpace));
    assert_eq!(rig.command(Command::Evict(A)), Err(Cause::NoSpace));
    assert!(rig.admissions.has_writer() && rig.ended().is_empty());

    rig.restart();
    let resume = rig.visit(export(A, 2, resume)).unwrap();
    assert_eq!(rig.release(), Err(Cause::NoSpace));
    rig.restart();
    assert!(rig.visit(export(A, 3, resume)).is_ok());
    assert_eq!(rig.visit(rebooted(A, 100)), Err(Cause::NoSpace));
}

#[test]
fn an_evicted_client_is_fenced_and_then_refused_whatever_it_asks_for() {
    let mut rig = Rig::new();
    let resume = rig.connect(1, export(A, 1, Intent::New)).unwrap();
    rig.command(Command::Evict(A)).unwrap();
    assert_eq!(rig.ended(), [(1, Cause::Evicted)]);
    rig.restart();
    for applicant in
        [export(A, 2, resume), owner(A, 2, Intent::TakeOver), reader(A, 2), rebooted(A, 9)]
    {
        assert_eq!(rig.visit(applicant), Err(Cause::Evicted));
    }
    let unknown = Err(Problem { cause: Cause::Io, why: "they are damaged".into() });
    let mut rig = Rig::on(Records { evictions: unknown, ..Records::default() }, None);
    assert_eq!(rig.visit(reader(B, 1)), Err(Cause::Io));
}

#[test]
fn writes_are_held_once_every_writer_has_said_so_or_gone() {
    let mut rig = Rig::new();
    for (key, applicant) in (1..).zip([
        sharer(A, 1, Intent::New),
        sharer(B, 1, Intent::New),
        reader(ClientId([3; 16]), 1),
    ]) {
        rig.connect(key, applicant).unwrap();
    }
    rig.send(Event::Fenced(2));
    rig.send(Event::HoldWrites);
    rig.send(Event::Held(1));
    assert_eq!(std::mem::take(&mut rig.actions), [Action::Hold(1), Action::Hold(2)]);
    rig.leave(2);
    rig.send(Event::ResumeWrites);
    assert_eq!(rig.actions, [Action::WritesHeld, Action::Resume(1)]);
}

fn owner_named(name: &str) -> LockOwner {
    LockOwner(name.into())
}

fn names(steps: &mut Vec<StorageStep>) -> String {
    let name = |step| format!("{step:?}").split('(').next().unwrap().to_owned();
    Vec::from_iter(steps.drain(..).map(name)).join(" ")
}

#[test]
fn a_target_is_listed_around_its_lock_and_reads_the_record_only_after_shutting_others_out() {
    let mut rig = Rig::on(Records::default(), Some(LockState::Free));
    rig.connect(1, export(A, 1, Intent::New)).unwrap();
    assert_eq!(names(&mut rig.taken), "Inspect Enlist Lock ShutOut Inspect StoreClaim");
    rig.is_stuck = true;
    rig.leave(1);
    assert!(rig.admissions.is_letting_go());
    rig.is_stuck = false;
    rig.take_step();
    assert_eq!(names(&mut rig.taken), "StoreClaim Unlock Unlist Close");

    rig.failure = |step| (*step == StorageStep::ShutOut).then_some(Cause::System);
    assert_eq!(rig.apply(2, owner(B, 1, Intent::TakeOver)), Err(Cause::System));
    assert_eq!(names(&mut rig.taken), "Inspect Enlist Lock ShutOut Unlock Unlist Close");
}

#[test]
fn a_live_holders_lock_is_broken_only_for_its_own_client_or_a_take_over() {
    let mut first = Rig::on(Records::default(), Some(LockState::Free));
    let resume = first.connect(1, owner(A, 1, Intent::New)).unwrap();
    let (peer, stubborn) =
        (LockState::Target(owner_named("peer")), LockState::Stranger(owner_named("stubborn")));
    for (lock, applicant, expected) in [
        (&peer, owner(A, 2, resume), Ok(true)),
        (&peer, owner(B, 1, Intent::TakeOver), Ok(true)),
        (&peer, owner(A, 1, resume), Err(Cause::Superseded)),
        (&peer, owner(B, 1, Intent::New), Err(Cause::Locked)),
        (&peer, rebooted(A, 100), Err(Cause::OtherBoot)),
        (&LockState::Abandoned(owner_named("dead")), owner(B, 1, Intent::New), Ok(true)),
        (&LockState::Stranger(owner_named("polite")), owner(A, 2, resume), Ok(false)),
        (&stubborn, owner(A, 2, resume), Ok(true)),
        (&stubborn, owner(B, 1, Intent::New), Err(Cause::Locked)),
        (&LockState::Missing, owner(A, 2, resume), Err(Cause::Unsupported)),
    ] {
        let mut rig = first.peer(lock.clone());
        let outcome = rig.connect(1, applicant.clone());
        let has_broken = names(&mut rig.taken).contains("BreakLock");
        assert_eq!(outcome.map(|_| has_broken), expected, "{lock:?} {applicant:?}");
        assert!(outcome.is_ok() || !has_broken);
    }
}

#[test]
fn a_lost_lock_ends_every_connection_and_leaves_its_login_on_the_list() {
    let mut rig = Rig::on(Records::default(), Some(LockState::Free));
    rig.connect(1, export(A, 1, Intent::New)).unwrap();
    rig.connect(2, reader(B, 1)).unwrap();
    rig.taken.clear();
    rig.send(Event::Lost(Problem { cause: Cause::System, why: "it is blocklisted".into() }));
    assert_eq!(BTreeSet::from_iter(rig.ended().into_iter().map(|(key, _)| key)), [1, 2].into());
    (1..=2).for_each(|key| rig.leave(key));
    assert_eq!(names(&mut rig.taken), "Close");
}

#[test]
fn every_writer_that_comes_and_goes_leaves_a_revision_that_outlasts_the_target() {
    let mut rig = Rig::new();
    let mut seen = BTreeSet::from([rig.admissions.writers_summary().revision]);
    let mut visit = |applicant: Applicant| {
        let is_writer = applicant.is_writer();
        let resume = rig.connect(1, applicant).unwrap();
        rig.send(Event::Fenced(1));
        assert_eq!(rig.admissions.writers_summary().any, is_writer);
        rig.leave(1);
        let after = rig.admissions.writers_summary();
        assert!(!after.any && seen.insert(after.revision) == is_writer);
        rig.restart();
        assert_eq!(rig.admissions.writers_summary(), after);
        resume
    };
    let resume = visit(sharer(A, 1, Intent::New));
    visit(sharer(B, 1, Intent::New));
    visit(reader(B, 2));
    visit(sharer(A, 2, resume));
    let resume = visit(owner(A, 3, Intent::New));
    visit(owner(A, 4, resume));
    visit(sharer(B, 3, Intent::New));
}

#[test]
fn a_reader_learns_of_a_writer_that_is_away_or_could_not_be_recorded() {
    let mut rig = Rig::new();
    rig.visit(sharer(A, 1, Intent::New)).unwrap();
    let before = rig.admissions.writers_summary();
    rig.failure = full_disk;
    rig.visit(sharer(B, 1, Intent::New)).unwrap();
    assert_ne!(rig.admissions.writers_summary().revision, before.revision);

    let mut rig = Rig::new();
    rig.visit(export(A, 1, Intent::New)).unwrap();
    assert!(rig.admissions.writers_summary().any);
    rig.release().unwrap();
    assert!(!rig.admissions.writers_summary().any);
}

#[test]
fn a_reader_learns_of_writers_at_other_targets_and_of_strangers() {
    let look = |rig: &mut Rig, lock| {
        rig.lock = Some(lock);
        rig.visit(reader(B, 1)).unwrap();
        rig.admissions.writers_summary()
    };
    let mut there = Rig::on(Records::default(), Some(LockState::Free));
    there.visit(sharer(A, 1, Intent::New)).unwrap();
    let mut here = there.peer(LockState::Free);
    let mut before = look(&mut here, LockState::Free);
    assert_eq!(before, there.admissions.writers_summary());

    there.visit(sharer(A, 2, Intent::New)).unwrap();
    here.stored = there.stored.clone();
    for (lock, has_writer) in [
        (LockState::Target(owner_named("peer")), true),
        (LockState::Stranger(owner_named("rbd")), true),
        (LockState::Abandoned(owner_named("frozen")), false),
    ] {
        let during = look(&mut here, lock);
        let after = look(&mut here, LockState::Free);
        assert_eq!((during.any, after.any), (has_writer, false));
        assert_ne!(if has_writer { before } else { during }.revision, after.revision);
        before = after;
    }
}
