//! The calls on an open connection: how each starts, and what takes it to its answer.

use std::sync::Arc;

use zcstore_control::{Charge, Footprint, Region, RegionChange};
use zcstore_metrics::Recorder;
use zcstore_protocol::Depth;
use zcstore_protocol::control::link::{Answer, Call};
use zcstore_protocol::control::{Blob, Cause, Fault, Role};
use zcstore_transport::{Error, TargetAttachment};
use zcstore_worker::{TaskEvent, TaskId};

use super::Target;
use super::connection::Progress::{self, Answered, Waits};
use super::connection::{Connection, Event, Initiator, Open, Outcome, Pending, blame};
use super::volumes::VolumeState;
use crate::admission;
use crate::qos::Gate;
use crate::queue::{Order, QueueSpec, Report};

impl Target {
    /// Applies an event to an open connection. A fault ends the connection.
    pub(super) fn go_on_open(
        &mut self,
        connection: &mut Connection,
        open: &mut Open,
        event: Event,
    ) -> Result<(), Fault> {
        let progress = match event {
            Event::Call(_) if open.call.is_some() => return Err(Fault::out_of_turn(Role::Relay)),
            Event::Call(call) => {
                let has_descriptors = matches!(call, Call::Lend { .. } | Call::OpenQueue { .. });
                match self.start_call(connection, open, call) {
                    Err(fault) if has_descriptors && fault.is_refusal() => {
                        Some(Ok(self.discard_call(connection, open, fault)))
                    }
                    started => Some(started),
                }
            }
            Event::HostQueue(depth, attachment) => {
                Some(self.plan_queue(connection, open, attachment, depth, Blob::default()))
            }
            // A host closes its I/O queues before it shuts its controller down.
            Event::Task(task, TaskEvent::Report(Report::Failed(Error::Closed)))
                if connection.initiator.nvme.is_some() =>
            {
                self.workers.order(task, Order::Fence);
                None
            }
            Event::JobDone(outcome) => {
                open.call = None;
                Some(self.on_job_done(connection, open, outcome))
            }
            Event::Task(task, news) => self.on_task_event(open, task, news)?.map(Ok),
            Event::Mapped(found) => self.on_mapped(connection, open, found).map(Ok),
            Event::Reported(news) => self.on_reported(connection, open, news).map(Ok),
            Event::Released(Ok(())) => Some(Ok(Answered(Answer::Released))),
            Event::Released(Err(fault)) => Some(Ok(Answered(Answer::Refused(fault)))),
            _ => None,
        };
        match progress {
            None => {}
            Some(Ok(Waits(pending))) => open.call = Some(pending),
            Some(Ok(Answered(answer))) => self.finish_call(connection, open, answer),
            Some(Err(fault)) => {
                self.meters.events().note_refusal(fault.cause());
                if !fault.is_refusal() {
                    return Err(fault);
                }
                self.refusals
                    .warn(self.now, format_args!("{connection}: a call was refused: {fault}"));
                self.finish_call(connection, open, Answer::Refused(fault));
            }
        }
        match open.call {
            Some(Pending::AddingRegion) if open.tables.is_confirmed() => {
                self.finish_call(connection, open, Answer::Lent)
            }
            Some(Pending::RemovingRegion(id)) if open.tables.is_confirmed() => {
                self.release(connection, open.tables.remove_region(id));
                open.call = Some(Pending::Job);
            }
            _ => {}
        }
        Ok(())
    }

    fn finish_call(&mut self, connection: &Connection, open: &mut Open, answer: Answer) {
        open.call = None;
        self.answer(connection.key, answer);
    }

    fn start_call(
        &mut self,
        connection: &Connection,
        open: &mut Open,
        call: Call,
    ) -> Result<Progress, Fault> {
        Ok(match call {
            Call::Summarize(index) => {
                Answered(Answer::Summary(self.summarize(connection, index as usize)))
            }
            Call::Map { offset, length } => self.start_map(connection, offset, length)?,
            Call::Command(command) => self.on_command(connection, open, command)?,
            Call::Lend { bytes, handle } => {
                open.tables.check_region(bytes, Role::Relay)?;
                let cost = Footprint::region(bytes, Role::Target, connection.transport);
                let (charge, attachment) =
                    (self.charge(&connection.initiator, cost)?, open.attachment.clone());
                self.start_job(connection, move || {
                    let handle = attachment.import_region(bytes, &handle);
                    Outcome::Imported(handle.map(|handle| Region { bytes, handle, charge }))
                });
                Waits(Pending::Job)
            }
            Call::Reclaim(id) => {
                self.change_region(open, &open.tables.plan_removal(id, Role::Relay)?);
                Waits(Pending::RemovingRegion(id))
            }
            Call::OpenQueue { depth, address } => {
                self.plan_queue(connection, open, open.attachment.clone(), depth, address)?
            }
            Call::CloseQueue(id) => {
                self.drop_queue(open.tables.task(id, Role::Relay)?, Answer::QueueClosed)
            }
            Call::Release => {
                self.tell_admissions(
                    connection.volume(),
                    admission::Event::Release(connection.key),
                );
                Waits(Pending::Release)
            }
            Call::Open { .. } | Call::Close | Call::Locate { .. } | Call::List => {
                return Err(Fault::out_of_turn(Role::Relay));
            }
        })
    }

