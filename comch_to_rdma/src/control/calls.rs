//! The initiator's calls. Each takes its connection from `Ready` through a few states, and back.

use std::time::Duration;

use zcstore_control::{Footprint, Region};
use zcstore_metrics::Recorder;
use zcstore_os::{Doing, Headroom};
use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{Blob, Fault, Features, Role, link};
use zcstore_protocol::{ConnectionId, Depth, QueueId, RegionId};

use super::Relay;
use super::state::{Connection, Message, OpenRequest, Outcome, State, on_channel, on_fabric};
use crate::queue::{Order, QueuePlan};

impl Relay {
    pub(super) fn on_call(&mut self, id: ConnectionId, call: Call) -> Result<(), Fault> {
        let Some(connection) = self.connections.get(&id) else { return Ok(()) };
        let started = match (call, &connection.state) {
            (Call::Close, _) => {
                log::info!("{id}: closed");
                self.fence(id);
                Ok(())
            }
            // It crossed our shutdown, which is about to answer it.
            (_, State::Draining(_)) => Ok(()),
            (Call::Open { features, volume, io_timeout, access, client, host }, State::Greeted) => {
                return self
                    .open(id, OpenRequest { features, volume, io_timeout, access, client, host });
            }
            (Call::Summarize(index), State::Ready) => {
                self.begin_step(id, State::Summarizing);
                self.call_target(id, link::Call::Summarize(index));
                Ok(())
            }
            (Call::Map { offset, length }, State::Ready) => {
                self.begin_step(id, State::Mapping);
                self.call_target(id, link::Call::Map { offset, length });
                Ok(())
            }
            (Call::Release, State::Ready) => {
                let features = connection.request.as_ref().map(|it| it.features);
                if let Err(fault) =
                    features.unwrap_or_default().require(Features::LASTING_CLAIMS, Role::Target)
                {
                    self.tell(id, &Answer::Refused(fault));
                    return Ok(());
                }
                self.begin_step(id, State::ReleasingClaim);
                self.call_target(id, link::Call::Release);
                Ok(())
            }
            (Call::SummarizeTarget(index), State::Ready) => {
                self.tell(id, &Answer::TargetSummary(self.summarize_target(id, index)));
                Ok(())
            }
            (Call::Lend { bytes, handle }, State::Ready) => self.lend(id, bytes, handle),
            (Call::OpenQueue { depth, address }, State::Ready) => {
                self.open_queue(id, depth, address)
            }
            (Call::Reclaim(region), State::Ready) => self.reclaim(id, region),
            (Call::CloseQueue(queue), State::Ready) => self.close_queue(id, queue),
            _ => Err(Fault::out_of_turn(Role::Initiator)),
        };
        started.or_else(|fault| self.refusal(id, fault).map(|answer| self.finish_call(id, &answer)))
    }

    /// A call that is refused at once still goes through the background, which closes the
    /// descriptors that came with it.
    fn lend(&mut self, id: ConnectionId, bytes: u64, handle: Blob) -> Result<(), Fault> {
        let Some(Connection {
            tenant,
            channel,
            volume: Some(volume),
            attachment: Some(attachment),
            tables,
            ..
        }) = self.connections.get_mut(&id)
        else {
            return Ok(());
        };
        let (import, attachment) = (channel.import_region(bytes, handle), attachment.clone());
        let (holder, cost) =
            (&self.tenants[tenant].holder, Footprint::region(bytes, Role::Relay, volume.transport));
        let charge = tables
            .check_region(bytes, Role::Initiator)
            .and_then(|()| self.fair_share.charge(holder, cost, self.tenants.len()));
        let export = move || {
            let charge = charge?;
            let (handle, blob) =
                attachment.export_region(import().map_err(on_channel)?).map_err(on_fabric)?;
            Ok((Region { bytes, handle, charge }, blob))
        };
        self.begin_step(id, State::Exporting);
        self.start_job(id, || Outcome::Exported(export()));
        Ok(())
    }

