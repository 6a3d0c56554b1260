//! The kinds of event that runs with exports have to have, and how to recognise them.

use std::cell::RefCell;
use std::collections::BTreeMap;

use zcstore_protocol::RelayId;

use super::VOLUMES;
use super::export::ExportId;
use super::model::DiskId;
use crate::census::{events, record_if};
use crate::faults::{self, Fault, Process};
use crate::servers::relay_id;
use crate::timeline::{Time, now};

thread_local! {
    static CENSUS: RefCell<Census> = RefCell::default();
}

events! {
    enum Event {
        ResumedThroughOtherRelay,
        ResumedThroughRenamedRelay,
        ResumedAfterTargetRestart,
        ResumedAfterExportRestart,
        /// Requests failed because the Disk had no connection for too long.
        ReconnectTimeout,
        TakeOver,
        /// A replaced Disk was frozen, and tried to resume at a target that started after the take-over.
        RefusedByStoredClaim,
        ConnectedWhileOtherVolumeStalled,
        /// A change landed after one that the volume was given later.
        Reordered,
        /// A change was still in the volume when an export dialled again.
        LandedAfterDial,
        /// A change was submitted while an overlapping one of a departed client was in flight.
        SuccessorOfDisconnected,
        SuccessorOfDead,
        PartialBlockOnTwoQueues,
    }
}

#[derive(Clone, Copy)]
struct Dial {
    time: Time,
    relay: usize,
    relay_id: RelayId,
}

#[derive(Default)]
struct Census {
    dials: BTreeMap<ExportId, Dial>,
    /// Each export's last connection.
    connections: BTreeMap<ExportId, (DiskId, Dial)>,
    taken_over: [Option<Time>; VOLUMES],
    /// When each volume was given the newest of the changes that have landed.
    newest_landed: [Time; VOLUMES],
}

pub fn reset() {
    CENSUS.take();
}

pub fn note_dial(export: ExportId, relay: usize) {
    let dial = Dial { time: now(), relay, relay_id: relay_id(relay) };
    CENSUS.with_borrow_mut(|census| census.dials.insert(export, dial));
}

pub fn note_connection(export: ExportId, disk: DiskId) {
    let volume = export.volume;
    CENSUS.with_borrow_mut(|census| {
        let dial = census.dials[&export];
        let is_other_stalled = faults::any(|it| {
            matches!(it.fault, Fault::Stall(other) if other != volume)
                && it.from < dial.time
                && it.is_on()
        });
        record_if(is_other_stalled, Event::ConnectedWhileOtherVolumeStalled);
        let Some((last_disk, last)) = census.connections.insert(export, (disk, dial)) else {
            record_if(export.is_standby, Event::TakeOver);
            census.taken_over[volume] = export.is_standby.then(now);
            return;
        };
        let is_renamed = dial.relay == last.relay && dial.relay_id != last.relay_id;
        record_if(dial.relay != last.relay, Event::ResumedThroughOtherRelay);
        record_if(is_renamed, Event::ResumedThroughRenamedRelay);
        record_if(Process::Target(0).was_killed_since(last.time), Event::ResumedAfterTargetRestart);
        record_if(disk != last_disk, Event::ResumedAfterExportRestart);
    });
}

/// An export has learnt that it was replaced.
pub fn note_refusal(export: ExportId) {
    CENSUS.with_borrow_mut(|census| {
        let Some(taken_over) = census.taken_over[export.volume] else { return };
        let was_frozen = faults::any(|it| {
            it.fault == Fault::Freeze(export.process()) && (it.from..it.until).contains(&taken_over)
        });
        let dialled = census.dials[&export].time;
        let has_restarted = faults::any(|it| {
            it.fault == Fault::Kill(Process::Target(0)) && (taken_over..dialled).contains(&it.from)
        });
        record_if(was_frozen && has_restarted, Event::RefusedByStoredClaim);
    });
}

pub fn note_landing(volume: usize, submitted: Time) {
    CENSUS.with_borrow_mut(|census| {
        let newest = census.newest_landed[volume];
        census.newest_landed[volume] = newest.max(submitted);
        record_if(submitted < newest, Event::Reordered);
        let has_dialled =
            census.dials.iter().any(|(it, dial)| it.volume == volume && submitted < dial.time);
        record_if(has_dialled, Event::LandedAfterDial);
    });
}
