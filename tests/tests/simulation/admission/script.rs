//! Draws the writers and the faults. The first writer has the volume from the start, and each episode
//! puts that to one test.

use std::time::Duration;

use crate::faults::{self, Fault, Incident, Manner, Process};
use crate::sequences::{
    RELAYS, crash_relay, draw_fault, restart, stall_writes, trouble_one_target,
};
use crate::timeline::{Time, between, ms, note, one_in, up_to};

const FIRST: Process = Process::Initiator(0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It keeps its state on its machine's disk, so its claim lasts.
    Export,
    /// An export on a clone of the first writer's machine, made as it arrives.
    Clone,
    /// It claims the volume for a short while, and has no state file.
    Put,
    /// An export without a claim.
    Shared,
}

/// What one machine runs.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub kind: Kind,
    pub arrives: Time,
    /// How long after its first connection it closes for good.
    pub stays: Duration,
    pub takes_over: bool,
    pub starts_afresh: bool,
}

impl Part {
    pub fn new(kind: Kind, arrives: Time) -> Self {
        let is_brief = kind == Kind::Put || (kind == Kind::Shared && fastrand::bool());
        let stays = if is_brief { between(ms(30)..ms(120)) } else { Duration::MAX };
        Self { kind, arrives, stays, takes_over: false, starts_afresh: one_in(5) }
    }
}

/// The first writer that an episode is meant for, if any is, and what adds it to a script.
type Episode = (Option<Kind>, fn(&mut Script, Time));

const EPISODES: &[Episode] = &[
    (None, Script::draw_one_fault),
    (None, Script::contend),
    (Some(Kind::Export), Script::come_between),
    (Some(Kind::Shared), Script::come_between),
    (Some(Kind::Put), Script::come_between),
    (Some(Kind::Export), Script::release),
    (None, Script::reboot),
    (Some(Kind::Export), Script::clone_running_machine),
    (Some(Kind::Export), Script::clone_absent_machine),
    (None, Script::evict),
    (None, Script::fail_stores),
    (None, Script::take_over_while_stores_fail),
    (None, Script::stop),
];
const FILE_EPISODES: &[Episode] = &[(None, Script::cut_targets_power), (None, Script::fail_sync)];
const MULTI_TARGET_EPISODES: &[Episode] = &[
    (None, |script, from| script.incidents.extend(trouble_one_target(from))),
    (Some(Kind::Export), Script::fail_device),
    (Some(Kind::Export), Script::let_outsider_in),
    (Some(Kind::Export), Script::break_frozen_targets_lock),
    (None, Script::break_frozen_targets_lock),
];

struct Script {
    targets: usize,
    cast: Vec<Part>,
    incidents: Vec<Incident>,
}

/// The seeds take turns at the first episode, so that a few of them cover all.
pub fn draw(seed: u64, targets: usize) -> Vec<Part> {
    let episodes =
        [EPISODES, if targets > 1 { MULTI_TARGET_EPISODES } else { FILE_EPISODES }].concat();
    let (kind, add_first) = episodes[seed as usize % episodes.len()];
    let kinds = [Kind::Export, Kind::Export, Kind::Export, Kind::Shared, Kind::Put];
    let kind = kind.or_else(|| fastrand::choice(kinds)).unwrap();
    let first = Part { stays: Duration::MAX, ..Part::new(kind, ms(10)) };
    let mut script = Script { targets, cast: vec![first], incidents: Vec::new() };
    if kind == Kind::Shared && fastrand::bool() {
        script.cast.push(Part::new(Kind::Shared, up_to(ms(100))));
    }
    let mut from = between(ms(150)..ms(250));
    add_first(&mut script, from);
    for _ in 0..fastrand::usize(..3) {
        from += up_to(ms(600));
        fastrand::choice(&episodes).unwrap().1(&mut script, from);
    }
    // The last writer has time to apply.
    script.add(Fault::Pause(FIRST), from + ms(200), ms(1));
    script.cast.iter().for_each(|part| note(format_args!("cast: {part:?}")));
    faults::set_script(script.incidents);
    script.cast
}

impl Script {
    fn add(&mut self, fault: Fault, from: Time, length: Duration) {
        self.incidents.push(Incident::new(fault, from, length));
    }

    /// One in `take_over_odds` of those that claim the volume takes it over.
    fn add_rival(&mut self, arrives: Time, take_over_odds: u32) {
        let kinds = [Kind::Put, Kind::Put, Kind::Put, Kind::Export, Kind::Shared];
        let kind = fastrand::choice(kinds).unwrap();
        let takes_over = kind != Kind::Shared && one_in(take_over_odds);
        // Two that took over at every start would do so for ever.
        self.cast.push(Part { takes_over, starts_afresh: false, ..Part::new(kind, arrives) });
    }

    fn restart_targets(&mut self, from: Time) {
        self.incidents
            .extend((0..self.targets).map(|target| restart(Process::Target(target), from)));
    }

    fn restart_relays(&mut self, from: Time) {
        self.incidents.extend((0..RELAYS).map(|relay| restart(Process::Relay(relay), from)));
    }

