//! What a disk does after an attempt to connect has failed. Nothing here does I/O or reads a clock.

use std::time::Duration;

use zcstore_protocol::control::{Cause, Intent};

use super::options::DiskOptions;
use crate::{Access, Error, Peer, dial};

const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Both servers log each refusal, so a disk asks no more often than this if one lasts.
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);

/// The connection of a program that was killed a moment ago lasts until the kernel has closed it.
const CLAIM_PATIENCE: Duration = Duration::from_millis(1400);

/// For how many control timeouts to wait for the connection of this machine's last boot to go. One
/// that stays is that of the machine which this one was cloned from. Waiting on would take the disk
/// from it when it next reconnects.
const OTHER_BOOT_PATIENCE: u32 = 3;

/// Whether a connection that has ended with `error` must not be followed by another.
pub fn is_final(error: &Error) -> bool {
    use Cause::{Evicted, OtherVolume, OtherWriter, Rebooted, Superseded, TakenOver};
    matches!(error.cause(), TakenOver | Superseded | Evicted | OtherWriter | OtherVolume | Rebooted)
}

/// Whether a call has failed only because its connection ended, so that it may work on the next.
/// One that ran into a fault of this process would end the next connection too. But a target also
/// blames a direct client for a link that it has dropped.
pub fn is_loss(error: &Error) -> bool {
    use Cause::{Closed, Denied, Disconnected, Superseded, TimedOut};
    let Error::Ended { peer, cause, .. } = *error else { return false };
    peer != Peer::Initiator
        || matches!(cause, Closed | Denied | Disconnected | Superseded | TimedOut)
}

/// Whether a client that was refused with `error` can never have its volume again.
pub fn has_lost_volume(error: &Error, intent: Intent) -> bool {
    is_final(error) || (matches!(intent, Intent::Resume(_)) && error.cause() == Cause::Claimed)
}

/// Whether an attempt that has failed with `error` is known to have left no claim behind.
pub fn admits_nobody(error: &Error) -> bool {
    use Cause::{Claimed, Denied, NoSuchVolume, OtherBoot, OtherFabric, Outdated, ReadOnly};
    is_final(error)
        || matches!(
            error.cause(),
            Claimed | Denied | NoSuchVolume | OtherBoot | OtherFabric | Outdated | ReadOnly
        )
}

/// When to try again, unless waiting cannot help. Attempts have failed for the same cause for
/// `waited`. A disk `is_opening` until it has had a connection.
pub fn pause_after(
    error: &Error,
    intent: Intent,
    waited: Duration,
    is_opening: bool,
    options: &DiskOptions,
) -> Option<Duration> {
    let is_resuming = matches!(intent, Intent::Resume(_));
    let control_timeout = options.connection.control_timeout;
    let patience = match (error, error.cause()) {
        (Error::NoRelay { .. }, _) if is_opening => control_timeout,
        _ if has_lost_volume(error, intent) || !options.reconnects() => Duration::ZERO,
        (_, Cause::OtherBoot) => control_timeout.saturating_mul(OTHER_BOOT_PATIENCE),
        _ if !is_opening => Duration::MAX,
        (_, Cause::Claimed | Cause::Locked) => CLAIM_PATIENCE,
        // A virtual machine may be waiting behind the client that is resumed.
        (_, Cause::Outdated) if is_resuming => options.reconnect_timeout,
        // A predecessor's peers have yet to let go of its memory.
        (Error::State { .. }, Cause::TimedOut) => options.reconnect_timeout,
        // The target may still be fencing a predecessor.
        (Error::Ended { peer: Peer::Target, .. }, Cause::TimedOut)
            if is_resuming || options.connection.access != Access::ReadOnly =>
        {
            options.reconnect_timeout
        }
        _ => Duration::ZERO,
    };
    let is_refusal = matches!(error.cause(), Cause::Claimed | Cause::OtherBoot | Cause::Outdated)
        || (is_opening && error.cause() == Cause::Locked);
    (waited < patience).then(|| match error {
        Error::NoRelay { .. } => dial::RETRY_INTERVAL,
        _ if is_refusal => waited.saturating_mul(3).clamp(RETRY_INTERVAL, LONGEST_INTERVAL),
        _ => RETRY_INTERVAL,
    })
}

#[cfg(test)]
mod tests {
    use zcstore_protocol::control::{Admission, Fault, Role};

    use super::*;

    /// How many attempts are made and for how many seconds, unless they go on for over an hour.
    fn attempts(cause: Cause, is_resuming: bool, is_opening: bool) -> Option<(usize, u64)> {
        let error = Error::ended(&Fault::new(Role::Target, cause, "refuses"));
        let intent = if is_resuming { Intent::Resume(Admission::default()) } else { Intent::New };
        let (mut count, mut waited, options) = (1, Duration::ZERO, DiskOptions::default());
        while let Some(pause) = pause_after(&error, intent, waited, is_opening, &options) {
            (count, waited) = (count + 1, waited + pause);
            if waited.as_secs() > 3600 {
                return None;
            }
        }
        Some((count, waited.as_secs()))
    }

    #[test]
    fn a_disk_that_was_open_retries_all_but_the_loss_of_its_volume() {
        for cause in [Cause::TimedOut, Cause::NoSuchVolume, Cause::Outdated, Cause::NoSpace] {
            assert_eq!(attempts(cause, true, false), None, "{cause:?}");
        }
        for cause in [Cause::TakenOver, Cause::Superseded, Cause::Evicted, Cause::Claimed] {
            assert_eq!(attempts(cause, true, false), Some((1, 0)), "{cause:?}");
        }
    }

    #[test]
    fn a_first_connection_waits_only_where_that_can_help() {
        assert_eq!(attempts(Cause::Claimed, false, true), Some((4, 1)));
        assert_eq!(attempts(Cause::TimedOut, false, true).unwrap().1, 60);
        assert_eq!(attempts(Cause::Outdated, true, true).unwrap().1, 60);
        for cause in [Cause::NoSuchVolume, Cause::Unknown, Cause::Outdated, Cause::NoSpace] {
            assert_eq!(attempts(cause, false, true), Some((1, 0)), "{cause:?}");
        }
    }

    #[test]
    fn a_dropped_link_is_a_loss_although_it_is_blamed_on_this_process() {
        let ours = |cause| is_loss(&Error::ended(&Fault::new(Role::Initiator, cause, "fails")));
        assert_eq!([Cause::TimedOut, Cause::Disconnected, Cause::Denied].map(ours), [true; 3]);
        assert_eq!([Cause::Shortage, Cause::System, Cause::MemoryFault].map(ours), [false; 3]);
    }

    #[test]
    fn a_clone_never_waits_for_ever() {
        for (is_resuming, is_opening) in [(false, true), (true, true), (true, false)] {
            assert_eq!(attempts(Cause::OtherBoot, is_resuming, is_opening).unwrap().1, 30);
        }
    }
}
