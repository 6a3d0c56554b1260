//! What takes a call from one state to the next: the workers' reports and the results of
//! background jobs.

use zcstore_admin::Claim;
use zcstore_protocol::control::link::Answer;
use zcstore_worker::{TaskEvent, TaskId};

use super::Target;
use super::state::{Connection, ConnectionKey, Outcome, State, blame};
use crate::qos::Gate;
use crate::queue::{Order, Report};

impl Target {
    pub(super) fn on_job_done(&mut self, key: ConnectionKey, outcome: Outcome) {
        let Some(Connection { state, grant, claim, tables, has_job, has_served, .. }) =
            self.connections.get_mut(&key)
        else {
            return;
        };
        *has_job = false;
        match outcome {
            Outcome::Released if matches!(state, State::Releasing) => return self.forget(key),
            Outcome::Released if state.has_ended() => {}
            unwanted if state.has_ended() => self.release(key, unwanted),
            Outcome::Released => self.finish_call(key, Answer::Reclaimed),
            Outcome::Discarded(fault) => self.refuse(key, fault),
            Outcome::Attached(attached) => {
                let applied =
                    attached.map_err(blame).and_then(|it| self.on_attached(key, it.0, it.1));
                applied.unwrap_or_else(|fault| self.refuse_open(key, &fault));
            }
            Outcome::Imported(Ok(region)) => {
                let addition = tables.add_region(region);

                tables.broadcast(&addition, |task, it| {
                    self.workers.order(task, Order::ChangeRegion(it))
                });
                *state = State::AddingRegion;
            }
            Outcome::Planned(Ok((mut plan, charge))) => {
                plan.spec.gate = grant.share.clone().map(Gate::new);
                plan.spec.is_held =
                    *claim != Claim::ReadOnly && self.volumes[&grant.served.key].hold.is_some();
                let task = self.workers.place(key, *plan);
                tables.add_queue(task, charge);
                (*state, *has_served) = (State::Addressing(task), true);
            }
            Outcome::Imported(Err(error)) | Outcome::Planned(Err(error)) => {
                self.refuse(key, blame(error))
            }
        }
        self.advance(key);
    }

    pub(super) fn on_task_event(
        &mut self,
        key: ConnectionKey,
        task: TaskId,
        event: TaskEvent<Report>,
    ) {
        let Some(Connection { state, grant, tables, .. }) = self.connections.get_mut(&key) else {
            return;
        };
        let volume = grant.served.key;
        let is_new = matches!(state, State::Addressing(it) if *it == task);
        let is_dropped = matches!(state, State::DroppingQueue(it, _) if *it == task);
        match event {
            TaskEvent::Gone => {
                tables.remove_queue(task);
                if is_dropped
                    && let State::DroppingQueue(_, answer) = std::mem::replace(state, State::Ready)
                {
                    self.answer(key, *answer);
                }
                self.note_held(volume, task, None);
            }
            TaskEvent::Report(Report::Held(hold)) => self.note_held(volume, task, Some(hold)),
            TaskEvent::Report(_) if is_dropped || state.has_ended() => {}
            TaskEvent::Report(Report::RegionChanged) => tables.confirm(task),
            TaskEvent::Report(Report::Address(address)) => {
                self.finish_call(key, Answer::QueueOpened { address })
            }
            TaskEvent::Report(Report::Failed(error)) => match blame(error) {
                fault if is_new && fault.is_refusal() => {
                    self.workers.order(task, Order::Fence);
                    *state = State::DroppingQueue(task, Answer::Refused(fault).into());
                }
                fault => self.fail(key, &fault),
            },
        }
        self.advance(key);
    }

    /// Leaves a state that waits for the connection's queues, once they have all done their part.
    pub(super) fn advance(&mut self, key: ConnectionKey) {
        let Some(Connection { state, tables, attachment, has_job, .. }) =
            self.connections.get_mut(&key)
        else {
            return;
        };
        match *state {
            State::AddingRegion if tables.is_confirmed() => self.finish_call(key, Answer::Lent),
            State::RemovingRegion(id) if tables.is_confirmed() => {
                *state = State::ReleasingRegion;
                let region = tables.remove_region(id);
                self.release(key, region);
            }
            State::Fencing if !tables.has_queues() && !*has_job => {
                *state = State::Releasing;
                let held = (std::mem::take(tables), attachment.take());
                self.release(key, held);
            }
            _ => {}
        }
    }
}
