//! What an RBD volume's threads know of it. Its lock is never held while anything waits.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use zcstore_protocol::control::pool::Limits;
use zcstore_protocol::control::{Cause, VolumeId};
use zcstore_rbd::{Client, Error, ImageName};

use super::handles::{Handles, close_elsewhere};
use crate::custody::{Problem, StorageEvent};

pub struct Status {
    pub name: String,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    pub client: Option<Arc<Client>>,
    pub image: Option<FoundImage>,
    pub handles: Option<Arc<Handles>>,
    pub problem: Option<Problem>,
    pub limits: Limits,
    pub on_event: Option<Box<dyn Fn(StorageEvent) + Send + Sync>>,
}

#[derive(Clone)]
pub struct FoundImage {
    pub id: VolumeId,
    /// The text that the id is the digest of.
    pub identity: String,
    pub id_in_pool: String,
    pub bytes: u64,
}

impl Status {
    pub fn new(name: &ImageName) -> Self {
        Self { name: name.to_string(), state: Mutex::default() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_problem(&self, problem: Option<Problem>) {
        self.state().problem = problem;
    }

    /// Gives up the client and its handles, and with them the lock. The next step makes new ones.
    pub fn lose(&self, error: &Error) {
        let problem = problem_of(error);
        if problem.cause == Cause::Unreachable {
            self.set_problem(Some(problem.clone()));
        }
        let mut state = self.state();
        let (client, handles) = (state.client.take(), state.handles.take());
        if let Some(handles) = &handles {
            handles.mark_lost();
        }
        state.tell(StorageEvent::Lost(problem.clone()));
        drop(state);
        match error {
            Error::Changed(why) if handles.is_some() => {
                log::error!("{}: {why}; ending its connections", self.name);
            }
            Error::Changed(_) | Error::NoMonitor(_) => {}
            _ if client.is_none() && handles.is_none() => {}
            _ => log::warn!("{}: {error}; going on as a standby, with a new client", self.name),
        }
        close_elsewhere(move || drop((handles, client)));
    }
}

impl State {
    pub fn tell(&self, event: StorageEvent) {
        if let Some(on_event) = &self.on_event {
            on_event(event);
        }
    }
}

pub fn problem_of(error: &Error) -> Problem {
    let cause = match error {
        Error::NoMonitor(_) => Cause::Unreachable,
        Error::Locked | Error::LockMoving => Cause::Locked,
        Error::NoPool(_) | Error::NoImage(_) | Error::NoSnapshot(_) => Cause::Unavailable,
        Error::Unfit(_) | Error::Changed(_) => Cause::Unavailable,
        _ => Cause::System,
    };
    Problem { cause, why: error.to_string() }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        problem_of(&error)
    }
}
