//! What a connection holds once it is open: its volume, its fabric, its regions and its queues.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use zcstore_control::{
    Charge, Claim, ConnectionInfo, ConnectionNumber, ConnectionTables, Footprint, Region,
    RegionChange,
};
use zcstore_metrics::{OpenConnection, Recorder};
use zcstore_os::{Doing, Headroom};
use zcstore_protocol::control::channel::Answer;
use zcstore_protocol::control::{
    Access, Admission, Blob, Cause, Fault, Features, Lineage, Name, Role, Text, Transport,
    shown_name,
};
use zcstore_protocol::{Bounds, ConnectionId, Depth, QueueId};
use zcstore_transport::RelayAttachment;
use zcstore_worker::{TaskEvent, TaskId};

use super::context::{Context, Outcome, on_channel, on_fabric};
use crate::queue::{Ends, Order, QueuePlan, QueueSettings, Report};
use crate::upstream::Request;

/// What the target has answered to a request, and has changed since.
#[derive(Clone)]
pub struct Grant {
    pub request: Request,
    /// Its name, which the request may have left out.
    pub volume: Text,
    pub transport: Transport,
    /// With no regions.
    pub bounds: Bounds,
    pub lineage: Lineage,
    pub is_urgent: bool,
    pub admission: Admission,
    pub has_lasting_claim: bool,
    pub is_scratch: bool,
}

impl Grant {
    pub fn grow(&self, bytes: u64) -> Result<(), Fault> {
        if !bytes.is_multiple_of(self.bounds.geometry.io_alignment.into()) {
            let reason = format_args!("has grown its volume to {bytes} bytes, which is misaligned");
            return Err(Fault::new(Role::Target, Cause::Protocol, reason));
        }
        self.bounds.capacity.grow(bytes);
        Ok(())
    }

    /// The answer to the initiator's `Open`, on a link with these features.
    pub fn answer(&self, features: Features) -> Answer {
        Answer::Opened {
            features: features & self.request.features,
            geometry: self.bounds.present_geometry(),
            transport: self.transport,
            lineage: self.lineage,
            relay_features: Features::OURS,
            admission: self.admission,
            has_lasting_claim: self.has_lasting_claim,
            is_scratch: self.is_scratch,
        }
    }
}

/// Dropping it may block.
pub struct Resources {
    pub grant: Grant,
    /// Before the attachment, which has to outlive the regions.
    pub tables: ConnectionTables,
    pub attachment: Arc<dyn RelayAttachment>,
    /// The queues that are open and have not drained.
    forwarding: BTreeSet<TaskId>,
    presence: Option<OpenConnection>,
}

impl Resources {
    pub fn new(grant: Grant, attachment: Arc<dyn RelayAttachment>, cx: &Context<'_>) -> Self {
        let meters = cx.shared.meters.as_ref().filter(|_| grant.request.access != Access::Manage);
        let presence = meters.map(|meters| {
            let (tenant, volume) = (grant.request.tenant.as_str(), grant.volume.as_str());
            OpenConnection::new(match Name::parse_any(volume) {
                Ok(_) => meters.transient_meter(tenant, volume),
                Err(_) => meters.meter(tenant, volume),
            })
        });
        let (tables, forwarding) = Default::default();
        Self { grant, tables, attachment, forwarding, presence }
    }

    /// Starts the job that makes a region. One that is refused at once still goes through the
    /// background, which closes the descriptors that came with it.
    pub fn export_region(&self, bytes: u64, handle: Blob, cx: &mut Context<'_>) {
        let (import, attachment) =
            (cx.core.channel.import_region(bytes, handle), self.attachment.clone());
        let cost = Footprint::region(bytes, Role::Relay, self.grant.transport);
        let charge =
            self.tables.check_region(bytes, Role::Initiator).and_then(|()| cx.charge(cost));
        let export = move || {
            let charge = charge?;
            let (handle, blob) =
                attachment.export_region(import().map_err(on_channel)?).map_err(on_fabric)?;
            Ok((Region { bytes, handle, charge }, blob))
        };
        cx.start_job(|| Outcome::Exported(export()));
    }

    /// The same for a queue.
    pub fn plan_queue(&self, depth: Depth, address: Blob, cx: &mut Context<'_>) {
        let (ends, attachment) = (plan_ends(depth, address, cx), self.attachment.clone());
        let cost = Footprint::queue(depth, 0, self.grant.transport);
        let charge = self.tables.check_queue(Role::Initiator).and_then(|()| cx.charge(cost));
        let (bounds, regions) = (self.grant.bounds.clone(), self.tables.all_regions());
        let (io_timeout, is_urgent) = (self.grant.request.io_timeout, self.grant.is_urgent);
        let recorder =
            self.presence.as_ref().map(|presence| Recorder::new(presence, depth, cx.shared.now));
        let plan = move || {
            let charge = charge?;
            let headroom =
                Headroom::for_heap(Footprint::queue_heap_bytes(depth)).doing("allocate a queue");
            let headroom = headroom.map_err(|error| on_channel(error.into()))?;
            let settings =
                QueueSettings { depth, bounds, regions, headroom, io_timeout, is_urgent, recorder };
            Ok((QueuePlan { ends: ends(&*attachment)?, settings }.into(), charge))
        };
        cx.start_job(|| Outcome::Planned(plan()));
    }

