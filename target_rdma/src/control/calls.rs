//! The calls on an open connection. Each takes it from `Ready` through a few states, and back.

use zcstore_control::{Footprint, Region};
use zcstore_metrics::Recorder;
use zcstore_protocol::control::link::{Answer, Call};
use zcstore_protocol::control::{Cause, Fault, Features, Role};
use zcstore_worker::{TaskEvent, TaskId};

use super::Target;
use super::state::{Connection, ConnectionKey, Message, Outcome, State, blame};
use crate::qos::Gate;
use crate::queue::{Order, QueueSpec, Report};

impl Target {
    pub(super) fn on_call(&mut self, key: ConnectionKey, call: Call) {
        match (call, self.connections.get(&key).map(|it| &it.state)) {
            (Call::Close, _) => self.close(key),
            (call, None) => {
                self.open(key, call).unwrap_or_else(|fault| self.report_failure(key, &fault))
            }
            (call, Some(State::Ready)) => {
                let has_descriptors = matches!(call, Call::Lend { .. } | Call::OpenQueue { .. });
                match self.start_call(key, call) {
                    Err(fault) if has_descriptors && fault.is_refusal() => {
                        self.discard_call(key, fault)
                    }
                    Err(fault) => self.refuse(key, fault),
                    Ok(()) => {}
                }
                self.advance(key);
            }
            // If it has ended, the call has crossed the news of that.
            (_, Some(_)) => self.fail(key, &Fault::out_of_turn(Role::Relay)),
        }
    }

    fn start_call(&mut self, key: ConnectionKey, call: Call) -> Result<(), Fault> {
        let Some(Connection {
            state,
            access,
            features,
            transport,
            tables,
            attachment: Some(attachment),
            ..
        }) = self.connections.get_mut(&key)
        else {
            return Ok(());
        };
        let charge =
            |cost| self.fair_share.charge(&access.holder, cost, self.catalog.tenant_count());
        let (is_live, attachment) = (features.contains(Features::LIVE), attachment.clone());
        match call {
            Call::Summarize(index) => {
                let summary = self.catalog.summarize(&access.tenant, index as usize);
                self.answer(key, Answer::Summary(summary));
            }
            Call::Lend { bytes, handle } => {
                tables.check_region(bytes, Role::Relay)?;
                let charge = charge(Footprint::region(bytes, Role::Target, *transport))?;
                *state = State::Importing;
                self.start_job(key, move || {
                    let handle = attachment.import_region(bytes, &handle);
                    Outcome::Imported(handle.map(|handle| Region { bytes, handle, charge }))
                });
            }
            Call::Reclaim(id) if is_live => {
                let removal = tables.plan_removal(id, Role::Relay)?;
                tables.broadcast(&removal, |task, it| {
                    self.workers.order(task, Order::ChangeRegion(it))
                });
                *state = State::RemovingRegion(id);
            }
            Call::OpenQueue { depth, address } => {
                let observer =
                    || Fault::new(Role::Relay, Cause::Protocol, "opened a queue for an observer");
                let presence = access.presence.as_ref().ok_or_else(observer)?;
                tables.check_queue(Role::Relay)?;
                let spec = QueueSpec {
                    volume: access.volume.clone(),
                    attachment,
                    depth,
                    relay_address: address,
                    bounds: access.bounds.clone(),
                    regions: tables.all_regions(),
                    recorder: Recorder::new(presence, depth, self.now),
                    gate: access.share.clone().map(Gate::new),
                    open_timeout: self.settings.control_timeout,
                };
                let charge = charge(Footprint::queue(depth, spec.staging_bytes(), *transport))?;
                *state = State::Planning;
                self.start_job(key, || Outcome::Planned(spec.plan().map(|it| (it.into(), charge))));
            }
            Call::CloseQueue(id) if is_live => {
                let task = tables.task(id, Role::Relay)?;
                self.workers.order(task, Order::Fence);
                *state = State::DroppingQueue(task, Answer::QueueClosed.into());
            }
            _ => return Err(Fault::out_of_turn(Role::Relay)),
        }
        Ok(())
    }

    fn discard_call(&mut self, key: ConnectionKey, fault: Fault) {
        let Some(Connection { state, attachment: Some(attachment), .. }) =
            self.connections.get_mut(&key)
        else {
            return;
        };
        let attachment = attachment.clone();
        *state = State::Refusing;
        self.start_job(key, move || {
            attachment.discard_call();
            Outcome::Discarded(fault)
        });
    }

    pub(super) fn on_job_done(&mut self, key: ConnectionKey, outcome: Outcome) {
        let Some(Connection { state, features, tables, has_job, has_served, .. }) =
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
                applied.unwrap_or_else(|fault| self.fail(key, &fault));
            }
            Outcome::Imported(Ok(region)) => {
                let addition = tables.add_region(region);
                // Without the feature, a queue knows only the regions that were lent before it.
                if features.contains(Features::LIVE) {
                    tables.broadcast(&addition, |task, it| {
                        self.workers.order(task, Order::ChangeRegion(it))
                    });
                }
                *state = State::AddingRegion;
            }
            Outcome::Planned(Ok((plan, charge))) => {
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
        let Some(Connection { state, features, tables, .. }) = self.connections.get_mut(&key)
        else {
            return;
        };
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
            }
            TaskEvent::Report(_) if is_dropped || state.has_ended() => {}
            TaskEvent::Report(Report::RegionChanged) => tables.confirm(task),
            TaskEvent::Report(Report::Address(address)) => {
                self.finish_call(key, Answer::QueueOpened { address })
            }
            TaskEvent::Report(Report::Failed(error)) => match blame(error) {
                fault if is_new && fault.is_refusal() && features.contains(Features::LIVE) => {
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

    pub(super) fn finish_call(&mut self, key: ConnectionKey, answer: Answer) {
        self.connections.get_mut(&key).into_iter().for_each(|it| it.state = State::Ready);
        self.answer(key, answer);
    }

    pub(super) fn start_job(
        &mut self,
        key: ConnectionKey,
        job: impl FnOnce() -> Outcome + Send + 'static,
    ) {
        if let Some(connection) = self.connections.get_mut(&key) {
            connection.has_job = true;
            self.background.run(connection.access.job_group, move || Message::JobDone(key, job()));
        }
    }

    /// Drops `held` in the background.
    fn release(&mut self, key: ConnectionKey, held: impl Send + 'static) {
        self.start_job(key, || {
            drop(held);
            Outcome::Released
        });
    }
}
