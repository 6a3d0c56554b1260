//! Getting the volume back after a lost relay or target, and judging whether that is safe.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use zcstore_client::{Connection, Continuity, Error};
use zcstore_os::Waker;

use super::pool::Pool;

const RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub type Reopened = (Connection, Continuity, Pool);

/// Tries on a thread of its own, until it has a new connection.
pub fn reopen(old: Arc<Connection>, waker: Waker) -> std::io::Result<Receiver<Reopened>> {
    let (sender, receiver) = mpsc::channel();
    let attempt = move || -> Result<Reopened, Error> {
        let (connection, continuity) = old.reopen()?;
        Pool::lend(&connection).map(|pool| (connection, continuity, pool))
    };
    thread::Builder::new().name("recovery".into()).spawn(move || {
        let mut obstacle = None;
        loop {
            match attempt() {
                Ok(reopened) => break sender.send(reopened).map_or((), |()| waker.wake()),
                Err(error) if obstacle.as_ref() == Some(&error) => {}
                Err(error) => log::warn!("cannot reconnect yet: {}", obstacle.insert(error)),
            }
            thread::sleep(RETRY_INTERVAL);
        }
    })?;
    Ok(receiver)
}

/// Which of the changes that clients were told of are safe from a loss of power.
#[derive(Debug, Default)]
pub struct Durability {
    /// How many have completed without being forced.
    pub changes: u64,
    /// How many of those had completed when a flush that succeeded was sent.
    flushed: u64,
    /// A target forgets a failed flush when it restarts. We must not.
    has_failed: bool,
}

impl Durability {
    /// Takes the outcome of a flush that was sent after `changes`, and returns whether it holds.
    pub fn note_flush(&mut self, changes: u64, succeeded: bool) -> bool {
        self.has_failed |= !succeeded;
        if !self.has_failed {
            self.flushed = self.flushed.max(changes);
        }
        !self.has_failed
    }

    pub fn is_clean(&self) -> bool {
        self.flushed == self.changes
    }

    /// Why the export must not go on with a volume in this state, if it must not.
    pub fn objection(&self, continuity: Continuity) -> Option<&'static str> {
        match continuity {
            Continuity::Intact => None,
            Continuity::Rebooted if self.is_clean() => None,
            Continuity::Rebooted => {
                Some("the server was rebooted, and writes had not been flushed")
            }
            Continuity::OtherWriter => Some("another writer has had the volume meanwhile"),
            _ => Some("the target now has another volume, or one in memory that has started empty"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reboot_is_survived_only_with_every_change_flushed() {
        let survives = |it: &Durability| it.objection(Continuity::Rebooted).is_none();
        let mut durability = Durability { changes: 2, ..Durability::default() };
        assert!(!survives(&durability) && durability.objection(Continuity::Intact).is_none());
        assert!(durability.note_flush(1, true) && !survives(&durability));
        assert!(durability.note_flush(2, true) && survives(&durability));
        assert!(durability.objection(Continuity::OtherVolume).is_some());

        durability.changes = 3;
        assert!(!durability.note_flush(3, false) && !durability.note_flush(3, true));
        assert!(!survives(&durability));
    }
}