    /// The first writer loses its connection, and is told nothing until the time that this returns.
    fn keep_away(&mut self, from: Time) -> Time {
        let length = between(ms(400)..ms(700));
        if one_in(4) && self.cast[0].kind != Kind::Put {
            self.add(Fault::Kill(FIRST), from, length);
        } else {
            self.add(Fault::Freeze(FIRST), from, length);
            // A target that dies keeps the lock for most of that time.
            if one_in(3) { self.restart_targets(from) } else { self.restart_relays(from) }
        }
        // Then only the records know what has happened meanwhile.
        if !one_in(3) {
            self.restart_targets(from + length - ms(40));
        }
        from + length
    }

    fn draw_one_fault(&mut self, from: Time) {
        let anyone = Process::Initiator(fastrand::usize(..self.cast.len()));
        let fault = draw_fault(fastrand::usize(..self.targets), anyone, 0);
        self.incidents.push(Incident::draw(fault, from));
    }

    fn contend(&mut self, from: Time) {
        self.incidents.extend(one_in(2).then(|| stall_writes(0, from)));
        self.add_rival(from, 2);
    }

    fn come_between(&mut self, from: Time) {
        self.keep_away(from);
        self.add_rival(from + ms(60), 6);
    }

    fn release(&mut self, from: Time) {
        self.keep_away(from);
        self.add(Fault::Release, from + ms(40), ms(340));
        if one_in(3) {
            self.add_rival(from + ms(60), 6);
        }
    }

    /// The first writer closes, and returns as a new client.
    fn stop(&mut self, from: Time) {
        self.add(Fault::Stop(FIRST), from, between(ms(100)..ms(400)));
        self.add_rival(from, 6);
    }

    fn cut_targets_power(&mut self, from: Time) {
        self.cut_power(Process::Target(0), from);
    }

    fn cut_power(&mut self, process: Process, from: Time) {
        let length = between(ms(5)..ms(100));
        self.add(Fault::PowerCut(process), from, length);
        self.add(Fault::Kill(process), from, length);
    }

    /// Its relay may be on the same machine, and the target then keeps the old connection.
    fn reboot(&mut self, from: Time) {
        self.cut_power(FIRST, from);
        if fastrand::bool() {
            self.incidents.extend((0..RELAYS).flat_map(|relay| crash_relay(relay, from)));
            self.incidents.push(stall_writes(0, from));
        } else if fastrand::bool() {
            self.add_rival(from, 8);
        }
    }

    fn clone_running_machine(&mut self, from: Time) {
        let kind = if self.cast[0].kind == Kind::Export { Kind::Clone } else { Kind::Export };
        self.cast.push(Part::new(kind, from + ms(40)));
    }

    /// Each may be away in turn.
    fn clone_absent_machine(&mut self, from: Time) {
        self.clone_running_machine(from);
        let returns = self.keep_away(from);
        if fastrand::bool() {
            self.add(
                Fault::Kill(Process::Initiator(self.cast.len() - 1)),
                returns - ms(60),
                ms(300),
            );
        }
    }

    /// The client may not hear of it before it reboots, and the targets may restart.
    fn evict(&mut self, from: Time) {
        self.add(Fault::Evict, from, ms(100));
        if fastrand::bool() {
            self.add(Fault::Freeze(FIRST), from, ms(150));
        }
        if !one_in(3) {
            self.restart_targets(from + ms(100));
        }
        self.cut_power(FIRST, from + ms(150));
    }

    fn fail_stores(&mut self, from: Time) {
        self.add(Fault::FailStores, from, between(ms(150)..ms(400)));
        match fastrand::u8(..4) {
            0 => self.restart_relays(from + ms(10)),
            1 => self.evict(from),
            2 => self.release(from),
            _ => self.come_between(from),
        }
    }

    fn take_over_while_stores_fail(&mut self, from: Time) {
        let returns = self.keep_away(from);
        self.add(Fault::FailStores, from, up_to(ms(200)) + (returns - from) / 2);
        self.add_rival(from + ms(30), 1);
    }

    /// The sync may be one that no writer has asked for, and the restart may come before any does.
    fn fail_sync(&mut self, from: Time) {
        let length = if one_in(2) { between(ms(150)..ms(300)) } else { up_to(ms(5)) };
        self.add(Fault::FailSync, from, length);
        self.incidents.push(restart(Process::Target(0), from + length));
    }

    fn fail_device(&mut self, from: Time) {
        self.add(Fault::FailDevice(0), from, ms(150));
        self.restart_relays(from);
    }

    /// It gets the lock while the first writer connects again.
    fn let_outsider_in(&mut self, from: Time) {
        let manner = if one_in(4) { Manner::Yields } else { Manner::Refuses };
        self.add(Fault::Outsider(manner), from, ms(400));
        self.restart_relays(from);
        self.add(Fault::Freeze(FIRST), from, ms(100));
    }

    /// The entry lapses before the target wakes, and after its writers have moved to the other.
    fn break_frozen_targets_lock(&mut self, from: Time) {
        let length = between(ms(600)..ms(900));
        self.add(Fault::Freeze(Process::Target(0)), from, length);
        self.add(Fault::Outsider(Manner::Breaks), from + ms(10), between(ms(20)..length - ms(20)));
    }
}
