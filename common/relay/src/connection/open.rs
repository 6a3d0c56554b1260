//! An open connection's calls. Each goes from [`CallState::Idle`] through a few states, and back.

use std::sync::Arc;

use zcstore_control::RegionChange;
use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{Blob, Fault, Features, Notice, Role, link};
use zcstore_protocol::{Depth, RegionId};
use zcstore_transport::RelayAttachment;
use zcstore_worker::{TaskEvent, TaskId};

use self::CallState::*;
use super::context::{Context, Outcome};
use super::resources::{Grant, Resources};
use crate::queue::{Order, Report};
use crate::upstream::Path;

pub struct Open {
    pub path: Path,
    pub resources: Resources,
    call: CallState,
}

/// What the current call waits for.
enum CallState {
    /// There is none, and only now is a call in turn.
    Idle,
    /// The target's summary.
    Summarizing,
    /// The target's map of a range.
    Mapping,
    /// The target, to record that the claim no longer lasts.
    ReleasingClaim,

    /// The target's report on a command.
    Commanding,
    /// A new region, in the background.
    Exporting,
    /// The target, to take that region. The queues get this order next.
    Lending(RegionChange),
    /// The queues, to accept requests in the new region.
    AddingRegion,
    /// The queues, to finish with a region, so that no request for it follows our call.
    RemovingRegion(RegionId),
    /// The target, to let go of that region.
    Reclaiming(RegionId),

    /// A new queue, in the background.
    Planning,
    /// The new queue's two addresses, from its worker.
    Addressing(TaskId, Depth),
    /// The target's end of that queue. It keeps our address for the initiator.
    Connecting(TaskId, Blob),
    /// The target, to close its end of a queue first, as it does when the whole connection ends.
    ClosingQueue(TaskId),
    /// The end of a queue that is closed or refused. This answer follows.
    DroppingQueue(TaskId, Answer),

    /// The release of what the call has left over, if anything. This answer follows.
    Answering(Answer),
}

impl Open {
    pub fn new(
        path: Path,
        grant: Grant,
        attachment: Arc<dyn RelayAttachment>,
        cx: &Context<'_>,
    ) -> Self {
        if cx.core.is_direct() {
            let way = cx.shared.uplinks[path.via].describe(grant.transport, &path.route);
            log::info!("connected to {way}");
        } else {
            log::info!("{}: opened by {}", cx.core.id, cx.core.peer());
        }
        let call = Answering(grant.answer(path.features));
        Self { path, resources: Resources::new(grant, attachment, cx), call }
    }

    pub fn on_call(&mut self, call: Call, cx: &mut Context<'_>) -> Result<(), Fault> {
        if !matches!(self.call, Idle) {
            return Err(Fault::out_of_turn(Role::Initiator));
        }
        cx.set_timeout(cx.shared.step_timeout);
        self.call = self.begin(call, cx).or_else(|fault| cx.refusal(fault).map(Answering))?;
        Ok(())
    }

    fn begin(&mut self, call: Call, cx: &mut Context<'_>) -> Result<CallState, Fault> {
        let Self { path, resources, .. } = self;
        Ok(match call {
            Call::Summarize(index) => {
                cx.call(path, link::Call::Summarize(index));
                Summarizing
            }
            Call::Map { offset, length } => {
                cx.call(path, link::Call::Map { offset, length });
                Mapping
            }
            Call::Release => {
                pass_on(link::Call::Release, Features::LASTING_CLAIMS, ReleasingClaim, path, cx)
            }
            Call::Command(command) => {
                pass_on(link::Call::Command(command), Features::POOLS, Commanding, path, cx)
            }
            Call::SummarizeTarget(index) => {
                Answering(Answer::TargetSummary(cx.shared.uplinks.summarize(path.via.key, index)))
            }
            Call::Lend { bytes, handle } => {
                resources.export_region(bytes, handle, cx);
                Exporting
            }
            Call::Reclaim(region) => {
                let removal = resources.tables.plan_removal(region, Role::Initiator)?;
                resources.change_region(&removal, cx);
                RemovingRegion(region)
            }
            Call::OpenQueue { depth, address } => {
                resources.plan_queue(depth, address, cx);
                Planning
            }
            Call::CloseQueue(queue) => {
                let task = resources.halt_queue(queue, cx)?;
                cx.call(path, link::Call::CloseQueue(queue));
                ClosingQueue(task)
            }
            Call::Open { .. } | Call::Close => return Err(Fault::out_of_turn(Role::Initiator)),
        })
    }

