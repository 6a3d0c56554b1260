//! Rolls an image back so that it seems to happen at one moment.
//!
//! librbd rolls back one object after another. So one write of a record first decides the rollback,
//! and gives the volume a new id. No client is admitted until the work is done, and any target finishes
//! it if its own has died. Whoever does it is on the list of the lock's holders, so that one which was
//! only frozen can write nothing later.

use zcstore_protocol::control::Cause;
use zcstore_rbd::{Error, Header, Image};

use super::fencing;
use super::identity::{Phase, Rollbacks};
use super::records::{self, Stage};
use super::users::{Among, check_unused};
use crate::custody::Problem;
use crate::progress::Progress;

/// Finishes a rollback that was cut short, and then makes the one that is `wanted`, if any. The handle
/// must have a login of its own.
pub fn roll_back(image: &Image, wanted: Option<(&str, &Progress)>) -> Result<(), Problem> {
    let (header, own) = (image.header()?, image.client().addresses()?);
    fencing::take_free_lock(image).map_err(|error| match error {
        Error::Locked => Problem::new(Cause::Claimed, "another client of Ceph has its lock, as during a rollback; wait for that, or half a minute if it has died"),
        error => error.into(),
    })?;
    own.iter().try_for_each(|address| records::enlist(image, address, Stage::Holding))?;
    let outcome = with_lock(image, &header, wanted);
    image.unlock()?;
    own.iter().try_for_each(|address| records::unlist(image, address))?;
    outcome
}

fn with_lock(
    image: &Image,
    header: &Header,
    wanted: Option<(&str, &Progress)>,
) -> Result<(), Problem> {
    image.finish_snapshot_removals()?;
    let mut record = Rollbacks::read(header)?;
    if matches!(record.phase, Phase::Decided(..)) {
        // librbd rolls the map back before the objects, and a second attempt skips those that the map
        // lacks. Their discarded data would come back with the next write to a part of them.
        image.rebuild_object_map()?;
    }
    finish(image, header, &mut record)?;
    let Some((snapshot, progress)) = wanted else { return Ok(()) };

    record.enter(Phase::Asking, header)?;
    let is_free = check_unused(image, None, Among::Anybody)
        .and_then(|()| records::read(header)?.check_unclaimed())
        .and_then(|()| Ok(progress.confirm()?));
    if is_free.is_ok() {
        record.count += 1;
        record.enter(Phase::Decided(snapshot.into(), header.bytes()?), header)?;
    }
    finish(image, header, &mut record)?;
    is_free
}

fn finish(image: &Image, header: &Header, record: &mut Rollbacks) -> Result<(), Error> {
    if let Phase::Decided(snapshot, bytes) = &record.phase {
        image.roll_back(snapshot)?;
        if header.bytes()? < *bytes {
            image.grow(*bytes)?;
        }
        // Whatever it starts with now, its clients wrote that.
        records::unmark_plain(image)?;
    }
    if record.is_finished() { Ok(()) } else { record.enter(Phase::Done, header) }
}
