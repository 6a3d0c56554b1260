//! An RBD volume's own thread, which takes the steps that wait for the cluster.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use zcstore_protocol::control::{Cause, ClientId};
use zcstore_rbd::{Client, Error, Image};

use super::RbdRequest;
use super::handles::Handles;
use super::status::{FoundImage, Status, problem_of};
use crate::{
    Inspection, LockOwner, LockState, Problem, Records, StepDone, StepOutcome, StorageEvent,
    StorageStep, StoredClaim, evictions,
};

const CLAIM_KEY: &str = "zcstore.claim";
/// How often an image that has not been found is looked for.
const RETRY: Duration = Duration::from_secs(2);
/// How often an idle one is looked at, since it may have been resized or replaced.
const REFRESH: Duration = Duration::from_secs(10);

/// Each eviction has a key of its own, so that two targets cannot overwrite each other's.
pub fn eviction_key(client: ClientId) -> String {
    format!("zcstore.evicted.{}", hex::encode(client.0))
}

pub enum Command {
    Step(StorageStep, StepDone),
    /// Say what is wrong, if anything, and first open the handles or not.
    Prepare(bool, Sender<Option<Problem>>),
    ReadSize,
    Stop,
}

pub struct Session {
    request: RbdRequest,
    status: Arc<Status>,
    commands: Sender<Command>,
}

impl Session {
    pub fn new(request: RbdRequest, status: Arc<Status>, commands: Sender<Command>) -> Self {
        Self { request, status, commands }
    }

