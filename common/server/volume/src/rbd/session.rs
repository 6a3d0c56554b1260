//! An RBD volume's own thread, which does whatever waits for the cluster, and follows the image.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use zcstore_protocol::control::Generation;
use zcstore_rbd::{Client, Error, Image};

use super::handles::{Handles, Notice};
use super::identity::volume_id;
use super::request::RbdRequest;
use super::sleepers::Sleepers;
use super::status::{FoundImage, Status, problem_of};
use super::{fencing, fitness, records};
use crate::custody::{
    Inspection, LockOwner, LockState, Problem, StepDone, StorageEvent, StorageStep,
};

/// How often an image that has not been found is looked for.
const RETRY: Duration = Duration::from_secs(2);
/// How often one that has is looked at, since it may have been resized, replaced or claimed.
const REFRESH: Duration = Duration::from_secs(10);
pub const LOST: Error = Error::LockLost("it has given up its login");

pub enum Command {
    Step(StorageStep, StepDone),
    /// Say what is wrong, if anything, and first open the handles or not.
    Prepare(bool, Sender<Option<Problem>>),
    Refresh,
    /// A login that was given up while it was on the list has closed the image.
    Forget(Vec<String>),
    Stop,
}

pub struct Session {
    pub(super) request: RbdRequest,
    pub(super) status: Arc<Status>,
    /// For a pool's volume: for whom it has been opened.
    user: Option<String>,
    commands: Sender<Command>,
    /// The addresses that have yet to be forgotten.
    closed_logins: Vec<String>,
    /// That of the claim which the last inspection gave the target.
    pub(super) inspected: Option<Generation>,
    sleepers: Sleepers,
}

impl Session {
    pub fn new(
        request: RbdRequest,
        user: Option<String>,
        status: Arc<Status>,
        commands: Sender<Command>,
    ) -> Self {
        let (closed_logins, inspected, sleepers) = Default::default();
        Self { request, status, user, commands, closed_logins, inspected, sleepers }
    }