    /// Gives a queue that has been planned to a worker.
    pub fn add_queue(
        &mut self,
        mut plan: QueuePlan,
        charge: Charge,
        cx: &mut Context<'_>,
    ) -> TaskId {
        plan.settings.is_urgent = self.grant.is_urgent;
        let task = cx.shared.workers.place(cx.core.id, plan);
        self.tables.add_queue(task, charge);
        cx.core.has_served = true;
        task
    }

    pub fn halt_queue(&mut self, queue: QueueId, cx: &Context<'_>) -> Result<TaskId, Fault> {
        let task = self.tables.task(queue, Role::Initiator)?;
        self.forwarding.remove(&task);
        cx.shared.workers.order(task, Order::Halt);
        Ok(task)
    }

    pub fn order_all(&self, order: impl Fn() -> Order, cx: &Context<'_>) {
        self.tables.tasks().for_each(|task| cx.shared.workers.order(task, order()));
    }

    pub fn change_region(&mut self, change: &RegionChange, cx: &Context<'_>) {
        let workers = &cx.shared.workers;
        self.tables
            .broadcast(change, |task, change| workers.order(task, Order::ChangeRegion(change)));
    }

    /// Keeps track of a queue.
    pub fn on_task(&mut self, task: TaskId, event: TaskEvent<Report>) -> Result<(), Fault> {
        match event {
            // The call that wanted them has been given up.
            TaskEvent::Report(Report::Addresses { .. }) => {}
            TaskEvent::Report(Report::Open) => _ = self.forwarding.insert(task),
            TaskEvent::Report(Report::RegionChanged) => self.tables.confirm(task),
            TaskEvent::Report(Report::Drained) => _ = self.forwarding.remove(&task),
            TaskEvent::Report(Report::Failed(fault)) => return Err(fault),
            TaskEvent::Gone => {
                self.tables.remove_queue(task);
                self.forwarding.remove(&task);
            }
        }
        Ok(())
    }

    pub fn is_forwarding(&self) -> bool {
        !self.forwarding.is_empty()
    }

    /// What an administrator is shown. Observers are not.
    pub fn describe(&self, id: ConnectionId, state: &str, age: Duration) -> Option<ConnectionInfo> {
        let Grant { request, volume, transport, bounds, .. } = &self.grant;
        let claim = match request.access {
            access if access.is_observer() => return None,
            _ if bounds.geometry.read_only => Claim::ReadOnly,
            Access::Exclusive(_) => Claim::Exclusive,
            _ => Claim::Shared,
        };
        Some(ConnectionInfo {
            id: ConnectionNumber(id.0),
            state: state.into(),
            tenant: shown_name(request.tenant.as_str()).into(),
            volume: shown_name(volume.as_str()).into(),
            host: Some(request.host.name.to_string()).filter(|name| !name.is_empty()),
            relay: None,
            process: request.process.map(|process| process.id),
            user: request.process.map(|process| process.user),
            fabric: transport.to_string(),
            claim,
            age_seconds: age.as_secs_f64(),
            queues: self.tables.tasks().count() as u64,
            lent_bytes: self.tables.lent_bytes(),
            in_flight: self.presence.as_ref().map(OpenConnection::in_flight),
        })
    }
}

type EndsJob = Box<dyn FnOnce(&dyn RelayAttachment) -> Result<Ends, Fault> + Send>;

/// Takes the initiator's end of the queue that it has just asked for. The job makes the rest.
fn plan_ends(depth: Depth, address: Blob, cx: &mut Context<'_>) -> EndsJob {
    if let Some(queues) = &cx.core.direct_queues {
        let queue = queues.try_iter().last().ok_or_else(|| Fault::out_of_turn(Role::Initiator));
        return Box::new(move |attachment| {
            Ok(Ends::Direct(queue?, attachment.create_queue(depth).map_err(on_fabric)?))
        });
    }
    let channel = cx.core.channel.plan_queue(depth, address);
    Box::new(move |attachment| {
        let channel = channel().map_err(on_channel)?;
        Ok(Ends::Relayed(channel, attachment.plan_queue(depth).map_err(on_fabric)?))
    })
}
