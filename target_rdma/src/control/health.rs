//! Once a second, finds out which volumes are unavailable or stalled, and makes that known.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use zcstore_protocol::control::{Cause, shown_name};
use zcstore_volume::{Problem, StorageStep};
use zcstore_worker::{TaskEvent, TaskId};

use super::connection::Event;
use super::{Source, Target};
use crate::queue::{Order, Report};

const INTERVAL: Duration = Duration::from_secs(1);
/// For how many intervals something may wait at the storage before that is a stall.
const PATIENCE: u16 = 5;

/// What a volume's storage has been slow to finish. A stall refuses nobody and ends nothing.
#[derive(Default)]
pub struct Stalls {
    /// For how many intervals the oldest request of each queue has waited, if for any.
    queues: BTreeMap<TaskId, u16>,
    /// When the step began that reads or writes its records.
    step_since: Option<Instant>,
    has_late_step: bool,
}

impl Stalls {
    pub fn on_task_event(&mut self, task: TaskId, news: &TaskEvent<Report>) {
        match news {
            TaskEvent::Report(Report::Aged(0)) | TaskEvent::Gone => _ = self.queues.remove(&task),
            TaskEvent::Report(Report::Aged(age)) => _ = self.queues.insert(task, *age),
            TaskEvent::Report(_) => {}
        }
    }

    /// The steps of a lock may be waiting for another target instead.
    pub fn on_step_started(&mut self, step: &StorageStep, now: Instant) {
        use StorageStep::{Inspect, StoreClaim, StoreEviction, StorePath};
        let is_for_records =
            matches!(step, Inspect | StoreClaim(_) | StoreEviction(_) | StorePath(_));
        self.step_since = is_for_records.then_some(now);
    }

    pub fn on_step_ended(&mut self) {
        (self.step_since, self.has_late_step) = (None, false);
    }

    fn oldest_request(&self) -> Duration {
        INTERVAL * self.queues.values().copied().max().unwrap_or(0).into()
    }

    pub fn problem(&self) -> Option<Problem> {
        (self.has_late_step || self.oldest_request() >= INTERVAL * PATIENCE.into()).then(|| Problem {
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
                state.tasks().for_each(|task| self.workers.order(task, Order::Age));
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
        self.check_proofs();
        self.survey_pools();
        self.report_health();
    }

    /// Brings the metrics up to date, and logs each change once.
    pub(super) fn report_health(&self) {
        let mut events = self.meters.events();
        events.set_pools(self.pool_spaces());
        for (name, served) in self.open_volumes() {
            let (name, volume) = (shown_name(name), &self.volumes[&served.key]);
            events.set_oldest_request(name, volume.stalls.oldest_request());
            let problem = volume.problem();
            let shown = problem.as_ref().map(|problem| (problem.cause, problem.why.as_str()));
            match (events.set_volume_problem(name, shown, self.now), shown) {
                (false, _) => {}
                (true, Some((_, why))) => log::error!("volume '{name}' is unavailable: {why}"),
                (true, None) => log::info!("volume '{name}' is available again"),
            }
        }
    }
}
