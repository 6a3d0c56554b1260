//! What a disk does after an attempt to connect has failed. Nothing here does I/O or reads a clock.

use std::time::Duration;

use zcstore_protocol::control::{Cause, Intent};

use super::DiskOptions;
use crate::{Access, Error, Peer, dial};

const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The claim of a program that was killed a moment ago lasts until the kernel has cleared it away.
const CLAIM_PATIENCE: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    RetryAfter(Duration),
    /// This client can never have the volume again.
    GiveUp,
    /// The disk cannot be opened now. The client in its state file may try again.
    FailToOpen,
}

/// Whether a connection that has ended with `error` must not be followed by another.
pub fn is_final(error: &Error) -> bool {
    use Cause::{Evicted, OtherVolume, OtherWriter, Rebooted, Superseded, TakenOver};
    matches!(error.cause(), TakenOver | Superseded | Evicted | OtherWriter | OtherVolume | Rebooted)
}

/// Whether a call has failed only because its connection ended, so that it may work on the next.
/// One that ran into a fault of this process would end the next connection too.
pub fn is_loss(error: &Error) -> bool {
    matches!(*error, Error::Ended { peer, cause, .. } if peer != Peer::Initiator || cause == Cause::Closed)
}

/// `opening_for` is how long the disk has tried for its first connection, until it has had one.
pub fn decide(
    error: &Error,
    intent: Intent,
    opening_for: Option<Duration>,
    options: &DiskOptions,
) -> Decision {
    let is_resuming = matches!(intent, Intent::Resume(_));
    if is_final(error) || (is_resuming && error.cause() == Cause::Claimed) {
        return Decision::GiveUp;
    }
    let is_absent = matches!(error, Error::NoRelay { .. });
    let retry = Decision::RetryAfter(if is_absent { dial::RETRY_INTERVAL } else { RETRY_INTERVAL });
    let Some(waited) = opening_for else { return retry };
    let access = options.connection.access;
    let patience = match (error, error.cause()) {
        (Error::NoRelay { .. }, _) => options.connection.control_timeout,
        (_, Cause::Claimed | Cause::Locked) => CLAIM_PATIENCE,
        (Error::Ended { peer: Peer::Target, .. }, Cause::Unknown)
            if access == Access::Exclusive =>
        {
            CLAIM_PATIENCE
        }
        // A predecessor's peers have yet to let go of its memory.
        (Error::State { .. }, Cause::TimedOut) => options.reconnect_timeout,
        // The target may still be fencing a predecessor.
        (Error::Ended { peer: Peer::Target, .. }, Cause::TimedOut)
            if is_resuming || access != Access::ReadOnly =>
        {
            options.reconnect_timeout
        }
        _ => Duration::ZERO,
    };
    if waited < patience { retry } else { Decision::FailToOpen }
}

#[cfg(test)]
mod tests {
    use zcstore_protocol::control::{Fault, Role};

    use super::*;
    use crate::disk::identity::tests::admitted;

    const RETRY: Decision = Decision::RetryAfter(RETRY_INTERVAL);

    fn after(cause: Cause, intent: Intent, opening_for_ms: Option<u64>) -> Decision {
        let error = Error::ended(&Fault::new(Role::Target, cause, "refuses"));
        decide(&error, intent, opening_for_ms.map(Duration::from_millis), &DiskOptions::default())
    }

    #[test]
    fn a_disk_that_was_open_retries_all_but_the_loss_of_its_volume() {
        let resume = admitted().intent(false);
        for cause in [Cause::TimedOut, Cause::NoSuchVolume, Cause::Shortage, Cause::Unknown] {
            assert_eq!(after(cause, resume, None), RETRY, "{cause:?}");
        }
        for cause in [Cause::TakenOver, Cause::Superseded, Cause::Evicted, Cause::Claimed] {
            assert_eq!(after(cause, resume, None), Decision::GiveUp, "{cause:?}");
        }
        // Without fencing, the writer in the way may be the disk's own lost connection.
        assert_eq!(after(Cause::Claimed, Intent::New, None), RETRY);
    }

    #[test]
    fn a_first_connection_waits_only_for_a_predecessor() {
        for (cause, patience) in
            [(Cause::Claimed, 1500), (Cause::Unknown, 1500), (Cause::TimedOut, 60_000)]
        {
            assert_eq!(after(cause, Intent::New, Some(patience - 1)), RETRY);
            assert_eq!(after(cause, Intent::New, Some(patience)), Decision::FailToOpen);
        }
        assert_eq!(after(Cause::NoSuchVolume, Intent::New, Some(0)), Decision::FailToOpen);
    }
}