    fn open_queue(&mut self, id: ConnectionId, depth: Depth, address: Blob) -> Result<(), Fault> {
        let Some(Connection {
            tenant,
            channel,
            request: Some(request),
            volume: Some(volume),
            attachment: Some(attachment),
            tables,
            ..
        }) = self.connections.get_mut(&id)
        else {
            return Ok(());
        };
        let (channel, attachment) = (channel.plan_queue(depth, address), attachment.clone());
        let (holder, cost) =
            (&self.tenants[tenant].holder, Footprint::queue(depth, 0, volume.transport));
        let charge = tables
            .check_queue(Role::Initiator)
            .and_then(|()| self.fair_share.charge(holder, cost, self.tenants.len()));
        let (bounds, regions) = (volume.bounds.clone(), tables.all_regions());
        let io_timeout = request.io_timeout;
        let recorder = volume.presence.as_ref().map(|it| Recorder::new(it, depth, self.now));
        let plan = move || {
            let charge = charge?;
            let headroom =
                Headroom::for_heap(Footprint::queue_heap_bytes(depth)).doing("allocate a queue");
            let headroom = headroom.map_err(|error| on_channel(error.into()))?;
            let channel = channel().map_err(on_channel)?;
            let fabric = attachment.plan_queue(depth).map_err(on_fabric)?;
            let plan = QueuePlan {
                channel,
                fabric,
                depth,
                bounds,
                regions,
                headroom,
                io_timeout,
                is_urgent: false,
                recorder,
            };
            Ok((plan.into(), charge))
        };
        self.begin_step(id, State::Planning);
        self.start_job(id, || Outcome::Planned(plan()));
        Ok(())
    }

    /// Our queues finish with the region first, so that no request for it follows the call.
    fn reclaim(&mut self, id: ConnectionId, region: RegionId) -> Result<(), Fault> {
        let Some(Connection { tables, .. }) = self.connections.get_mut(&id) else { return Ok(()) };
        let removal = tables.plan_removal(region, Role::Initiator)?;
        tables.broadcast(&removal, |task, it| self.workers.order(task, Order::ChangeRegion(it)));
        self.begin_step(id, State::RemovingRegion(region));
        Ok(())
    }

    /// The target closes its end first, as it does when the whole connection ends.
    fn close_queue(&mut self, id: ConnectionId, queue: QueueId) -> Result<(), Fault> {
        let Some(Connection { tables, forwarding, .. }) = self.connections.get_mut(&id) else {
            return Ok(());
        };
        let task = tables.task(queue, Role::Initiator)?;
        forwarding.remove(&task);
        self.workers.order(task, Order::Halt);
        self.begin_step(id, State::ClosingQueue(task));
        self.call_target(id, link::Call::CloseQueue(queue));
        Ok(())
    }

    /// The answer that fails only the present call, if the fault allows that.
    pub(super) fn refusal(&mut self, id: ConnectionId, fault: Fault) -> Result<Answer, Fault> {
        if fault.is_refusal() {
            self.count_refusal(&fault);
        }
        if !fault.is_refusal() {
            return Err(fault);
        }
        self.refusals.warn(self.now, format_args!("{id}: a call was refused: {fault}"));
        Ok(Answer::Refused(fault))
    }

    pub(super) fn count_refusal(&self, fault: &Fault) {
        self.meters.iter().for_each(|it| it.events().note_refusal(fault.cause()));
    }

    /// Enters a call's first state, and starts its clock.
    pub(super) fn begin_step(&mut self, id: ConnectionId, state: State) {
        self.begin_step_within(id, state, self.step_timeout());
    }

    pub(super) fn begin_step_within(&mut self, id: ConnectionId, state: State, time: Duration) {
        let deadline = Some(self.now + time);
        if let Some(connection) = self.connections.get_mut(&id) {
            (connection.state, connection.deadline) = (state, deadline);
        }
    }

    pub(super) fn finish_call(&mut self, id: ConnectionId, answer: &Answer) {
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.state = State::Ready;
            // A new queue's deadline stands until its worker has probed the data path.
            connection.deadline.take_if(|_| !matches!(answer, Answer::QueueOpened { .. }));
        }
        self.tell(id, answer);
    }

    pub(super) fn start_job(
        &mut self,
        id: ConnectionId,
        job: impl FnOnce() -> Outcome + Send + 'static,
    ) {
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.has_job = true;
            self.background.run(connection.tenant.job_group(), move || Message::JobDone(id, job()));
        }
    }

    /// Drops `held` in the background.
    pub(super) fn release(&mut self, id: ConnectionId, held: impl Send + 'static) {
        self.start_job(id, || {
            drop(held);
            Outcome::Released
        });
    }
}