    pub fn run(mut self, commands: &Receiver<Command>) {
        self.refresh();
        loop {
            let has_problem = self.status.state().problem.is_some();
            match commands.recv_timeout(if has_problem { RETRY } else { REFRESH }) {
                Ok(Command::Step(step, done)) => done(self.take_step(&step)),
                Ok(Command::Prepare(with_queues, tell)) => {
                    let opened = with_queues.then(|| self.open_handles().err()).flatten();
                    // Whoever asked may have stopped waiting.
                    let _ = tell.send(
                        self.status.state().problem.clone().or(opened.as_ref().map(problem_of)),
                    );
                }
                Ok(Command::Forget(addresses)) => {
                    self.closed_logins.extend(addresses);
                    self.refresh();
                }
                Ok(Command::Refresh) | Err(RecvTimeoutError::Timeout) => self.refresh(),
                Ok(Command::Stop) | Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        let state = std::mem::take(&mut *self.status.state());
        drop(state);
    }

    fn refresh(&mut self) {
        let refreshed = self.try_refresh();
        self.note_outcome(refreshed.as_ref().err());
    }

    /// Keeps a client ready, so that a failover does not have to wait for one. The image is not kept
    /// open: a standby would hold up `rbd` commands for as long as it was frozen or dead.
    fn try_refresh(&mut self) -> Result<(), Error> {
        let (handles, unwatched) = (self.handles().ok(), &mut None);
        let (image, is_new) = match &handles {
            Some(handles) => (handles.image(), false),
            None => {
                let image = &*unwatched.insert(self.open(Image::open_unwatched)?);
                (image, self.note_image(image)?)
            }
        };
        while let Some(address) = self.closed_logins.last() {
            fencing::forget(image, address)?;
            self.closed_logins.pop();
        }
        if self.user.is_some() && self.request.name.snapshot.is_none() {
            let limits = records::read_label(&image.header()?)?.limits;
            let mut state = self.status.state();
            state.limits = limits;
            state.tell(StorageEvent::Resized);
        }
        let inspection = match &handles {
            Some(handles) => self.inspect_open(handles)?,
            None => inspect(image, false)?,
        };
        if inspection.lock != LockState::Ours {
            self.status.state().tell(StorageEvent::Observed(inspection.clone()));
        }
        self.sleepers.look(&self.request, image, &inspection.lock);
        fitness::check_header(image)?;
        if is_new || self.status.state().problem.is_some() {
            fitness::check_data(image, self.request.is_raw)?;
        }
        Ok(())
    }

    /// Follows the image that the handles have open, and inspects it.
    pub(super) fn inspect_open(&self, handles: &Handles) -> Result<Inspection, Error> {
        let (image, guard) = (handles.image(), handles.guard());
        guard.renew(image)?;
        if image.reads_take_lock()? {
            return Err(Error::Changed("the image has been given a journal".into()));
        }
        self.note_size(image.bytes()?)?;
        let inspection = inspect(image, handles.took_lock.load(Relaxed))?;
        if self.status.state().image.as_ref().is_some_and(|known| known.id != inspection.volume) {
            return Err(Error::Changed("the image has been rolled back".into()));
        }
        if guard.has_seen_stranger(image)? && inspection.lock != LockState::Ours {
            let lock = LockState::Stranger(LockOwner("an unknown address".into()));
            self.status
                .state()
                .tell(StorageEvent::Observed(Inspection { lock, ..inspection.clone() }));
        }
        Ok(inspection)
    }

    /// If the image has been found before and is missing now, this tells what has become of it.
    pub(super) fn open<T>(
        &self,
        open: impl FnOnce(&Arc<Client>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let client = self.client()?;
        let known = self.status.state().image.as_ref().map(|image| image.id_in_pool.clone());
        match (open(&client), known) {
            (Err(error @ Error::NoImage(_)), Some(id)) => client.check_name(&id).and(Err(error)),
            (opened, _) => opened,
        }
    }

    fn client(&self) -> Result<Arc<Client>, Error> {
        if let Some(client) = self.status.state().client.clone() {
            return Ok(client);
        }
        let client = self.request.log_in()?;
        // So that it knows the monitors before it is ever in doubt of them.
        client.ping()?;
        self.status.state().client = Some(client.clone());
        Ok(client)
    }

    pub(super) fn handles(&self) -> Result<Arc<Handles>, Error> {
        self.status.state().handles.clone().ok_or(LOST)
    }

    pub(super) fn open_handles(&self) -> Result<Arc<Handles>, Error> {
        if let Ok(handles) = self.handles() {
            return Ok(handles);
        }
        let (commands, status) = (self.commands.clone(), Arc::downgrade(&self.status));
        // A volume that has stopped needs no notice.
        let notify = move |notice| match notice {
            Notice::HeaderChanged => drop(commands.send(Command::Refresh)),
            Notice::Closed(addresses) => drop(commands.send(Command::Forget(addresses))),
            Notice::Lost(error) => {
                if let Some(status) = status.upgrade() {
                    give_up(&status, &commands, &error);
                }
            }
        };
        let handles = self.open(|client| Handles::open(client, self.user.as_deref(), notify))?;
        self.note_image(handles.image())?;
        self.status.state().handles = Some(handles.clone());
        Ok(handles)
    }

    /// Returns whether it is one that was not known.
    fn note_image(&self, image: &Image) -> Result<bool, Error> {
        let found = FoundImage {
            id: volume_id(&image.header()?)?,
            identity: image.identity()?,
            id_in_pool: image.id()?,
            bytes: image.bytes()?,
        };
        let mut state = self.status.state();
        let is_new = state.image.as_ref().is_none_or(|known| known.id != found.id);
        if is_new {
            log::info!("{}: found the image, which has {} bytes", self.status.name, found.bytes);
        }
        state.image = Some(found);
        state.tell(StorageEvent::Resized);
        Ok(is_new)
    }

    /// librbd would cut a write short at a new end, and give zeros if the image grew again.
    fn note_size(&self, bytes: u64) -> Result<(), Error> {
        let mut state = self.status.state();
        if let Some(image) = &mut state.image {
            if bytes < image.bytes {
                let why =
                    format!("the image has been shrunk from {} to {bytes} bytes", image.bytes);
                return Err(Error::Changed(why));
            }
            image.bytes = bytes;
        }
        state.tell(StorageEvent::Resized);
        Ok(())
    }

    /// After a failure, the next handles have a new client, which reads the configuration, the key and
    /// the user's caps again.
    pub(super) fn note_outcome(&self, error: Option<&Error>) {
        let Some(error) = error else { return self.status.set_problem(None) };
        match (error, self.handles().is_ok()) {
            (Error::Blocklisted | Error::LockLost(_), _) | (Error::Changed(_), true) => {
                return give_up(&self.status, &self.commands, error);
            }
            (Error::Unfit(_), _) | (_, false) => self.status.set_problem(Some(problem_of(error))),
            (Error::OnlyReadable(_), true) => {}
            (_, true) => return,
        }
        let client = self.status.state().client.take();
        drop(client);
    }
}

/// Ends the present connections. If the image has changed, a fresh look tells whether any can return.
fn give_up(status: &Status, commands: &Sender<Command>, error: &Error) {
    status.lose(error);
    if let Error::Changed(_) = error {
        let _ = commands.send(Command::Refresh);
    }
}

/// Fails if the cluster and this login disagree on whether it has the lock. Even if the login has not
/// been blocklisted, its writer is then of no use.
fn inspect(image: &Image, took_lock: bool) -> Result<Inspection, Error> {
    match fencing::lock_state(image)? {
        _ if took_lock && !image.has_lock()? => {
            Err(Error::LockLost("exclusive-lock has been disabled"))
        }
        lock if took_lock != (lock == LockState::Ours) => {
            Err(Error::LockLost("it has been broken"))
        }
        lock => Ok(Inspection {
            volume: volume_id(&image.header()?)?,
            lock,
            records: records::read(&image.header()?)?,
        }),
    }
}
