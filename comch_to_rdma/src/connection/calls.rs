//! Set-up: each call of the initiator becomes a call to the target, whose answer becomes ours.

use zcstore_metrics::{Presence, Recorder};
use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{Fault, Features, Preamble, Purpose, Role, Trailer, link};
use zcstore_protocol::{Bounds, limits};
use zcstore_transport::{Error, Messages};

use super::{Attached, Connection, Phase};
use crate::forward::Broken;
use crate::shared::Shared;
use crate::task::{Order, QueuePlan};

impl Connection {
    /// Acts on the initiator's next message. Returns whether there was one.
    pub(super) fn read(&mut self, shared: &mut Shared) -> Result<bool, Fault> {
        if let Phase::Preamble = self.phase {
            let Some(bytes) = self.channel.receive_bytes().map_err(on_channel)? else {
                return Ok(false);
            };
            let preamble = Preamble::decode(&bytes).map_err(|error| on_channel(error.into()))?;
            if preamble.is_none_or(|it| it.purpose != Purpose::Channel) {
                return Err(out_of_turn(Role::Initiator));
            }
            self.phase = Phase::Open;
            return Ok(true);
        }
        let Some(call) = self.channel.receive().map_err(on_channel)? else { return Ok(false) };
        self.on_call(call, shared).map(|()| true)
    }

    fn on_call(&mut self, call: Call, shared: &mut Shared) -> Result<(), Fault> {
        let next = match (call, &self.phase, &mut self.attached) {
            (Call::Close, ..) => {
                log::info!("{}: closed", self.id);
                self.fence(shared);
                return Ok(());
            }
            // It crossed our shutdown, which is about to answer it.
            (_, Phase::Drain(_), _) => return Ok(()),
            (Call::Open { volume, io_timeout, access, .. }, Phase::Open, _) => {
                self.io_timeout = limits::io_timeout(io_timeout).map_err(excessive)?;
                Phase::Admission { volume, access, place: shared.fences.present() }
            }
            (Call::Lend { bytes, handle }, Phase::Call, Some(Attached { fabric, bounds, .. })) => {
                let id = limits::next_region(&bounds.region_bytes, bytes).map_err(excessive)?;
                bounds.region_bytes.set(id.index(), Some(bytes));
                let region = self.channel.import_region(bytes, &handle).map_err(on_channel)?;
                let handle = fabric.export_region(region).map_err(on_fabric)?;
                shared.call(self.via, self.id, link::Call::Lend { bytes, handle });
                Phase::TargetLent
            }
            (Call::OpenQueue { depth, address }, Phase::Call, Some(attached)) => {
                limits::next_queue(&(0..self.queues_opened).collect()).map_err(excessive)?;
                self.queues_opened += 1;
                let plan = QueuePlan {
                    channel: self.channel.plan_queue(depth, &address).map_err(on_channel)?,
                    fabric: attached.fabric.plan_queue(depth).map_err(on_fabric)?,
                    depth,
                    bounds: attached.bounds.clone(),
                    io_timeout: self.io_timeout,
                    is_urgent: attached.is_urgent,
                    recorder: self.presence.as_ref().map(|it| Recorder::new(it, depth, shared.now)),
                };
                let task = shared.workers.place(self.id, plan);
                self.queues.insert(task);
                Phase::QueueAddresses(task, depth)
            }
            (Call::Summarize(index), Phase::Call, _) => {
                shared.call(self.via, self.id, link::Call::Summarize(index));
                Phase::TargetSummary
            }
            _ => return Err(out_of_turn(Role::Initiator)),
        };
        self.phase = next;
        self.deadline = Some(shared.now + shared.patience);
        Ok(())
    }

    pub(super) fn try_admission(&mut self, shared: &mut Shared) {
        if let &Phase::Admission { ref volume, access, place } = &self.phase
            && let Some(transport) = shared.uplinks[self.via.0].transport()
            && shared.fences.is_clear_before(place)
        {
            let (tenant, volume, io_timeout) =
                (self.tenant.clone(), volume.clone(), self.io_timeout);
            shared.call(
                self.via,
                self.id,
                link::Call::Open {
                    tenant,
                    volume,
                    transport,
                    io_timeout,
                    access,
                    more: Trailer::NONE,
                },
            );
            self.phase = Phase::TargetOpened(transport);
        }
    }

    pub fn on_answer(&mut self, answer: link::Answer, shared: &mut Shared) {
        let result = match (answer, &self.phase) {
            (link::Answer::Closed, Phase::TargetClosed(_)) => return self.close_queues(shared),
            (link::Answer::Failed(reason, cause), _) => {
                Err(Fault::new(Role::Target, cause.into(), reason.as_str()))
            }
            // It crossed our shutdown or our close.
            (_, Phase::Drain(_) | Phase::TargetClosed(_) | Phase::QueuesClosed) => return,
            (answer, _) => self.pass_on(answer, shared),
        };
        if let Err(fault) = result {
            self.fail(fault, shared);
        }
    }

    /// Turns the target's answer into ours.
    fn pass_on(&mut self, answer: link::Answer, shared: &mut Shared) -> Result<(), Fault> {
        let ours = match (answer, &self.phase) {
            (
                link::Answer::Opened { geometry, invitation, lineage, volume, is_urgent, .. },
                &Phase::TargetOpened(transport),
            ) => {
                if !geometry.is_sound() {
                    let reason = format_args!("has an unsound geometry: {geometry:?}");
                    return Err(Fault::new(
                        Role::Target,
                        zcstore_protocol::control::Cause::Unknown,
                        reason,
                    ));
                }
                let fabric = shared.uplinks[self.via.0]
                    .attach(&mut shared.fabrics, &invitation)
                    .map_err(on_fabric)?;
                self.attached =
                    Some(Attached { fabric, bounds: Bounds::new(geometry, []), is_urgent });
                let meter = shared
                    .meters
                    .as_ref()
                    .map(|it| it.meter(self.tenant.as_str(), volume.as_str()));
                self.presence = meter.map(Presence::new);
                log::info!("{}: opened by {}", self.id, self.channel.peer());
                self.deadline = None;
                Answer::Opened {
                    features: Features::NONE,
                    geometry,
                    transport,
                    lineage,
                    more: Trailer::NONE,
                }
            }
            (link::Answer::Lent, Phase::TargetLent) => {
                self.deadline = None;
                Answer::Lent
            }
            (link::Answer::Summary(summary), Phase::TargetSummary) => {
                self.deadline = None;
                Answer::Summary(summary)
            }
            // The deadline stands until the worker has probed the data path.
            (
                link::Answer::QueueOpened { address },
                Phase::TargetQueueOpened { task, channel_address },
            ) => {
                shared.workers.order(*task, Order::Connect(address));
                Answer::QueueOpened { address: channel_address.clone() }
            }
            _ => return Err(out_of_turn(Role::Target)),
        };
        self.phase = Phase::Call;
        self.channel.send(&ours).map_err(on_channel)
    }
}

fn on_channel(error: Error) -> Fault {
    Broken::channel(error).fault()
}

fn on_fabric(error: Error) -> Fault {
    Broken::fabric(error).fault()
}

fn out_of_turn(role: Role) -> Fault {
    Fault::new(role, zcstore_protocol::control::Cause::Unknown, "sent a message out of turn")
}

fn excessive(excess: limits::Excess) -> Fault {
    Fault::new(
        Role::Initiator,
        zcstore_protocol::control::Cause::Unknown,
        format_args!("asked too much: {excess}"),
    )
}
