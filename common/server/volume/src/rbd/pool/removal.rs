//! Removes an image so that it seems to happen at one moment.
//!
//! The image first gets a hidden name, in one step. A target that opens an image announces itself and
//! then checks the name, and a remover changes the name and then looks for users, so one of them sees
//! the other. An image keeps its hidden name for as long as clones need it.

use std::sync::Arc;
use std::time::SystemTime;

use zcstore_protocol::control::{Cause, Name};
use zcstore_rbd::{Client, Error, Header, Image};

use super::sibling;
use crate::custody::Problem;
use crate::progress::Progress;
use crate::rbd::users::{Among, check_unused};
use crate::rbd::{fencing, records};

const HIDDEN: &str = ".zcstore-";
/// The image's id, a dash and its former name follow. A draft has none.
const REMOVED: &str = ".zcstore-removed-";
/// A draft has no watcher until librbd has made it.
const MAKING_SECONDS: u64 = 10;

/// Removes the client's image, unless it is in use.
pub fn remove(client: &Arc<Client>, progress: &Progress) -> Result<(), Problem> {
    let (name, image) = (&client.name().image, Image::open_unwatched(client)?);
    check_removable(&image, Among::Anybody)?;
    let id = image.id()?;
    progress.confirm()?;
    hide(client, &id, name, name)?;
    // It may have been the last clone of one that has been removed.
    if let Err(problem) = sweep(client) {
        log::debug!("{}: {}", client.name(), problem.why);
    }
    Ok(())
}

/// Removes a draft, whatever state it is in.
pub fn discard(client: &Arc<Client>, draft: &str) -> Result<(), Problem> {
    let Some(id) = client.look_up(draft)? else { return Ok(()) };
    client.unlink(draft)?;
    hide(client, &id, draft, "")
}

pub fn sweep(client: &Arc<Client>) -> Result<(), Problem> {
    let (now, mut outcome) =
        (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(), Ok(()));
    for name in client.half_removed_images()?.iter().filter(|name| name.starts_with(REMOVED)) {
        outcome = outcome.and(sibling(client, name, None)?.remove_image().map_err(Problem::from));
    }
    // Ids start with a count, so this order has most clones before their parents.
    for (name, id) in client.images(HIDDEN)?.into_iter().rev() {
        let is_stray =
            |made: u64| made.abs_diff(now) > MAKING_SECONDS && !is_watched(client, &name);
        if name.starts_with(REMOVED) {
            outcome = outcome.and(finish(client, &id, &name));
        } else if Name::time_of_draft(&name).is_some_and(is_stray) {
            outcome = outcome.and(discard(client, &name));
        }
    }
    outcome
}

fn is_watched(client: &Arc<Client>, name: &str) -> bool {
    let watchers = || Image::open_unwatched(&sibling(client, name, None)?)?.watchers();
    // One that was never completed cannot be opened.
    watchers().is_ok_and(|watchers| !watchers.is_empty())
}

fn check_removable(image: &Image, among: Among) -> Result<(), Problem> {
    let header = image.header()?;
    check_unused(image, None, among)?;
    records::read(&header)?.check_unclaimed()?;
    match header.snapshots()?.iter().filter(|snapshot| snapshot.is_users).count() {
        0 => Ok(()),
        count => Err(Problem::has_snapshots(count)),
    }
}

fn hide(client: &Arc<Client>, id: &str, name: &str, former: &str) -> Result<(), Problem> {
    let hidden = format!("{REMOVED}{id}-{former}");
    client.rename(id, name, &hidden)?;
    finish(client, id, &hidden)
}

/// Takes an image with a hidden name as far as it can go now. It fails only if the image stays in use.
fn finish(client: &Arc<Client>, id: &str, hidden: &str) -> Result<(), Problem> {
    let former = hidden.strip_prefix(&format!("{REMOVED}{id}-")).unwrap_or_default();
    client.look_up(hidden)?;
    let own = sibling(client, hidden, None)?;
    let image = Image::open_unwatched(&own).ok();
    if let Some(image) = image.as_ref().filter(|_| !former.is_empty()) {
        // After any other failure, a sweep asks again.
        if let Err(refusal) = check_removable(image, Among::Targets) {
            if matches!(refusal.cause, Cause::Claimed | Cause::Exists)
                && client.rename(id, hidden, former)?
            {
                client.forget_name(hidden)?;
            }
            return Err(refusal);
        }
        client.forget_name(former)?;
    }
    if let Err(error) = destroy(&own, &Header::new(client, id), image.as_ref()) {
        log::debug!("{}: it is left for a sweep: {error}", own.name());
    }
    Ok(client.forget_name(hidden)?)
}

fn destroy(client: &Client, header: &Header, image: Option<&Image>) -> Result<(), Error> {
    match image {
        Some(_) if header.snapshots()?.iter().any(|snapshot| snapshot.clones > 0) => Ok(()),
        Some(image) => fencing::past_dead_holder(image, || client.remove_image()),
        None => client.remove_image(),
    }
}