    fn plan_queue(
        &self,
        connection: &Connection,
        open: &Open,
        attachment: Arc<dyn TargetAttachment>,
        depth: Depth,
        relay_address: Blob,
    ) -> Result<Progress, Fault> {
        let observer =
            || Fault::new(Role::Relay, Cause::Protocol, "opened a queue for an observer");
        let presence = connection.presence.as_ref().ok_or_else(observer)?;
        open.tables.check_queue(Role::Relay)?;
        let spec = QueueSpec {
            volume: connection.grant.served.volume.clone(),
            attachment,
            depth,
            relay_address,
            bounds: connection.bounds.clone(),
            regions: open.tables.all_regions(),
            recorder: Recorder::new(presence, depth, self.now),
            gate: None,
            rates: None,
            is_held: false,
            open_timeout: self.settings.control_timeout,
        };
        let cost = Footprint::queue(depth, spec.staging_bytes(), connection.transport);
        let charge = self.charge(&connection.initiator, cost)?;
        self.start_job(connection, || {
            Outcome::Planned(spec.plan().map(|plan| (plan.into(), charge)))
        });
        Ok(Waits(Pending::Job))
    }

    /// The descriptors that came with a call have to be taken even if it is refused.
    fn discard_call(&self, connection: &Connection, open: &Open, fault: Fault) -> Progress {
        let attachment = open.attachment.clone();
        self.start_job(connection, move || {
            attachment.discard_call();
            Outcome::Discarded(fault)
        });
        Waits(Pending::Job)
    }

    fn on_job_done(
        &mut self,
        connection: &mut Connection,
        open: &mut Open,
        outcome: Outcome,
    ) -> Result<Progress, Fault> {
        match outcome {
            Outcome::Released => Ok(Answered(Answer::Reclaimed)),
            Outcome::Discarded(fault) => Err(fault),
            Outcome::Imported(region) => {
                let addition = open.tables.add_region(region.map_err(blame)?);
                self.change_region(open, &addition);
                Ok(Waits(Pending::AddingRegion))
            }
            Outcome::Planned(planned) => {
                let (mut plan, charge) = planned.map_err(blame)?;
                let VolumeState { admissions, rates, .. } = &self.volumes[&connection.volume()];
                plan.spec.rates = rates.clone();
                plan.spec.gate = connection.grant.share.clone().map(Gate::new);
                plan.spec.is_held = connection.is_writer() && admissions.is_holding_writes();
                let task = self.workers.place(connection.key, *plan);
                open.tables.add_queue(task, charge);
                connection.has_served = true;
                Ok(Waits(Pending::Address(task)))
            }
            Outcome::Attached(_) => unreachable!("a connection is attached before it is open"),
        }
    }

    fn on_task_event(
        &mut self,
        open: &mut Open,
        task: TaskId,
        news: TaskEvent<Report>,
    ) -> Result<Option<Progress>, Fault> {
        let is_new = matches!(open.call, Some(Pending::Address(new)) if new == task);
        let is_dropped =
            matches!(open.call, Some(Pending::QueueGone(dropped, _)) if dropped == task);
        Ok(match news {
            TaskEvent::Gone => {
                open.tables.remove_queue(task);
                match open.call.take_if(|_| is_dropped) {
                    Some(Pending::QueueGone(_, answer)) => Some(Answered(*answer)),
                    _ => None,
                }
            }
            TaskEvent::Report(_) if is_dropped => None,
            TaskEvent::Report(Report::Held(_) | Report::Aged(_)) => None,
            TaskEvent::Report(Report::RegionChanged) => {
                open.tables.confirm(task);
                None
            }
            TaskEvent::Report(Report::Address(address)) => {
                Some(Answered(Answer::QueueOpened { address }))
            }
            TaskEvent::Report(Report::Failed(error)) => match blame(error) {
                fault if is_new && fault.is_refusal() => {
                    Some(self.drop_queue(task, Answer::Refused(fault)))
                }
                fault => return Err(fault),
            },
        })
    }

    fn change_region(&self, open: &mut Open, change: &RegionChange) {
        open.tables.broadcast(change, |task, change| {
            self.workers.order(task, Order::ChangeRegion(change))
        });
    }

    fn drop_queue(&self, task: TaskId, then: Answer) -> Progress {
        self.workers.order(task, Order::Fence);
        Waits(Pending::QueueGone(task, then.into()))
    }

    /// Takes `cost` out of a tenant's quota and its fair share.
    pub(super) fn charge(&self, initiator: &Initiator, cost: Footprint) -> Result<Charge, Fault> {
        let Initiator { tenant, holder, .. } = initiator;
        let quota = self.catalog.quota(tenant);
        quota.check(holder, self.fair_share.holdings(holder), cost.holdings())?;
        self.fair_share.charge(holder, cost, self.catalog.tenant_count())
    }
}