    pub fn run(self, commands: &Receiver<Command>) {
        self.find();
        loop {
            let has_problem = self.status.state().problem.is_some();
            match commands.recv_timeout(if has_problem { RETRY } else { REFRESH }) {
                Ok(Command::Step(step, done)) => done(self.take_step(&step)),
                Ok(Command::Prepare(with_queues, tell)) => {
                    let opened = with_queues.then(|| self.handles().err()).flatten();
                    // Whoever asked may have stopped waiting.
                    let _ = tell.send(
                        self.status.state().problem.clone().or(opened.as_ref().map(problem_of)),
                    );
                }
                Ok(Command::ReadSize) => self.read_size(),
                Err(RecvTimeoutError::Timeout) => self.find(),
                Ok(Command::Stop) | Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        let state = std::mem::take(&mut *self.status.state());
        drop(state);
    }

    /// Keeps a client ready, so that a failover does not have to wait for one. The image is not kept
    /// open: a standby would hold up `rbd` commands for as long as it was frozen or dead.
    fn find(&self) {
        let is_open = self.status.state().handles.is_some();
        if !is_open {
            let found =
                self.client().and_then(|client| self.note_image(&Image::open_unwatched(&client)?));
            self.note_outcome(found.as_ref().err());
        }
    }

    fn client(&self) -> Result<Arc<Client>, Error> {
        if let Some(client) = self.status.state().client.clone() {
            return Ok(client);
        }
        let client = Arc::new(Client::connect(&self.request.login, &self.request.name)?);
        self.status.state().client = Some(client.clone());
        Ok(client)
    }

    fn handles(&self) -> Result<Arc<Handles>, Error> {
        if let Some(handles) = self.status.state().handles.clone() {
            return Ok(handles);
        }
        let commands = self.commands.clone();
        let handles = Handles::open(&self.client()?, &self.status, move || {
            drop(commands.send(Command::ReadSize))
        })?;
        self.note_image(handles.reader().image())?;
        self.status.state().handles = Some(handles.clone());
        Ok(handles)
    }

    fn note_image(&self, image: &Image) -> Result<(), Error> {
        image.check_settings()?;
        let found = FoundImage { identity: image.identity()?, bytes: image.bytes()? };
        let mut state = self.status.state();
        if state.image.as_ref().is_none_or(|it| it.identity != found.identity) {
            log::info!("{}: found the image, which has {} bytes", self.status.name, found.bytes);
        }
        state.image = Some(found);
        state.tell(StorageEvent::Resized);
        Ok(())
    }

    fn read_size(&self) {
        let handles = self.status.state().handles.clone();
        let Some(Ok(bytes)) = handles.map(|it| it.reader().image().bytes()) else { return };
        let mut state = self.status.state();
        match &mut state.image {
            Some(image) if bytes < image.bytes => {
                log::error!(
                    "{}: it has been shrunk to {bytes} bytes under its clients; requests beyond that fail",
                    self.status.name
                )
            }
            Some(image) => image.bytes = bytes,
            None => {}
        }
        state.tell(StorageEvent::Resized);
    }

    /// After a failure with nothing open, the next try has a new client, which reads the configuration
    /// and the key again.
    fn note_outcome(&self, error: Option<&Error>) {
        let is_open = self.status.state().handles.is_some();
        match error {
            None => self.status.set_problem(None),
            Some(error @ Error::Blocklisted) => self.status.lose(problem_of(error)),
            Some(_) if is_open => {}
            Some(error) => {
                self.status.set_problem(Some(problem_of(error)));
                let client = self.status.state().client.take();
                drop(client);
            }
        }
    }

    fn take_step(&self, step: &StorageStep) -> StepOutcome {
        let mut outcome = self.try_step(step);
        if let (Err(error @ Error::Blocklisted), StorageStep::Inspect) = (&outcome, step) {
            self.note_outcome(Some(error));
            outcome = self.try_step(step);
        }
        match (&outcome, step) {
            // Closing the handles releases the lock too, as soon as the cluster lets it.
            (Err(error), StorageStep::Unlock) if !matches!(error, Error::Blocklisted) => {
                self.status.lose(problem_of(error))
            }
            (Ok(_), StorageStep::Unlock | StorageStep::Close) => {}
            _ => self.note_outcome(outcome.as_ref().err()),
        }
        let state = self.status.state();
        match outcome {
            // What it has found out was true of handles that have been lost since.
            Ok(_) if state.handles.is_none() && *step != StorageStep::Close => Err(lost()),
            outcome => outcome.map_err(|it| problem_of(&it)),
        }
    }

    fn try_step(&self, step: &StorageStep) -> Result<Option<Inspection>, Error> {
        let open = self.status.state().handles.clone();
        match step {
            StorageStep::Inspect => return inspect(&*self.handles()?).map(Some),
            StorageStep::StoreClaim(claim) => {
                self.handles()?.reader().image().set_metadata(CLAIM_KEY, &claim.to_string())?
            }
            StorageStep::StoreEviction(client) => {
                let image = Image::open_unwatched(&self.client()?)?;
                let volume = FoundImage { identity: image.identity()?, bytes: 0 }.id();
                image.set_metadata(&eviction_key(*client), &evictions::line(&[*client], volume))?
            }
            StorageStep::Enlist | StorageStep::ShutOut | StorageStep::Unlist => {}
            StorageStep::BreakLock(LockOwner(owner)) => {
                log::warn!(
                    "{}: taking the lock from {owner}, which Ceph will blocklist",
                    self.status.name
                );
                self.handles()?.open_writer()?.break_lock(owner)?;
            }
            StorageStep::Lock => {
                let handles = self.handles()?;
                let writer = handles.open_writer()?;
                // Before the lock is ours, so that a failure leaves nothing to undo. Whoever had it last
                // has released it or has been blocklisted by now, or else librbd does this itself.
                self.client()?.wait_for_latest_map()?;
                writer.lock()?;
                handles.took_lock.store(true, Relaxed);
            }
            StorageStep::Unlock => {
                open.iter().for_each(|it| it.took_lock.store(false, Relaxed));
                open.iter().filter_map(|it| it.writer()).try_for_each(|it| it.image().unlock())?
            }
            StorageStep::Close => {
                self.status.state().handles = None;
                open.into_iter().for_each(Handles::close);
            }
        }
        Ok(None)
    }
}

fn inspect(handles: &Handles) -> Result<Inspection, Error> {
    let image = handles.reader().image();
    let lock = if !image.has_lock()? {
        LockState::Missing
    } else if handles.writer().map_or(Ok(false), |it| it.image().is_lock_owner())? {
        LockState::Ours
    } else if handles.took_lock.load(Relaxed) {
        // Even if it was not blocklisted, this handle believes that it has the lock, and is of no use.
        return Err(Error::Blocklisted);
    } else {
        match image.lock_owner()? {
            None => LockState::Free,
            Some(owner) if image.is_watched_by(&owner)? => LockState::Target(LockOwner(owner)),
            Some(owner) => LockState::Abandoned(LockOwner(owner)),
        }
    };
    let volume = FoundImage { identity: image.identity()?, bytes: 0 }.id();
    let claim =
        image.metadata(CLAIM_KEY)?.map_or(StoredClaim::None, |it| StoredClaim::parse(&it, volume));
    Ok(Inspection { volume, lock, records: Records { claim, ..Records::default() } })
}

fn lost() -> Problem {
    Problem { cause: Cause::System, why: "this target has just lost its hold on the image".into() }
}
