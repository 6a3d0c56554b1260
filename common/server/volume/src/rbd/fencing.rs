//! How an image's lock changes hands, and how its earlier holders are kept from writing.

use std::time::{Duration, Instant};

use zcstore_protocol::control::Generation;
use zcstore_rbd::{Error, Image, LockAnswer};

use super::records::{self, Stage};
use crate::custody::{LockOwner, LockState};

/// How long a holder may stay silent when it is asked for the lock.
const ANSWER_TIME: Duration = Duration::from_secs(3);
/// How long a live peer may take to leave the list. librbd may wait five seconds to refuse it the lock.
const LEAVING_TIME: Duration = Duration::from_secs(6);
const POLL: Duration = Duration::from_millis(50);

pub fn lock_state(image: &Image) -> Result<LockState, Error> {
    if image.client().name().snapshot.is_some() {
        return Ok(LockState::Missing);
    }
    let (own, locker) = (image.client().addresses()?, image.locker()?);
    // Without a lock that librbd manages, whoever has the image open may be writing.
    let has_lock = image.has_lock()?;
    if !has_lock || locker.as_ref().is_some_and(|locker| locker.is_manual) {
        let other = image.watchers()?.into_iter().find(|watcher| !own.contains(watcher));
        let unused = if has_lock { LockState::Free } else { LockState::Missing };
        return Ok(other.map_or(unused, |other| LockState::Stranger(LockOwner(other))));
    }
    let owner = locker.map(|locker| locker.address);
    if owner.as_ref().is_some_and(|owner| own.contains(owner)) {
        return Ok(LockState::Ours);
    }
    let (listed, watchers) = (records::other_holders(image, &own)?, image.watchers()?);
    Ok(match owner {
        Some(owner) if !watchers.contains(&owner) => LockState::Abandoned(LockOwner(owner)),
        Some(owner) if listed.contains(&owner) => LockState::Target(LockOwner(owner)),
        Some(owner) => LockState::Stranger(LockOwner(owner)),
        // Such a peer is about to take the lock, or has just released it.
        None => match listed.into_iter().find(|peer| watchers.contains(peer)) {
            Some(peer) => LockState::Target(LockOwner(peer)),
            None => LockState::Free,
        },
    })
}

/// Fails if another target is taking the lock, or has passed the claim on since it was `inspected`.
///
/// A client that is being taken over loses its connection before the new claim is stored. It returns at
/// once, finds its own claim, and would have the new holder blocklisted.
pub fn check_turn(image: &Image, inspected: Option<Generation>) -> Result<(), Error> {
    let (takers, watchers) =
        (records::other_takers(image, &image.client().addresses()?)?, image.watchers()?);
    if takers.iter().any(|taker| watchers.contains(taker))
        || records::read(&image.header()?)?.claim.record().map(|claim| claim.generation)
            != inspected
    {
        return Err(Error::LockMoving);
    }
    Ok(())
}

/// librbd would wait for a silent holder until Ceph takes it to be dead, and then break its lock. So
/// it gets only a lock that is free, or whose holder has said that it will let go.
pub fn take_lock(image: &Image) -> Result<(), Error> {
    let deadline = Instant::now() + ANSWER_TIME;
    while image.locker()?.is_some() {
        match image.ask_for_lock(ANSWER_TIME)? {
            LockAnswer::Yields => break,
            LockAnswer::Silent if Instant::now() < deadline => std::thread::sleep(POLL),
            LockAnswer::Silent | LockAnswer::Refuses => return Err(Error::Locked),
        }
    }
    image.lock()
}

/// Fails if a live holder has the lock and means to keep it.
pub fn check_silent(image: &Image) -> Result<(), Error> {
    match image.ask_for_lock(ANSWER_TIME)? {
        LockAnswer::Refuses => Err(Error::Locked),
        LockAnswer::Yields | LockAnswer::Silent => Ok(()),
    }
}

/// Does nothing if `owner` has let go by itself.
pub fn break_lock(image: &Image, LockOwner(owner): &LockOwner) -> Result<(), Error> {
    let Some(locker) = image.locker()?.filter(|locker| locker.address == *owner) else {
        return Ok(());
    };
    let client = image.client();
    log::warn!("{}: taking the lock from {owner}, which Ceph will blocklist", client.name());
    client.add_to_blocklist(owner)?;
    // It may have had a shorter entry already. The lock's next holder sees to that.
    records::enlist(image, owner, Stage::Holding)?;
    client.wait_for_latest_map()?;
    image.break_lock(&locker)
}

/// Makes a change that needs the lock, as `rbd` commands do. librbd of Ceph 16 cannot break a dead
/// holder's lock with an entry that lasts, and fails.
pub fn past_dead_holder(
    image: &Image,
    change: impl Fn() -> Result<(), Error>,
) -> Result<(), Error> {
    let attempt = || {
        if let LockState::Abandoned(owner) = lock_state(image)? {
            break_lock(image, &owner)?;
        }
        change()
    };
    match attempt() {
        // It has waited for a silent holder, which Ceph takes to be dead by now.
        Err(Error::Locked) => attempt(),
        outcome => outcome,
    }
}

/// Takes the lock for a login that is no target's, unless a live client has it, and shuts every
/// earlier holder out.
pub fn take_free_lock(image: &Image) -> Result<(), Error> {
    image.check_writable()?;
    match lock_state(image)? {
        LockState::Free => {}
        LockState::Abandoned(owner) => break_lock(image, &owner)?,
        _ => return Err(Error::Locked),
    }
    take_lock(image)?;
    shut_out_others(image)
}

/// Blocklists every other login on the list for good. Only the lock's holder may do this, since
/// replacing an entry lets its login in for a moment.
pub fn shut_out_others(image: &Image) -> Result<(), Error> {
    let (client, deadline) = (image.client(), Instant::now() + LEAVING_TIME);
    let own = client.addresses()?;
    let mut others = records::other_holders(image, &own)?;
    if !others.is_empty() {
        let (blocklist, watchers) = (client.blocklist()?, image.watchers()?);
        // It has lost a race for the lock, or has just released it.
        let is_leaving = |other: &String| watchers.contains(other) && !blocklist.contains(other);
        while others.iter().any(is_leaving) && Instant::now() < deadline {
            std::thread::sleep(POLL);
            let listed = records::other_holders(image, &own)?;
            others.retain(|other| listed.contains(other));
        }
        for other in others.iter().filter(|other| !blocklist.is_for_good(other)) {
            log::warn!("{}: blocklisting {other}, an earlier holder, for good", client.name());
            client.blocklist_for_good(other)?;
        }
    }
    // Even with nobody on the list, since its last holder may have added an entry a moment ago.
    client.wait_for_latest_map()?;
    others.iter().try_for_each(|other| records::unlist(image, other))
}

/// Clears away what is left of one of this target's own logins, which has closed the image and so can
/// write nothing more. Nobody then has to shut it out.
pub fn forget(image: &Image, address: &str) -> Result<(), Error> {
    if let Some(locker) = image.locker()?.filter(|locker| locker.address == address) {
        image.break_lock(&locker)?;
    }
    records::unlist(image, address)
}
