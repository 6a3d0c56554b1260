//! Draws the faults for a run with exports.

use std::time::Duration;

use super::VOLUMES;
use super::export::ExportId;
use super::progress::PROGRESS_LIMIT;
use crate::FAULT_PERIOD;
use crate::faults::{self, Fault, Incident, Path, Process};
use crate::sequences::{self, RELAYS, crash_relay, restart, stall_writes};
use crate::timeline::{Time, between, ms, one_in, up_to};

pub fn draw() {
    let mut script = draw_mixture();
    script.extend(long_stall(script.iter().map(Incident::over).max().unwrap()));
    faults::set_script(script);
}

/// These faults know only the first target.
pub fn draw_mixture() -> Vec<Incident> {
    let mut script = Vec::new();
    for _ in 0..fastrand::usize(1..=4) {
        let (volume, from) = (fastrand::usize(..VOLUMES), between(ms(100)..FAULT_PERIOD));
        script.extend(match fastrand::u8(..8) {
            0..=2 => vec![Incident::draw(draw_fault(volume), from)],
            3..=5 => stall_and_disconnect(volume, from),
            6 => take_over_during_stall(volume, from),
            _ => take_over_from_frozen_export(volume, from),
        });
    }
    if one_in(3) {
        script.extend(delay_first_open(fastrand::usize(..VOLUMES)));
    }
    script
}

fn draw_fault(volume: usize) -> Fault {
    let export = ExportId { volume, is_standby: one_in(4) }.process();
    if one_in(11) { Fault::TakeOver(volume) } else { sequences::draw_fault(0, export, volume) }
}

/// Whichever of a volume's exports is running restarts.
fn restart_exports(volume: usize, from: Time) -> Vec<Incident> {
    let exports = ExportId::all().filter(|it| it.volume == volume);
    exports.map(|it| restart(it.process(), from)).collect()
}

/// Writes are still in the volume when their Disk connects again.
fn stall_and_disconnect(volume: usize, from: Time) -> Vec<Incident> {
    let mut incidents = match fastrand::u8(..4) {
        0 => restart_exports(volume, from),
        1 => crash_relay(fastrand::usize(..RELAYS), from),
        _ => (0..RELAYS).flat_map(|relay| crash_relay(relay, from)).collect(),
    };
    incidents.push(stall_writes(volume, from));
    incidents
}

fn take_over_during_stall(volume: usize, from: Time) -> Vec<Incident> {
    let take_over = Incident::new(Fault::TakeOver(volume), from, Duration::ZERO);
    vec![stall_writes(volume, from), take_over]
}

/// The first restart of the target ends the frozen export's connection, so that it is not told of
/// the take-over. After the second, only the stored claim shows that it has been replaced.
fn take_over_from_frozen_export(volume: usize, from: Time) -> Vec<Incident> {
    let [first, standby] = [false, true].map(|is_standby| ExportId { volume, is_standby });
    let length = between(ms(400)..ms(700));
    vec![
        Incident::new(Fault::Freeze(first.process()), from, length),
        restart(Process::Target(0), from),
        Incident::new(Fault::TakeOver(volume), from + ms(30), Duration::ZERO),
        restart(Process::Target(0), from + length - ms(20)),
        // The replaced export reaches the target first.
        Incident::new(Fault::Freeze(standby.process()), from + length - ms(20), up_to(ms(500))),
    ]
}

/// An export's first `Open` may reach the target after the export has restarted, been admitted
/// through the other relay, and been taken over.
fn delay_first_open(volume: usize) -> Vec<Incident> {
    let first = ExportId { volume, is_standby: false }.process();
    let cut = Fault::Cut(Path::Link(fastrand::usize(..RELAYS), 0));
    vec![
        // It starts only once the relays have their links.
        Incident::new(Fault::Kill(first), Time::ZERO, ms(30)),
        Incident { lag: ms(200), ..Incident::new(cut, ms(25), ms(200)) },
        restart(first, ms(40)),
        Incident::new(Fault::TakeOver(volume), ms(60), Duration::ZERO),
    ]
}

/// One volume stalls for longer than the other may wait. Its export restarts, which starts a fence
/// that cannot finish, and then the other volume needs a new connection.
fn long_stall(from: Time) -> Vec<Incident> {
    let stalled = fastrand::usize(..VOLUMES);
    let (other, later) = ((stalled + 1) % VOLUMES, from + between(ms(250)..ms(300)));
    let mut incidents = match fastrand::u8(..4) {
        0 => vec![Incident::new(Fault::TakeOver(other), later, Duration::ZERO)],
        1 => (0..RELAYS).map(|relay| restart(Process::Relay(relay), later)).collect(),
        _ => restart_exports(other, later),
    };
    incidents.extend(restart_exports(stalled, from + ms(200)));
    let stall = Incident::new(Fault::Stall(stalled), from, ms(400) + PROGRESS_LIMIT);
    incidents.push(Incident { lag: ms(50), ..stall });
    incidents
}
