//! The steps that an RBD volume takes for its admissions.

use std::sync::atomic::Ordering::Relaxed;

use zcstore_rbd::{Error, Image};

use super::handles::Handles;
use super::records::{self, Stage};
use super::session::{LOST, Session};
use super::status::problem_of;
use super::{fencing, fitness};
use crate::claim::ClaimRecord;
use crate::custody::{Inspection, LockState, StepOutcome, StorageStep};

impl Session {
    pub(super) fn take_step(&mut self, step: &StorageStep) -> StepOutcome {
        let mut outcome = self.try_step(step);
        match (&outcome, step) {
            (Ok(_), StorageStep::Inspect) => self.note_outcome(None),
            (Ok(_), _) => {}
            (Err(error @ (Error::Blocklisted | Error::Changed(_))), StorageStep::Inspect) => {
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
            StorageStep::Inspect => return self.inspect_for_client().map(Some),
            StorageStep::StoreClaim(claim) => {
                let handles = self.handles()?;
                records::store_claim(handles.image(), claim)?;
                enlist(&handles, Stage::Holding)?;
            }
            StorageStep::StoreEviction(client) => match self.handles() {
                Ok(handles) => records::store_eviction(handles.image(), *client)?,
                Err(_) => records::store_eviction(&self.open(Image::open_unwatched)?, *client)?,
            },
            StorageStep::StorePath(path) => records::store_path(self.handles()?.image(), *path)?,
            StorageStep::RemovePath(host, id) => {
                records::remove_path(self.handles()?.image(), *host, *id)?
            }
            StorageStep::Readmit(host) => records::readmit(self.handles()?.image(), *host)?,
            StorageStep::CheckSilent => fencing::check_silent(self.handles()?.image())?,
            StorageStep::Enlist => {
                let handles = self.handles()?;
                handles.image().check_writable()?;
                fencing::check_turn(handles.image(), self.inspected)?;
                enlist(&handles, Stage::Taking)?;
            }
            StorageStep::BreakLock(owner) => fencing::break_lock(self.handles()?.image(), owner)?,
            StorageStep::Lock => {
                let handles = self.handles()?;
                fencing::take_lock(handles.open_writer()?)?;
                handles.took_lock.store(true, Relaxed);
            }
            StorageStep::ShutOut => {
                let handles = self.handles()?;
                fencing::shut_out_others(handles.image())?;
                records::unmark_plain(handles.image())?;
                // Only space is at stake, which is no reason to keep a writer out.
                if let Err(error) = handles.open_writer()?.finish_snapshot_removals() {
                    log::warn!("{}: {error}", self.request.name);
                }
            }
            StorageStep::Unlock => {
                let handles = self.handles()?;
                fitness::note_what_writers_left(handles.image())?;
                handles.took_lock.store(false, Relaxed);
                handles.open_writer()?.unlock()?;
            }
            StorageStep::Unlist => unlist(&*self.handles()?)?,
            StorageStep::Close => {
                let handles = self.status.state().handles.take();
                if let Some(handles) = handles {
                    handles.close();
                }
            }
        }
        Ok(None)
    }

    fn inspect_for_client(&mut self) -> Result<Inspection, Error> {
        let handles = self.open_handles()?;
        let inspection = self.inspect_open(&handles)?;
        let has_lock = inspection.lock == LockState::Ours;
        fitness::check_header(handles.image())?;
        if !has_lock {
            fitness::check_data(handles.image(), self.request.is_raw)?;
        }
        let claim = inspection.records.claim.record();
        self.inspected = claim.map(|claim| claim.generation);
        // A shared writer may be admitted without a new claim.
        if has_lock && claim.and_then(ClaimRecord::claimant).is_none() {
            enlist(&handles, Stage::Holding)?;
        }
        Ok(inspection)
    }
}

fn enlist(handles: &Handles, stage: Stage) -> Result<(), Error> {
    handles.is_listed.store(true, Relaxed);
    handles.addresses.iter().try_for_each(|own| records::enlist(handles.image(), own, stage))
}

/// A login that was never listed may be one that cannot write.
fn unlist(handles: &Handles) -> Result<(), Error> {
    if handles.is_listed.load(Relaxed) {
        handles.addresses.iter().try_for_each(|own| records::unlist(handles.image(), own))?;
    }
    handles.is_listed.store(false, Relaxed);
    Ok(())
}
