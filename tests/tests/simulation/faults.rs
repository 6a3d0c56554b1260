//! What goes wrong in a run, and when. The whole script is drawn before the run starts.

use std::cell::RefCell;
use std::time::Duration;

use crate::timeline::{Time, between, ms, note, now, one_in, up_to};
use crate::{CONTROL_TIMEOUT, INITIATORS, STORM};

thread_local! {
    static SCRIPT: RefCell<Vec<Incident>> = RefCell::default();
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Process {
    Initiator(usize),
    Relay,
    Target,
}

/// What joins the relay to the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Link,
    Fabric,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A freeze too short to be taken for death.
    Hiccup(Process),
    Freeze(Process),
    /// It is restarted when the incident ends.
    Kill(Process),
    /// It is asked to shut down, and replaced when the incident ends.
    Stop(Process),
    /// Nobody is told. What was sent before lands on time, and the rest when it is sent again.
    Cut(Path),
    /// The volume sits on the jobs that it gets meanwhile, and later ones overtake them.
    Stall,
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
    fn draw(fault: Fault, from: Time) -> Self {
        let longest = match fault {
            Fault::Hiccup(_) => ms(15),
            Fault::Stall => ms(50),
            _ if one_in(3) => ms(20),
            _ => CONTROL_TIMEOUT * 2,
        };
        let lag = match fault {
            Fault::Cut(_) | Fault::Stall => between(ms(1)..CONTROL_TIMEOUT * 3 / 2),
            _ => Duration::ZERO,
        };
        Self { fault, from, until: from + up_to(longest), lag }
    }

    pub fn is_on(&self) -> bool {
        (self.from..self.until).contains(&now())
    }

    /// When every survivor has had the news of it.
    pub fn over(&self) -> Time {
        self.until + self.lag + ms(30)
    }
}

/// Each run has only a few kinds of fault, so that there is seldom more than one peer to blame.
pub fn draw_script() {
    let kinds: Vec<_> = (0..fastrand::usize(1..=3)).map(|_| draw_fault()).collect();
    let mut script = Vec::new();
    for _ in 0..fastrand::usize(1..=6) {
        let (fault, from) = (*fastrand::choice(&kinds).unwrap(), up_to(STORM));
        script.push(Incident::draw(fault, from));
        // A cable takes both paths with it, and a machine that crashes says no goodbye.
        if matches!(fault, Fault::Cut(_) | Fault::Kill(Process::Relay | Process::Target)) {
            let cuts = [Path::Link, Path::Fabric].map(Fault::Cut);
            if one_in(3) {
                let cut = Incident::draw(cuts[0], from);
                script.extend(cuts.map(|fault| Incident { fault, ..cut }));
            }
        }
        // Writes that outlive their connection are what fencing is for.
        if one_in(3) {
            script.push(Incident::draw(Fault::Stall, from.saturating_sub(ms(20))));
        }
    }
    script.sort_by_key(|incident| incident.from);
    script.iter().for_each(|incident| note(format_args!("script: {incident:?}")));
    SCRIPT.set(script);
}

fn draw_fault() -> Fault {
    let server = if fastrand::bool() { Process::Relay } else { Process::Target };
    let anyone = if one_in(3) { Process::Initiator(fastrand::usize(..INITIATORS)) } else { server };
    match fastrand::u8(..10) {
        0 => Fault::Hiccup(anyone),
        1 | 2 => Fault::Freeze(anyone),
        3..=5 => Fault::Kill(anyone),
        6 => Fault::Stop(server),
        7 => Fault::Cut(Path::Link),
        8 => Fault::Cut(Path::Fabric),
        _ => Fault::Stall,
    }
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
        is_on(Fault::Freeze(self)) || is_on(Fault::Hiccup(self))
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
