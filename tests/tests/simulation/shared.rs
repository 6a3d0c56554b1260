//! The storage of a shared volume, as Ceph behaves. It checks no write against the lock, and turns
//! away only a client that has been blocklisted, so all else is up to the targets.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use zcstore_protocol::Operation;
use zcstore_protocol::control::{Cause, VolumeId};
use zcstore_volume::{
    Inspection, LockOwner, LockState, MultiTarget, Problem, StepDone, StorageEvent, StorageStep,
    StoredClaim,
};

use crate::faults::{self, Fault, Path};
use crate::timeline::{Time, at, ms, note, now, up_to};
use crate::volume::Storage;

/// How long a dead target's client still seems to be there.
const WATCH_TIMEOUT: Duration = ms(300);

/// A volume's lock, and every client that the volume has had.
#[derive(Default)]
pub struct Lock {
    owner: Option<usize>,
    clients: Vec<Watcher>,
}

#[derive(Default)]
struct Watcher {
    is_blocklisted: bool,
    died: Option<Time>,
}

impl Lock {
    fn state_for(&self, client: usize) -> LockState {
        let Some(owner) = self.owner else { return LockState::Free };
        match self.clients[owner].died {
            _ if owner == client => LockState::Ours,
            Some(time) if time + WATCH_TIMEOUT < now() => {
                LockState::Abandoned(LockOwner(owner.to_string()))
            }
            _ => LockState::Target(LockOwner(owner.to_string())),
        }
    }

    fn break_from(&mut self, LockOwner(name): &LockOwner) {
        if let Some(owner) = self.owner.take_if(|it| it.to_string() == *name) {
            note(format_args!("client {owner} of the storage is blocklisted"));
            self.clients[owner].is_blocklisted = true;
        }
    }
}

/// What one run of a target has of a volume.
struct Session {
    target: usize,
    storage: Arc<Storage>,
    on_event: OnceLock<Box<dyn Fn(StorageEvent) + Send + Sync>>,
    /// Steps and claims are carried out one after another.
    busy_until: Mutex<Time>,
}

impl Session {
    fn lock(&self) -> MutexGuard<'_, Lock> {
        self.storage.lock.as_ref().unwrap().lock().unwrap()
    }

    fn cut_ends(&self) -> Time {
        faults::release(Fault::Cut(Path::Storage(self.target)))
    }

    /// Schedules the next part of a step.
    fn then(&self, action: impl FnOnce() + 'static) {
        let mut busy_until = self.busy_until.lock().unwrap();
        *busy_until = self.cut_ends().max(*busy_until) + up_to(ms(4));
        at(*busy_until, action);
    }
}

/// A target's login to the storage. It needs a new one once it has been blocklisted.
pub struct Client {
    id: usize,
    session: Arc<Session>,
    /// Whether it has noticed that it is blocklisted.
    is_lost: AtomicBool,
    believes_it_has_lock: AtomicBool,
}

impl Client {
    fn new(session: Arc<Session>) -> Arc<Self> {
        let id = session.lock().clients.len();
        session.lock().clients.push(Watcher::default());
        Arc::new(Self { id, session, is_lost: false.into(), believes_it_has_lock: false.into() })
    }

    pub fn storage(&self) -> Arc<Storage> {
        self.session.storage.clone()
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Relaxed)
    }

    /// Returns when a job that starts now reaches the storage.
    pub fn send(&self, operation: Operation) -> Time {
        assert!(
            !operation.modifies() || self.believes_it_has_lock.load(Relaxed),
            "a target writes without the lock"
        );
        self.session.storage.draw_finish().max(self.session.cut_ends())
    }

    /// Call it when something of this client's reaches the storage.
    pub fn is_turned_away(&self) -> bool {
        let is_blocklisted = self.session.lock().clients[self.id].is_blocklisted;
        if is_blocklisted && !self.is_lost.swap(true, Relaxed) {
            self.tell(StorageEvent::Lost(problem("it is blocklisted")));
        }
        is_blocklisted
    }

    fn tell(&self, event: StorageEvent) {
        self.session.on_event.get().unwrap()(event);
    }

    fn carry_out(&self, step: &StorageStep) -> Result<Option<Inspection>, Problem> {
        if self.is_turned_away() {
            return Err(problem("it is blocklisted"));
        }
        let mut lock = self.session.lock();
        match step {
            StorageStep::Inspect => {
                let storage = &self.session.storage;
                let volume = VolumeId([storage.index as u8; 16]);
                return Ok(Some(Inspection {
                    volume,
                    lock: lock.state_for(self.id),
                    records: storage.records(),
                }));
            }
            StorageStep::StoreClaim(claim) => {
                *self.session.storage.claim.lock().unwrap() = StoredClaim::Some(claim.clone())
            }
            StorageStep::BreakLock(owner) => lock.break_from(owner),
            StorageStep::Lock => {
                match lock.state_for(self.id) {
                    LockState::Target(_) => return Err(problem("another has taken the lock")),
                    LockState::Abandoned(owner) => lock.break_from(&owner),
                    _ => {}
                }
                note(format_args!(
                    "volume {}: target {} has the lock, as client {}",
                    self.session.storage.index, self.session.target, self.id
                ));
                lock.owner = Some(self.id);
                self.believes_it_has_lock.store(true, Relaxed);
            }
            StorageStep::Unlock => {
                lock.owner.take_if(|it| *it == self.id);
                self.believes_it_has_lock.store(false, Relaxed);
            }
            _ => {}
        }
        Ok(None)
    }
}

fn problem(why: &str) -> Problem {
    Problem { cause: Cause::System, why: why.into() }
}

/// A target's side of a shared volume.
pub struct Gateway(Mutex<Arc<Client>>);

impl Gateway {
    pub fn new(target: usize, storage: &Storage) -> Option<Self> {
        storage.lock.as_ref()?;
        let session = Session {
            target,
            storage: Arc::new(storage.clone()),
            on_event: OnceLock::new(),
            busy_until: Mutex::default(),
        };
        Some(Self(Client::new(Arc::new(session)).into()))
    }

    pub fn client(&self) -> Arc<Client> {
        self.0.lock().unwrap().clone()
    }

    pub fn start(&self, step: StorageStep, done: StepDone) {
        let session = self.client().session.clone();
        if self.client().is_lost() {
            *self.0.lock().unwrap() = Client::new(session.clone());
        }
        // The answer takes time too, so it may be out of date when it arrives.
        let outcome = Arc::new(Mutex::new(None));
        let (client, result) = (self.client(), outcome.clone());
        session.then(move || *result.lock().unwrap() = Some(client.carry_out(&step)));
        let client = self.client();
        session.then(move || {
            let outcome = outcome.lock().unwrap().take().unwrap();
            done(if client.is_lost() { Err(problem("it is blocklisted")) } else { outcome });
        });
    }
}

impl MultiTarget for Gateway {
    fn subscribe(&self, on_event: Box<dyn Fn(StorageEvent) + Send + Sync>) {
        assert!(self.client().session.on_event.set(on_event).is_ok());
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
        let client = self.client();
        client.session.lock().clients[client.id].died = Some(now());
    }
}
