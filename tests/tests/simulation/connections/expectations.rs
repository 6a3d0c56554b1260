//! Which peer an error may name, and how long a request may wait, given the script's faults.

use zcstore_client::{Error, Peer};

use crate::IO_TIMEOUT;
use crate::faults::{self, Fault, Path, Process};
use crate::timeline::{Time, now};

/// What an initiator was doing when it got an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    SetUp,
    DataPath,
    Teardown,
}

/// An error must name a peer that was in trouble during the connection's life. Delays, pauses and
/// another initiator's fate excuse nothing.
pub fn check_blame(error: &Error, stage: Stage, opened: Time) {
    let (Error::Ended { peer, .. } | Error::OutcomeUnknown { peer, .. }) = error else {
        panic!("{stage:?} failed, and no peer is named: {error}");
    };
    let explains = |fault| match fault {
        Fault::Freeze(process) | Fault::Kill(process) | Fault::Stop(process) => {
            matches!(
                (process, peer),
                (Process::Relay(_), Peer::Relay) | (Process::Target(0), Peer::Target)
            )
        }
        Fault::Cut(_) => *peer == Peer::Target,
        // A fence waits for the volume, and opening and closing wait for a fence only so long.
        Fault::Stall(_) => stage != Stage::DataPath && *peer == Peer::Target,
        _ => false,
    };
    let is_fair = faults::any(|it| opened < it.over() && explains(it.fault));
    assert!(is_fair, "{stage:?} blamed a healthy peer: {error}");
}

/// A request must not outlast a peer's silence by more than the I/O timeout.
pub fn check_wait(initiator: Process, answered: Time, submitted: Time) {
    let is_silent = faults::any(|it| match it.fault {
        Fault::Kill(Process::Relay(_) | Process::Target(0)) => answered < it.from,
        Fault::Freeze(Process::Relay(_) | Process::Target(0)) | Fault::Cut(Path::Fabric(..)) => {
            it.is_on()
        }
        _ => false,
    });
    // The wait starts anew with each fault, with a sign of life that was held up, and when a
    // process that has to notice the silence has itself been stopped.
    let since = faults::latest(|it| match it.fault {
        Fault::Freeze(process) | Fault::Pause(process) if process == initiator => Some(it.until),
        Fault::Freeze(Process::Relay(_))
        | Fault::Pause(Process::Relay(_))
        | Fault::Cut(Path::Fabric(..)) => {
            Some(if it.is_on() { it.from } else { it.until + it.lag })
        }
        Fault::Stall(_) | Fault::Cut(Path::Link(..)) => None,
        _ => Some(it.from),
    });
    let waited = now().saturating_sub(since.unwrap_or_default().max(submitted));
    assert!(
        !is_silent || waited <= IO_TIMEOUT,
        "a request has waited {waited:?} for a silent peer"
    );
}
