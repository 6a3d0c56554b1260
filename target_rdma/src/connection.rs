//! One connection at the target: its volume, its regions and its queues.

use std::collections::BTreeSet;

use zcstore_metrics::Recorder;
use zcstore_protocol::control::link::{Answer, Call};
use zcstore_protocol::control::{Lineage, Role, Text, Trailer};
use zcstore_protocol::{Bounds, limits};
use zcstore_transport::{Error, Link, TargetAttachment};
use zcstore_worker::{Notice, TaskId};

use crate::catalog::Tenure;
use crate::qos::{Gate, Share};
use crate::shared::{Owner, Shared};
use crate::task::{Fence, QueuePlan, Report};

#[derive(Default)]
pub struct Connection {
    attached: Option<(Box<dyn TargetAttachment>, Bounds, Tenure)>,
    queues: BTreeSet<TaskId>,
    queues_opened: usize,
    /// It has failed or been closed, and takes no more calls.
    ended: bool,
    closed: bool,
}

impl Connection {
    /// Whether it has been closed and none of its requests can land any more.
    pub fn is_over(&self) -> bool {
        self.closed && self.queues.is_empty()
    }

    pub fn has_served(&self) -> bool {
        self.queues_opened > 0
    }

    /// Acts on a call, and returns the answer if there is one yet.
    pub fn on_call(
        &mut self,
        call: Call,
        owner: Owner,
        link: &Link,
        shared: &mut Shared,
    ) -> Option<Answer> {
        if call == Call::Close {
            self.close(shared);
        }
        if self.ended {
            return None;
        }
        self.carry_out(call, owner, link, shared).unwrap_or_else(|error| Some(self.fail(error)))
    }

    fn carry_out(
        &mut self,
        call: Call,
        owner: Owner,
        link: &Link,
        shared: &mut Shared,
    ) -> Result<Option<Answer>, Error> {
        match (call, &mut self.attached) {
            (Call::Open { tenant, volume, transport, access, .. }, None) => {
                let tenure = shared
                    .catalog
                    .open(tenant, &volume, access, link.pipe.key())
                    .map_err(Error::local)?;
                let fabric = shared.fabrics.iter_mut().find(|it| it.transport() == transport);
                let unoffered =
                    || Error::Peer(format!("asked for {transport}, which is not offered"));
                let (attachment, invitation) = fabric.ok_or_else(unoffered)?.attach(&link.route)?;
                let (geometry, volume) = (tenure.geometry, tenure.volume_name.clone());
                let lineage = Lineage { run: shared.settings.incarnation.0, ..tenure.lineage };
                let is_urgent = tenure.share.as_ref().is_some_and(Share::is_reserved);
                self.attached = Some((attachment, Bounds::new(geometry, []), tenure));
                Ok(Some(Answer::Opened {
                    geometry,
                    invitation,
                    lineage,
                    volume,
                    is_urgent,
                    admission: Trailer::NONE,
                }))
            }
            (Call::Summarize(index), Some((_, _, tenure))) => {
                Ok(Some(Answer::Summary(shared.catalog.summarize(tenure, index as usize))))
            }
            (Call::Lend { bytes, handle }, Some((fabric, bounds, _))) => {
                let id = limits::next_region(&bounds.region_bytes, bytes).map_err(excessive)?;
                bounds.region_bytes.set(id.index(), Some(bytes));
                fabric.import_region(bytes, &handle)?;
                Ok(Some(Answer::Lent))
            }
            (Call::OpenQueue { depth, address }, Some((fabric, bounds, tenure))) => {
                let presence = tenure
                    .presence
                    .as_ref()
                    .ok_or_else(|| Error::peer("opened a queue for an observer"))?;
                limits::next_queue(&(0..self.queues_opened).collect()).map_err(excessive)?;
                self.queues_opened += 1;
                let volume = shared
                    .catalog
                    .volume(tenure)
                    .plan_queue(depth, fabric.mapped_regions())
                    .map_err(Error::Local)?;
                let fabric = fabric.plan_queue(depth, &address, volume.pages.memory().clone())?;
                let (bounds, patience) = (bounds.clone(), shared.settings.control_timeout);
                let (recorder, gate) = (
                    Recorder::new(presence, depth, shared.now),
                    tenure.share.clone().map(Gate::new),
                );
                let plan = QueuePlan { fabric, volume, depth, bounds, recorder, gate, patience };
                self.queues.insert(shared.workers.place(owner, plan));
                Ok(None)
            }
            _ => Err(Error::peer("sent a call out of turn")),
        }
    }

    pub fn on_notice(&mut self, task: TaskId, notice: Notice<Report>) -> Option<Answer> {
        match notice {
            Notice::Gone => {
                self.queues.remove(&task);
                None
            }
            Notice::Report(_) if self.ended => None,
            Notice::Report(Report::Address(address)) => Some(Answer::QueueOpened { address }),
            Notice::Report(Report::Failed(error)) => Some(self.fail(error)),
        }
    }

    pub fn close(&mut self, shared: &Shared) {
        self.closed = true;
        self.ended = true;
        self.queues.iter().for_each(|&task| shared.workers.order(task, Fence));
    }

    /// The queues stay until the relay closes the connection: if they went now, the relay might
    /// see that before it reads the reason.
    fn fail(&mut self, error: Error) -> Answer {
        self.ended = true;
        let fault = error.blame(Role::Target, Role::Relay);
        Answer::Failed(
            match fault.role {
                Role::Target => fault.reason.clone(),
                _ => Text::of(format_args!("reports that {fault}")),
            },
            Trailer::NONE,
        )
    }
}

fn excessive(excess: limits::Excess) -> Error {
    Error::Peer(format!("asked too much: {excess}"))
}