    pub fn on_answer(&mut self, answer: link::Answer, cx: &mut Context<'_>) -> Result<(), Fault> {
        use link::Answer as Target;

        let resources = &mut self.resources;
        self.call = match (answer, &self.call) {
            (Target::Urgency(is_urgent), _) => {
                resources.grant.is_urgent = is_urgent;
                resources.order_all(|| Order::SetUrgent(is_urgent), cx);
                return Ok(());
            }
            (Target::Notice(notice @ Notice::Grown(bytes)), _) => {
                resources.grant.grow(bytes)?;
                return cx.tell(&Answer::Notice(notice));
            }

            (Target::Summary(summary), Summarizing) => Answering(Answer::Summary(summary)),
            (Target::Allocation(map), Mapping) => Answering(Answer::Allocation(map)),
            (Target::Released, ReleasingClaim) => Answering(Answer::Released),
            (Target::Report(report), Commanding) => Answering(Answer::Report(report)),
            (Target::Refused(fault), ReleasingClaim | Commanding) => {
                Answering(Answer::Refused(fault))
            }

            (Target::Lent, Lending(addition)) => {
                resources.change_region(addition, cx);
                AddingRegion
            }
            (Target::Refused(fault), &Lending(RegionChange::Add(region, ..))) => {
                cx.release(resources.tables.remove_region(region));
                Answering(Answer::Refused(fault))
            }
            (Target::Reclaimed, &Reclaiming(region)) => {
                cx.release(resources.tables.remove_region(region));
                Answering(Answer::Reclaimed)
            }

            (Target::QueueOpened { address }, Connecting(task, ours)) => {
                cx.shared.workers.order(*task, Order::Connect(address));
                Answering(Answer::QueueOpened { address: ours.clone() })
            }
            (Target::Refused(fault), &Connecting(task, _)) => {
                drop_queue(task, Answer::Refused(fault), cx)
            }
            (Target::QueueClosed, &ClosingQueue(task)) => drop_queue(task, Answer::QueueClosed, cx),
            _ => return Err(Fault::out_of_turn(Role::Target)),
        };
        Ok(())
    }

    pub fn on_job_done(&mut self, outcome: Outcome, cx: &mut Context<'_>) -> Result<(), Fault> {
        self.call = match outcome {
            Outcome::Exported(Ok((region, handle))) => {
                cx.call(&self.path, link::Call::Lend { bytes: region.bytes, handle });
                Lending(self.resources.tables.add_region(region))
            }
            Outcome::Planned(Ok((plan, charge))) => {
                let depth = plan.settings.depth;
                Addressing(self.resources.add_queue(*plan, charge, cx), depth)
            }
            Outcome::Exported(Err(fault)) | Outcome::Planned(Err(fault)) => {
                Answering(cx.refusal(fault)?)
            }
            Outcome::Attached(_) | Outcome::Released => return Ok(()),
        };
        Ok(())
    }

    pub fn on_task(
        &mut self,
        task: TaskId,
        event: TaskEvent<Report>,
        cx: &mut Context<'_>,
    ) -> Result<(), Fault> {
        match (event, &self.call) {
            // A queue that is going may fail as it likes.
            (TaskEvent::Report(_), ClosingQueue(old) | DroppingQueue(old, _)) if *old == task => {}
            (TaskEvent::Report(report), &Addressing(new, depth)) if new == task => match report {
                Report::Addresses { channel, fabric } => {
                    cx.call(&self.path, link::Call::OpenQueue { depth, address: fabric });
                    self.call = Connecting(task, channel);
                }
                Report::Failed(fault) => self.call = drop_queue(task, cx.refusal(fault)?, cx),
                other => self.resources.on_task(task, TaskEvent::Report(other))?,
            },
            (open @ TaskEvent::Report(Report::Open), Idle) => {
                cx.core.deadline = None;
                self.resources.on_task(task, open)?
            }
            (event, _) => self.resources.on_task(task, event)?,
        }
        Ok(())
    }

    /// Leaves a state once the queues and the background have done their part.
    pub fn advance(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        let tables = &self.resources.tables;
        let answer = match &self.call {
            &RemovingRegion(region) if tables.is_confirmed() => {
                cx.call(&self.path, link::Call::Reclaim(region));
                self.call = Reclaiming(region);
                return Ok(());
            }
            AddingRegion if tables.is_confirmed() => Answer::Lent,
            DroppingQueue(old, answer) if tables.tasks().all(|task| task != *old) => answer.clone(),
            Answering(answer) if !cx.core.has_job => answer.clone(),
            _ => return Ok(()),
        };
        self.call = Idle;
        // A new queue's deadline stands until its worker has probed the data path.
        cx.core.deadline.take_if(|_| !matches!(answer, Answer::QueueOpened { .. }));
        cx.tell(&answer)
    }

    /// Who is to blame once the deadline has passed.
    pub fn lateness(&self, cx: &Context<'_>) -> Fault {
        match self.call {
            Idle => {
                let path = self.resources.attachment.path();
                cx.late(Role::Target, &format!("did not answer on the path {path}"))
            }
            Exporting | Answering(_) => {
                cx.late(Role::Relay, "could not register or release memory")
            }
            Planning | Addressing(..) => cx.late(Role::Relay, "could not create a queue"),
            _ => cx.late(Role::Target, "did not answer"),
        }
    }
}

/// Makes a call that the target can take only if it has the `needed` feature.
fn pass_on(
    call: link::Call,
    needed: Features,
    next: CallState,
    path: &Path,
    cx: &mut Context<'_>,
) -> CallState {
    if let Err(outdated) = path.features.require(needed, Role::Target) {
        return Answering(Answer::Refused(outdated));
    }
    cx.call(path, call);
    next
}

fn drop_queue(task: TaskId, answer: Answer, cx: &Context<'_>) -> CallState {
    cx.shared.workers.order(task, Order::Close);
    DroppingQueue(task, answer)
}
