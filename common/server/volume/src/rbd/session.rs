//! An RBD volume's own thread, which takes the steps that wait for the cluster.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use zcstore_protocol::control::Generation;
use zcstore_rbd::{Client, Error, Image};

use super::fencing;
use super::handles::{Handles, Notice};
use super::records::{self, Stage};
use super::request::RbdRequest;
use super::status::{FoundImage, Status, problem_of};
use crate::claim::ClaimRecord;
use crate::custody::{
    Inspection, LockState, Problem, StepDone, StepOutcome, StorageEvent, StorageStep,
};

/// How often an image that has not been found is looked for.
const RETRY: Duration = Duration::from_secs(2);
/// How often one that has is looked at, since it may have been resized, replaced or claimed.
const REFRESH: Duration = Duration::from_secs(10);
const LOST: Error = Error::LockLost("it has given up its login");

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
    request: RbdRequest,
    status: Arc<Status>,
    commands: Sender<Command>,
    /// The addresses that have yet to be forgotten.
    closed_logins: Vec<String>,
    /// That of the claim which the last inspection gave the target.
    inspected: Option<Generation>,
}

impl Session {
    pub fn new(request: RbdRequest, status: Arc<Status>, commands: Sender<Command>) -> Self {
        Self { request, status, commands, closed_logins: Vec::new(), inspected: None }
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
        let image = match &handles {
            Some(handles) => handles.image(),
            None => unwatched.insert(Image::open_unwatched(&self.client()?)?),
        };
        match handles {
            Some(_) => self.note_size(image.bytes()?),
            None => self.note_image(image)?,
        }
        while let Some(address) = self.closed_logins.last() {
            fencing::forget(image, address)?;
            self.closed_logins.pop();
        }
        let has_lock = handles.as_ref().is_some_and(|handles| handles.took_lock.load(Relaxed));
        let inspection = inspect(image, has_lock)?;
        if !has_lock {
            self.status.state().tell(StorageEvent::Observed(inspection));
        }
        Ok(())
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

    fn handles(&self) -> Result<Arc<Handles>, Error> {
        self.status.state().handles.clone().ok_or(LOST)
    }

    fn open_handles(&self) -> Result<Arc<Handles>, Error> {
        if let Ok(handles) = self.handles() {
            return Ok(handles);
        }
        let (commands, status) = (self.commands.clone(), Arc::downgrade(&self.status));
        // A volume that has stopped needs no notice.
        let handles = Handles::open(&self.client()?, move |notice| match notice {
            Notice::HeaderChanged => drop(commands.send(Command::Refresh)),
            Notice::Closed(addresses) => drop(commands.send(Command::Forget(addresses))),
            Notice::Lost(error) => {
                if let Some(status) = status.upgrade() {
                    status.lose(&error);
                }
            }
        })?;
        self.note_image(handles.image())?;
        self.status.state().handles = Some(handles.clone());
        Ok(handles)
    }

    fn note_image(&self, image: &Image) -> Result<(), Error> {
        image.check_settings()?;
        let (id, identity, bytes) = (records::volume_id(image)?, image.identity()?, image.bytes()?);
        let mut state = self.status.state();
        if state.image.as_ref().is_none_or(|known| known.id != id) {
            log::info!("{}: found the image, which has {bytes} bytes", self.status.name);
        }
        state.image = Some(FoundImage { id, identity, bytes });
        state.tell(StorageEvent::Resized);
        Ok(())
    }

    fn note_size(&self, bytes: u64) {
        let mut state = self.status.state();
        match &mut state.image {
            Some(image) if bytes < image.bytes => log::error!(
                "{}: it has been shrunk to {bytes} bytes under its clients; requests beyond that fail",
                self.status.name
            ),
            Some(image) => image.bytes = bytes,
            None => {}
        }
        state.tell(StorageEvent::Resized);
    }

    /// After a failure with nothing open, the next try has a new client, which reads the configuration
    /// and the key again.
    fn note_outcome(&self, error: Option<&Error>) {
        match error {
            None => self.status.set_problem(None),
            Some(error @ (Error::Blocklisted | Error::LockLost(_))) => self.status.lose(error),
            Some(_) if self.handles().is_ok() => {}
            Some(error) => {
                self.status.set_problem(Some(problem_of(error)));
                let client = self.status.state().client.take();
                drop(client);
            }
        }
    }

    fn take_step(&mut self, step: &StorageStep) -> StepOutcome {
        let mut outcome = self.try_step(step);
        match (&outcome, step) {
            (Ok(_), StorageStep::Inspect) => self.note_outcome(None),
            (Ok(_), _) => {}
            (Err(error @ Error::Blocklisted), StorageStep::Inspect) => {
                self.status.lose(error);
                outcome = self.try_step(step);
                self.note_outcome(outcome.as_ref().err());
            }
            // Closing the handles lets go too, as soon as the cluster allows it.
            (Err(error), StorageStep::Unlock | StorageStep::Unlist) => self.status.lose(error),
            (Err(error), _) => self.note_outcome(Some(error)),
        }
        match outcome {
            // What it has found out was true of handles that have been lost since.
            Ok(Some(_)) if self.handles().is_err() => Err(problem_of(&LOST)),
            outcome => outcome.map_err(|error| problem_of(&error)),
        }
    }

    /// Only an inspection opens the handles, so that no acquisition goes on with another login.
    fn try_step(&mut self, step: &StorageStep) -> Result<Option<Inspection>, Error> {
        match step {
            StorageStep::Inspect => {
                let handles = self.open_handles()?;
                let inspection = inspect(handles.image(), handles.took_lock.load(Relaxed))?;
                let claim = inspection.records.claim.record();
                self.inspected = claim.map(|claim| claim.generation);
                // A shared writer may be admitted without a new claim.
                if inspection.lock == LockState::Ours
                    && claim.and_then(ClaimRecord::claimant).is_none()
                {
                    enlist(&handles, Stage::Holding)?;
                }
                return Ok(Some(inspection));
            }
            StorageStep::StoreClaim(claim) => {
                let handles = self.handles()?;
                records::store_claim(handles.image(), claim)?;
                enlist(&handles, Stage::Holding)?;
            }
            StorageStep::StoreEviction(client) => match self.handles() {
                Ok(handles) => records::store_eviction(handles.image(), *client)?,
                Err(_) => {
                    records::store_eviction(&Image::open_unwatched(&self.client()?)?, *client)?
                }
            },
            StorageStep::Enlist => {
                let handles = self.handles()?;
                fencing::check_turn(handles.image(), self.inspected)?;
                enlist(&handles, Stage::Taking)?;
            }
            StorageStep::BreakLock(owner) => fencing::break_lock(self.handles()?.image(), owner)?,
            StorageStep::Lock => {
                let handles = self.handles()?;
                fencing::take_lock(handles.open_writer()?)?;
                handles.took_lock.store(true, Relaxed);
            }
            StorageStep::ShutOut => fencing::shut_out_others(self.handles()?.image())?,
            StorageStep::Unlock => {
                let handles = self.handles()?;
                handles.took_lock.store(false, Relaxed);
                handles.open_writer()?.unlock()?;
            }
            StorageStep::Unlist => {
                let handles = self.handles()?;
                handles
                    .addresses
                    .iter()
                    .try_for_each(|own| records::unlist(handles.image(), own))?;
                handles.is_listed.store(false, Relaxed);
            }
            StorageStep::Close => {
                let handles = self.status.state().handles.take();
                if let Some(handles) = handles {
                    handles.close();
                }
            }
        }
        Ok(None)
    }
}

fn enlist(handles: &Handles, stage: Stage) -> Result<(), Error> {
    handles.is_listed.store(true, Relaxed);
    handles.addresses.iter().try_for_each(|own| records::enlist(handles.image(), own, stage))
}

/// Fails if the cluster and this login disagree on whether it has the lock. Even if the login has not
/// been blocklisted, its writer is then of no use.
fn inspect(image: &Image, took_lock: bool) -> Result<Inspection, Error> {
    match fencing::lock_state(image)? {
        LockState::Missing if took_lock => Err(Error::LockLost("exclusive-lock has been disabled")),
        lock if took_lock != (lock == LockState::Ours) => {
            Err(Error::LockLost("it has been broken"))
        }
        lock => Ok(Inspection {
            volume: records::volume_id(image)?,
            lock,
            records: records::read(image)?,
        }),
    }
}
