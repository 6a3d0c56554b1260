//! A target's side of a multi-target volume. It takes each step as the RBD volume does.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::Duration;

use zcstore_protocol::Operation;
use zcstore_protocol::control::Cause;
use zcstore_volume::{
    Inspection, LockState, MultiTarget, Problem, StepDone, StepOutcome, StorageEvent, StorageStep,
};

use crate::cluster::{Cluster, LoginId, User};
use crate::faults::{self, Fault, Path, Process};
use crate::storage::Storage;
use crate::timeline::{Time, at, ms, note, now, one_in, up_to};

/// How long a live peer may take to leave the list.
const LEAVING_TIME: Duration = ms(80);
/// The longest time between two looks at the volume that no step has asked for.
pub const REFRESH: Duration = ms(200);

type Subscriber = OnceLock<Box<dyn Fn(StorageEvent) + Send + Sync>>;

/// A target needs a new one once it has lost this.
pub struct Login {
    id: LoginId,
    target: usize,
    pub storage: Storage,
    subscriber: Arc<Subscriber>,
    is_lost: AtomicBool,
    took_lock: AtomicBool,
}

impl Login {
    fn new(target: usize, storage: Storage, subscriber: Arc<Subscriber>) -> Arc<Self> {
        let id = storage.cluster.as_ref().unwrap().lock().unwrap().log_in(User::Target(target));
        let (is_lost, took_lock) = Default::default();
        Arc::new(Self { id, target, storage, subscriber, is_lost, took_lock })
    }

    fn cluster(&self) -> MutexGuard<'_, Cluster> {
        self.storage.cluster.as_ref().unwrap().lock().unwrap()
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Relaxed)
    }

    /// Has a job reach the storage. `arrive` is told whether that lets it in.
    pub fn send_job(self: Arc<Self>, operation: Operation, arrive: impl FnOnce(bool) + 'static) {
        let is_change = operation.modifies();
        assert!(!is_change || self.took_lock.load(Relaxed), "a target writes without the lock");
        send(self.target, self.storage.draw_finish(), move || {
            let is_let_in = self.check_blocklist().is_ok();
            if is_change && !is_let_in {
                self.cluster().note_refused_write(self.id);
            }
            arrive(is_let_in);
        });
    }

    fn check_blocklist(&self) -> Result<(), Problem> {
        let is_blocklisted = self.cluster().is_blocklisted(self.id);
        if is_blocklisted { Err(self.lose(Cause::System, "it is blocklisted")) } else { Ok(()) }
    }

    fn lose(&self, cause: Cause, why: &str) -> Problem {
        let problem = Problem { cause, why: why.into() };
        if !self.is_lost.swap(true, Relaxed) {
            note(format_args!("target {} gives up login {}: {why}", self.target, self.id));
            self.cluster().give_up(self.id);
            self.tell(StorageEvent::Lost(problem.clone()));
        }
        problem
    }

    fn tell(&self, event: StorageEvent) {
        self.subscriber.get().unwrap()(event);
    }

    fn inspect(&self) -> Result<Inspection, Problem> {
        self.check_blocklist()?;
        let lock = self.cluster().state_for(self.id);
        if self.took_lock.load(Relaxed) != (lock == LockState::Ours) {
            return Err(self.lose(Cause::System, "its lock has been broken"));
        }
        Ok(Inspection { volume: self.storage.id(), lock, records: self.storage.records() })
    }

    /// The step has reached the storage.
    fn carry_out(&self, step: &StorageStep) -> StepOutcome {
        self.check_blocklist()?;
        let (storage, id) = (&self.storage, self.id);
        let give_up = |problem: Problem| self.lose(problem.cause, &problem.why);
        match step {
            StorageStep::Inspect => return self.inspect().map(Some),
            StorageStep::StoreClaim(_)
            | StorageStep::StoreEviction(_)
            | StorageStep::StorePath(_)
            | StorageStep::RemovePath(..)
            | StorageStep::Readmit(_) => storage.store(step)?,
            StorageStep::CheckSilent if self.cluster().holder_answers() => {
                return Err(Problem { cause: Cause::Locked, why: "its holder answers".into() });
            }
            StorageStep::CheckSilent => {}
            StorageStep::Enlist => storage.attempt(|| self.cluster().set_listed(id, true))?,
            StorageStep::BreakLock(owner) => self.cluster().break_lock(owner),
            StorageStep::Lock if self.cluster().lock(id) => self.took_lock.store(true, Relaxed),
            StorageStep::Lock => {
                return Err(Problem { cause: Cause::Locked, why: "another has its lock".into() });
            }
            StorageStep::ShutOut => storage.attempt(|| {
                let mut cluster = self.cluster();
                for other in cluster.others_listed(id) {
                    cluster.blocklist_for_good(other);
                    cluster.set_listed(other, false);
                }
            })?,
            StorageStep::Unlock => {
                self.took_lock.store(false, Relaxed);
                storage.attempt(|| self.cluster().unlock(id)).map_err(give_up)?
            }
            StorageStep::Unlist => {
                storage.attempt(|| self.cluster().set_listed(id, false)).map_err(give_up)?
            }
            StorageStep::Close => {}
        }
        Ok(None)
    }

    /// Peers that seem alive have until `deadline` to leave the list before they are shut out.
    fn take_step(self: Arc<Self>, step: StorageStep, deadline: Time, done: StepDone) {
        send(self.target, now() + up_to(ms(4)), move || {
            let has_live_peer = |cluster: &Cluster| {
                cluster.others_listed(self.id).into_iter().any(|peer| cluster.is_watching(peer))
            };
            if step == StorageStep::ShutOut && now() < deadline && has_live_peer(&self.cluster()) {
                return self.take_step(step, deadline, done);
            }
            // The answer takes time too, so it may be out of date when it arrives.
            let outcome = self.carry_out(&step);
            let longest = if matches!(step, StorageStep::StoreClaim(_)) { ms(40) } else { ms(4) };
            at(now() + up_to(longest), move || {
                done(if self.is_lost() { Err(given_up()) } else { outcome })
            });
        });
    }
}

