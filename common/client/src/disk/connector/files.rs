//! Keeps a connection's borrowed regions in step with the files that the disk has been lent.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use zcstore_os::Region;
use zcstore_protocol::RegionId;
use zcstore_protocol::control::Cause;

use crate::disk::core::Core;
use crate::disk::lent_file::Borrowed;
use crate::disk::session::Session;
use crate::polling::lock;
use crate::{Connection, Error};

/// Whether [`update`] has anything to do.
pub fn are_outdated(core: &Core, session: &Session) -> bool {
    lock(&session.files).iter().any(is_dropped) || next_unlent(core, &session.connection).is_some()
}

/// Takes back what has been dropped, and lends what is new.
pub async fn update(core: &Core, session: &Session) -> Result<(), Error> {
    loop {
        let dropped = lock(&session.files).extract_if(.., |it| is_dropped(it)).next();
        if let Some((_, region)) = dropped {
            session.connection.reclaim_region(region, 0).await?;
            continue;
        }
        let Some(file) = next_unlent(core, &session.connection) else { return Ok(()) };
        match lend(core, &session.connection, &file).await {
            Ok(region) => {
                lock(&session.files).push((Arc::downgrade(&file), region));
                file.note_lent(session.connection.control.serial, region);
            }
            Err(error) if error.cause() == Cause::MemoryFault => {
                drop(file.failure.set(Error::MemoryFault))
            }
            Err(error)
                if session.connection.control.fault().is_some()
                    || file.is_promised.load(Ordering::Acquire) =>
            {
                return Err(error);
            }
            Err(refusal) => drop(file.failure.set(refusal)),
        }
    }
}

/// A peer has found that some memory has vanished. Asking it again would only end the next
/// connection too.
pub fn note_memory_fault(core: &Core) {
    let files = core.files();
    // A huge page that could not be allocated leaves no trace of where it was.
    let is_known = files.iter().any(|it| it.file.is_truncated());
    for file in files.iter().filter(|it| !is_known || it.file.is_truncated()) {
        file.failure.get_or_init(|| Error::MemoryFault);
    }
}

fn is_dropped((file, _): &(Weak<Borrowed>, RegionId)) -> bool {
    file.strong_count() == 0
}

fn next_unlent(core: &Core, connection: &Connection) -> Option<Arc<Borrowed>> {
    core.files()
        .into_iter()
        .find(|it| it.status().is_ok() && it.region_on(connection.control.serial).is_none())
}

async fn lend(
    core: &Core,
    connection: &Connection,
    borrowed: &Borrowed,
) -> Result<RegionId, Error> {
    // On DOCA, no peer would say so.
    if borrowed.file.is_truncated() {
        return Err(Error::MemoryFault);
    }
    let control = &connection.control;
    let sent = control.when_free(|channel| {
        let lock =
            channel.access_lock(|relay| core.state.take_access_lock(control.serial, relay))?;
        channel
            .lend(Region::borrowed(borrowed.file.clone().with_lock(lock), borrowed.memory.clone()))
    });
    let (region, slot) = sent.await?;
    control.answer(slot).await.map(|_| region)
}
