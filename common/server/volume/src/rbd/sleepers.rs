//! Shuts out a holder whose lock somebody else has broken, even if no writer comes.
//!
//! An `rbd` command blocklists a frozen holder for only an hour. If that woke later, its queued writes
//! would land in a snapshot or a rollback that has been made meanwhile.

use std::time::{Duration, Instant};

use zcstore_rbd::{Error, Image};

use super::request::RbdRequest;
use super::{fencing, records};
use crate::custody::LockState;

/// How long to leave the job to the writer that is probably failing over.
const GRACE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Sleepers {
    /// When to shut them out, if there are any.
    due: Option<Instant>,
}

impl Sleepers {
    /// `lock` is what an inspection of `image` has just found.
    pub fn look(&mut self, request: &RbdRequest, image: &Image, lock: &LockState) {
        if !are_there_any(image, lock).unwrap_or(false) {
            self.due = None;
        } else if *self.due.get_or_insert(Instant::now() + GRACE) <= Instant::now() {
            self.due = Some(Instant::now() + RETRY);
            match shut_out(request) {
                // A writer's target sees to them.
                Ok(()) | Err(Error::Locked | Error::OnlyReadable(_)) => {}
                Err(error) => log::error!("{}: {error}", request.name),
            }
        }
    }
}

fn are_there_any(image: &Image, lock: &LockState) -> Result<bool, Error> {
    let owner = match lock {
        LockState::Free => None,
        LockState::Abandoned(owner) => Some(&owner.0),
        _ => return Ok(false),
    };
    let listed = records::other_holders(image, &image.client().addresses()?)?;
    if listed.is_empty() {
        return Ok(false);
    }
    let blocklist = image.client().blocklist()?;
    // One that still has its lock, and no entry, may yet go on.
    let is_displaced = |holder: &String| Some(holder) != owner || blocklist.contains(holder);
    Ok(listed.iter().any(|holder| is_displaced(holder) && !blocklist.is_for_good(holder)))
}

/// It takes a login of its own, which every target treats as an `rbd` command. Closing the image
/// releases the lock.
fn shut_out(request: &RbdRequest) -> Result<(), Error> {
    fencing::take_free_lock(&Image::open_for_reading(&request.log_in()?)?)
}