fn given_up() -> Problem {
    Problem { cause: Cause::System, why: "it has given up its login".into() }
}

/// What a target sends is held up by a cut. If the target is frozen by then, it has most often not
/// left the process, and goes on when that wakes.
fn send(target: usize, due: Time, arrive: impl FnOnce() + 'static) {
    at(due.max(faults::release(Fault::Cut(Path::Storage(target)))), move || {
        let wakes = faults::release(Fault::Freeze(Process::Target(target)));
        if wakes == now() || one_in(4) { arrive() } else { at(wakes + up_to(ms(2)), arrive) }
    });
}

/// What one run of a target has of a volume.
pub struct Gateway {
    login: Mutex<Arc<Login>>,
    is_taking_step: Arc<AtomicBool>,
}

impl Gateway {
    pub fn start(target: usize, storage: &Storage) -> Arc<Self> {
        let login = Login::new(target, storage.clone(), Arc::default()).into();
        let gateway = Arc::new(Self { login, is_taking_step: Arc::default() });
        Self::refresh_later(Arc::downgrade(&gateway));
        gateway
    }

    pub fn login(&self) -> Arc<Login> {
        self.login.lock().unwrap().clone()
    }

    fn refresh_later(gateway: Weak<Self>) {
        at(now() + ms(1) + up_to(REFRESH), move || {
            if let Some(running) = gateway.upgrade() {
                running.refresh();
                Self::refresh_later(gateway);
            }
        });
    }

    fn refresh(&self) {
        let login = self.login();
        if login.is_lost() || Process::Target(login.target).is_frozen() {
            return;
        }
        if faults::is_on(Fault::Cut(Path::Storage(login.target))) {
            if one_in(3) {
                login.lose(Cause::Unreachable, "no monitor answers");
            }
        } else if !self.is_taking_step.load(Relaxed)
            && let Ok(inspection) = login.inspect()
            && inspection.lock != LockState::Ours
        {
            login.tell(StorageEvent::Observed(inspection));
        }
    }

    /// No acquisition goes on with another login than it began with.
    pub fn take_step(&self, step: StorageStep, done: StepDone) {
        let mut login = self.login();
        if login.is_lost() {
            if !matches!(step, StorageStep::Inspect | StorageStep::StoreEviction(_)) {
                return done(Err(given_up()));
            }
            login = Login::new(login.target, login.storage.clone(), login.subscriber.clone());
            *self.login.lock().unwrap() = login.clone();
        }
        let is_taking_step = self.is_taking_step.clone();
        assert!(!is_taking_step.swap(true, Relaxed), "a volume is given two steps at once");
        let done = move |outcome| {
            is_taking_step.store(false, Relaxed);
            done(outcome);
        };
        login.take_step(step, now() + LEAVING_TIME, Box::new(done));
    }
}

impl MultiTarget for Gateway {
    fn subscribe(&self, on_event: Box<dyn Fn(StorageEvent) + Send + Sync>) {
        assert!(self.login().subscriber.set(on_event).is_ok());
    }

    fn is_known(&self) -> bool {
        true
    }

    fn problem(&self) -> Option<Problem> {
        None
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        let login = self.login();
        login.cluster().give_up(login.id);
    }
}
