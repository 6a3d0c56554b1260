//! What the script's faults entitle the product to do: whom it may blame, and how long it may take.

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

/// An error must name a peer that was in trouble during the connection's life. Delays, hiccups and
/// another initiator's fate excuse nothing.
pub fn check_blame(error: &Error, stage: Stage, opened: Time) {
    let (Error::Ended { peer, .. } | Error::OutcomeUnknown { peer, .. }) = error else {
        panic!("{stage:?} failed, and no peer is named: {error}");
    };
    let explains = |fault| match fault {
        Fault::Freeze(process) | Fault::Kill(process) | Fault::Stop(process) => {
            matches!(
                (process, peer),
                (Process::Relay, Peer::Relay) | (Process::Target, Peer::Target)
            )
        }
        Fault::Cut(_) => *peer == Peer::Target,
        // A fence waits for the volume, and opening and closing wait for a fence only so long.
        Fault::Stall => stage != Stage::DataPath && *peer == Peer::Target,
        Fault::Hiccup(_) => false,
    };
    let is_fair = faults::any(|it| opened < it.over() && explains(it.fault));
    assert!(is_fair, "{stage:?} blamed a healthy peer: {error}");
}

/// A request must not outlast a peer's silence by more than the I/O timeout.
pub fn check_wait(initiator: Process, opened: Time, submitted: Time) {
    let is_silent = faults::any(|it| match it.fault {
        Fault::Kill(Process::Relay | Process::Target) => opened < it.from,
        Fault::Freeze(Process::Relay | Process::Target) | Fault::Cut(Path::Fabric) => it.is_on(),
        _ => false,
    });
    // The wait starts anew with each fault, with a sign of life that was held up, and when a
    // process that has to notice the silence has itself been stopped.
    let since = faults::latest(|it| match it.fault {
        Fault::Freeze(process) | Fault::Hiccup(process) if process == initiator => Some(it.until),
        Fault::Freeze(Process::Relay)
        | Fault::Hiccup(Process::Relay)
        | Fault::Cut(Path::Fabric) => Some(if it.is_on() { it.from } else { it.until + it.lag }),
        Fault::Stall | Fault::Cut(Path::Link) => None,
        _ => Some(it.from),
    });
    let waited = now().saturating_sub(since.unwrap_or_default().max(submitted));
    assert!(
        !is_silent || waited <= IO_TIMEOUT,
        "a request has waited {waited:?} for a silent peer"
    );
}
