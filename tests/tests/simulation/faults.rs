//! What goes wrong in a run, and when. The whole script is drawn before the run starts.

use std::cell::RefCell;
use std::time::Duration;

use crate::CONTROL_TIMEOUT;
use crate::timeline::{Time, between, ms, note, now, one_in, up_to};

thread_local! {
    static SCRIPT: RefCell<Vec<Incident>> = RefCell::default();
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Process {
    Initiator(usize),
    Relay(usize),
    Target(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// From a relay to a target, by their indexes.
    Link(usize, usize),
    Fabric(usize, usize),
    /// From the target with this index to the storage of its multi-target volumes.
    Storage(usize),
}

/// How a client of the storage that is no target treats a volume's lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    /// It takes the lock once that is free, and gives it to whoever asks.
    Yields,
    /// It takes it in the same way, and keeps it.
    Refuses,
    /// It breaks the lock, with a blocklist entry that lapses when the incident ends.
    Breaks,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A freeze too short to cause a timeout.
    Pause(Process),
    Freeze(Process),
    /// It is restarted when the incident ends.
    Kill(Process),
    /// It is asked to shut down, and replaced when the incident ends.
    Stop(Process),
    /// Nobody is told. What was sent before lands on time, and the rest when it is sent again.
    Cut(Path),
    /// The volume with this index delays the jobs that it gets meanwhile. Later ones overtake them.
    Stall(usize),
    /// The relay with this index has another identity from its next start on.
    Rename(usize),
    /// A second export takes over the volume with this index.
    TakeOver(usize),
    /// Its machine loses all that has not been synced, and boots again. It comes with a `Kill`.
    PowerCut(Process),
    /// A file loses its unsynced writes, and every flush fails until the target has restarted.
    FailSync,
    /// Records cannot be stored, or at least seem not to be.
    FailStores,
    /// The fabric's device fails at the target with this index whenever that starts to store a claim.
    FailDevice(usize),
    Outsider(Manner),
    /// An operator evicts a client.
    Evict,
    /// An operator releases the claim.
    Release,
}

#[derive(Clone, Copy, Debug)]
pub struct Incident {
    pub fault: Fault,
    pub from: Time,
    pub until: Time,
    /// How long after `until` the last of what a cut or a stall held up may land.
    pub lag: Duration,
}

impl Incident {
    /// One with no lag.
    pub fn new(fault: Fault, from: Time, length: Duration) -> Self {
        Self { fault, from, until: from + length, lag: Duration::ZERO }
    }

    pub fn draw(fault: Fault, from: Time) -> Self {
        let longest = match fault {
            Fault::Pause(_) => ms(15),
            Fault::Stall(_) => ms(50),
            _ if one_in(3) => ms(20),
            _ => CONTROL_TIMEOUT * 2,
        };
        let lag = match fault {
            Fault::Cut(_) | Fault::Stall(_) => between(ms(1)..CONTROL_TIMEOUT * 3 / 2),
            _ => Duration::ZERO,
        };
        Self { fault, from, until: from + up_to(longest), lag }
    }

    pub fn is_on(&self) -> bool {
        (self.from..self.until).contains(&now())
    }

    /// When every process that survives it has noticed its end.
    pub fn over(&self) -> Time {
        self.until + self.lag + ms(30)
    }
}

/// Makes `script` that of this run.
pub fn set_script(mut script: Vec<Incident>) {
    script.sort_by_key(|incident| incident.from);
    script.iter().for_each(|incident| note(format_args!("script: {incident:?}")));
    SCRIPT.set(script);
}

pub fn script() -> Vec<Incident> {
    SCRIPT.with_borrow(Vec::clone)
}

pub fn end_of_script() -> Time {
    SCRIPT.with_borrow(|script| script.iter().map(Incident::over).max().unwrap())
}

/// The latest of the times that `pick` finds in the incidents that have begun.
pub fn latest(pick: impl Fn(&Incident) -> Option<Time>) -> Option<Time> {
    SCRIPT.with_borrow(|script| script.iter().filter(|it| it.from <= now()).filter_map(pick).max())
}

/// Whether an incident that has begun passes `test`.
pub fn any(test: impl Fn(&Incident) -> bool) -> bool {
    latest(|it| test(it).then_some(it.from)).is_some()
}

pub fn is_on(fault: Fault) -> bool {
    any(|it| it.fault == fault && it.is_on())
}

/// The earliest that something which starts now can land, if `fault` holds it up.
pub fn release(fault: Fault) -> Time {
    let held = latest(|it| (it.fault == fault && it.is_on()).then(|| it.until + up_to(it.lag)));
    held.unwrap_or_else(now)
}

impl Process {
    pub fn is_frozen(self) -> bool {
        is_on(Fault::Freeze(self)) || is_on(Fault::Pause(self))
    }

    pub fn may_start(self) -> bool {
        !is_on(Fault::Kill(self)) && !is_on(Fault::Stop(self))
    }

    pub fn was_killed_since(self, start: Time) -> bool {
        any(|it| {
            (it.fault == Fault::Kill(self) && start < it.from)
                || (it.fault == Fault::Stop(self) && start < it.until && it.until <= now())
        })
    }
}
