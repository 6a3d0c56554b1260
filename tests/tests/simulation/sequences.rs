//! Faults that go together, in a run with two relays. Random ones seldom line up as a lost write
//! needs them to.

use std::time::Duration;

use crate::CONTROL_TIMEOUT;
use crate::faults::{Fault, Incident, Path, Process};
use crate::timeline::{Time, between, ms, one_in, up_to};

pub const RELAYS: usize = 2;
/// In a run with multi-target volumes.
pub const TARGETS: usize = 2;

/// Any one fault of a server, of a path to `target`, of this initiator or of this volume.
pub fn draw_fault(target: usize, initiator: Process, volume: usize) -> Fault {
    let relay = fastrand::usize(..RELAYS);
    let server = if one_in(3) { Process::Target(target) } else { Process::Relay(relay) };
    let anyone = if one_in(3) { initiator } else { server };
    match fastrand::u8(..10) {
        0 => Fault::Pause(anyone),
        1 | 2 => Fault::Freeze(anyone),
        3..=5 => Fault::Kill(anyone),
        6 => Fault::Stop(server),
        7 => Fault::Cut(Path::Link(relay, target)),
        8 => Fault::Cut(Path::Fabric(relay, target)),
        _ => Fault::Stall(volume),
    }
}

pub fn restart(process: Process, from: Time) -> Incident {
    Incident::new(Fault::Kill(process), from, up_to(ms(20)))
}

/// A relay's machine crashes, so the first target is told late. It may return with another identity.
pub fn crash_relay(relay: usize, from: Time) -> Vec<Incident> {
    let kill = restart(Process::Relay(relay), from);
    let lag = between(CONTROL_TIMEOUT / 2..CONTROL_TIMEOUT * 2);
    let cuts = [Path::Link(relay, 0), Path::Fabric(relay, 0)].map(Fault::Cut);
    let mut incidents = vec![kill];
    incidents.extend(cuts.map(|fault| Incident { fault, lag, ..kill }));
    if !one_in(4) {
        incidents.push(Incident { fault: Fault::Rename(relay), ..kill });
    }
    incidents
}

/// The jobs that the volume gets shortly before `until` may land after a new connection's.
pub fn stall_writes(volume: usize, until: Time) -> Incident {
    let stall = Incident::new(Fault::Stall(volume), until - ms(40), ms(40));
    Incident { lag: between(CONTROL_TIMEOUT / 2..CONTROL_TIMEOUT * 3 / 2), ..stall }
}

fn cut(relay: usize, target: usize, from: Time, length: Duration) -> [Incident; 2] {
    [Path::Link(relay, target), Path::Fabric(relay, target)]
        .map(|path| Incident { lag: ms(50), ..Incident::new(Fault::Cut(path), from, length) })
}

pub fn lose_target(target: usize, from: Time, length: Duration) -> Vec<Incident> {
    let fault = match fastrand::u8(..4) {
        0 => Fault::Kill,
        1 => Fault::Freeze,
        2 => Fault::Stop,
        _ => return (0..RELAYS).flat_map(|relay| cut(relay, target, from, length)).collect(),
    };
    vec![Incident::new(fault(Process::Target(target)), from, length)]
}

/// One of two targets is lost to the relays or to the storage.
pub fn trouble_one_target(from: Time) -> Vec<Incident> {
    let (target, length) = (fastrand::usize(..TARGETS), up_to(2 * CONTROL_TIMEOUT));
    let storage = Fault::Cut(Path::Storage(target));
    match fastrand::u8(..4) {
        0 => lose_target(target, from, length),
        1 => vec![Incident::draw(storage, from)],
        // Its writes reach the storage long after the other target has taken over.
        2 => {
            let held = Incident::new(storage, from - ms(40), ms(40));
            let held = Incident { lag: 2 * CONTROL_TIMEOUT, ..held };
            [lose_target(target, from, CONTROL_TIMEOUT), vec![held]].concat()
        }
        // Each relay sees only one target.
        _ => (0..RELAYS)
            .flat_map(|relay| cut(relay, (relay + target) % TARGETS, from, length))
            .collect(),
    }
}
