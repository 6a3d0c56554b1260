//! Once a second, finds out which volumes are unavailable or stalled, and makes that known.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use zcstore_protocol::control::{Cause, shown_name};
use zcstore_volume::{Problem, StorageStep};
use zcstore_worker::{TaskEvent, TaskId};

use super::connection::Event;
use super::{Source, Target};
use crate::queue::{Order, Report};

const INTERVAL: Duration = Duration::from_secs(1);
/// For how many intervals something may wait at the storage before that is a stall.
const PATIENCE: u8 = 5;

/// What a volume's storage has been slow to finish. A stall refuses nobody and ends nothing.
#[derive(Default)]
pub struct Stalls {
    queues: BTreeSet<TaskId>,
    /// When the step began that reads or writes its records.
    step_since: Option<Instant>,
    has_late_step: bool,
}

impl Stalls {
    pub fn on_task_event(&mut self, task: TaskId, news: &TaskEvent<Report>) {
        match news {
            TaskEvent::Report(Report::Stalled(true)) => _ = self.queues.insert(task),
            TaskEvent::Report(Report::Stalled(false)) | TaskEvent::Gone => {
                _ = self.queues.remove(&task)
            }
            TaskEvent::Report(_) => {}
        }
    }

    /// The steps of a lock may be waiting for another target instead.
    pub fn on_step_started(&mut self, step: &StorageStep, now: Instant) {
        use StorageStep::{Inspect, StoreClaim, StoreEviction};
        self.step_since = matches!(step, Inspect | StoreClaim(_) | StoreEviction(_)).then_some(now);
    }

    pub fn on_step_ended(&mut self) {
        (self.step_since, self.has_late_step) = (None, false);
    }

    pub fn problem(&self) -> Option<Problem> {
        (self.has_late_step || !self.queues.is_empty()).then(|| Problem {
            cause: Cause::TimedOut,
            why: format!(
                "its storage has stalled: a request has waited there for over {:?}; check its disk, \
                 its file system or its Ceph cluster",
                INTERVAL * PATIENCE.into()
            ),
        })
    }
}

impl Target {
    pub(super) fn check_health(&mut self) {
        self.reactor.set_deadline(Source::Health, Some(self.now + INTERVAL));
        let mut is_relocated = false;
        for volume in self.volumes.values_mut() {
            let is_late = |since| self.now - since > INTERVAL * PATIENCE.into();
            volume.stalls.has_late_step = volume.stalls.step_since.is_some_and(is_late);
            let id = volume.location().id;
            is_relocated |= std::mem::replace(&mut volume.listed_id, id) != id;
        }
        for (&key, (connection, state)) in &self.connections {
            let Some(presence) = &connection.presence else { continue };
            let volume = &self.volumes[&connection.volume()];
            // Idle queues are left asleep.
            if presence.in_flight() > 0 || !volume.stalls.queues.is_empty() {
                state.tasks().for_each(|task| self.workers.order(task, Order::FindStall(PATIENCE)));
            }
            // Its client can wait for this to pass only once it has no connection.
            if let Some(fault) = volume.unavailability()
                && fault.cause() == Cause::Unavailable
                && !state.has_ended()
            {
                self.events.push_back((key, Event::End(fault)));
            }
        }
        if is_relocated {
            self.restart_listings();
        }
        self.report_health();
    }

    /// Brings the metrics up to date, and logs each change once.
    pub(super) fn report_health(&self) {
        let mut events = self.meters.events();
        for (name, served) in self.catalog.named_volumes() {
            let (name, problem) = (shown_name(name), self.volumes[&served.key].problem());
            let shown = problem.as_ref().map(|problem| (problem.cause, problem.why.as_str()));
            match (events.set_volume_problem(name, shown, self.now), shown) {
                (false, _) => {}
                (true, Some((_, why))) => log::error!("volume '{name}' is unavailable: {why}"),
                (true, None) => log::info!("volume '{name}' is available again"),
            }
        }
    }
}
