//! What takes a call from one state to the next: the target's answers, the workers' reports and
//! the results of background jobs.

use zcstore_control::RegionChange;
use zcstore_protocol::control::channel::Answer;
use zcstore_protocol::control::{Cause, Fault, Notice, Role, link};
use zcstore_protocol::{ConnectionId, RegionId};
use zcstore_worker::{TaskEvent, TaskId};

use super::Relay;
use super::state::{Connection, Outcome, Source, State};
use crate::queue::{Order, Report};

impl Relay {
    pub(super) fn on_answer(&mut self, id: ConnectionId, answer: link::Answer) {
        if let link::Answer::Refused(fault) = &answer {
            self.count_refusal(fault);
        }
        self.take_answer(id, answer).unwrap_or_else(|fault| self.fail(id, &fault));
        self.advance(id);
    }

    fn take_answer(&mut self, id: ConnectionId, answer: link::Answer) -> Result<(), Fault> {
        let Some(connection) = self.connections.get_mut(&id) else { return Ok(()) };
        let Connection { state, tables, .. } = connection;
        match (answer, &*state) {
            (link::Answer::Closed, State::Fencing) => self.drop_queues(id),
            // They are from a target that has refused it.
            (link::Answer::Closed | link::Answer::Failed(..), State::Waiting) => {}
            (link::Answer::Failed(reason, cause), _) => {
                if self.try_another_path(id, cause, &reason) {
                    return Ok(());
                }
                return Err(Fault::new(Role::Target, cause, reason.as_str()));
            }
            // It crossed our shutdown or our close.
            (_, state) if state.is_ending() => {}
            (link::Answer::Urgency(is_urgent), _) => {
                let volume =
                    connection.volume.as_mut().ok_or_else(|| Fault::out_of_turn(Role::Target))?;
                volume.is_urgent = is_urgent;
                tables
                    .tasks()
                    .for_each(|task| self.workers.order(task, Order::SetUrgent(is_urgent)));
            }
            (link::Answer::Notice(notice), _) => return self.on_notice(id, notice),
            (opened, State::Opening(_)) => return self.on_opened(id, opened),
            (link::Answer::Summary(it), State::Summarizing) => {
                self.finish_call(id, &Answer::Summary(it))
            }

            (link::Answer::Released, State::ReleasingClaim) => {
                self.finish_call(id, &Answer::Released)
            }
            (link::Answer::Refused(fault), State::ReleasingClaim) => {
                self.finish_call(id, &Answer::Refused(fault))
            }
            (link::Answer::Allocation(it), State::Mapping) => {
                self.finish_call(id, &Answer::Allocation(it))
            }
            (link::Answer::Lent, State::Lending(addition)) => {
                tables.broadcast(addition, |task, it| {
                    self.workers.order(task, Order::ChangeRegion(it))
                });
                *state = State::AddingRegion;
            }
            (link::Answer::Refused(fault), &State::Lending(RegionChange::Add(region, ..))) => {
                self.discard_region(id, region, Answer::Refused(fault))
            }
            (link::Answer::Reclaimed, &State::Reclaiming(region)) => {
                self.discard_region(id, region, Answer::Reclaimed)
            }

            (link::Answer::QueueOpened { address }, State::Connecting(task, ours)) => {
                self.workers.order(*task, Order::Connect(address));
                let opened = Answer::QueueOpened { address: ours.clone() };
                self.finish_call(id, &opened);
            }
            (link::Answer::Refused(fault), &State::Connecting(task, _)) => {
                self.drop_queue(id, task, Answer::Refused(fault))
            }
            (link::Answer::QueueClosed, &State::ClosingQueue(task)) => {
                self.drop_queue(id, task, Answer::QueueClosed)
            }
            _ => return Err(Fault::out_of_turn(Role::Target)),
        }
        Ok(())
    }

    fn on_notice(&mut self, id: ConnectionId, notice: Notice) -> Result<(), Fault> {
        let connection = self.connections.get_mut(&id);
        let Some(Connection { state, volume: Some(volume), .. }) = connection else {
            return Err(Fault::out_of_turn(Role::Target));
        };
        let Notice::Grown(bytes) = notice;
        if !bytes.is_multiple_of(volume.bounds.geometry.io_alignment.into()) {
            let reason = format_args!("has grown its volume to {bytes} bytes, which is misaligned");
            return Err(Fault::new(Role::Target, Cause::Protocol, reason));
        }
        volume.bounds.capacity.grow(bytes);
        match state {
            State::Attaching(opened) => {
                if let Answer::Opened { geometry, .. } = &mut **opened {
                    *geometry = volume.bounds.present_geometry();
                }
            }
            _ => self.tell(id, &Answer::Notice(notice)),
        }
        Ok(())
    }

    fn discard_region(&mut self, id: ConnectionId, region: RegionId, answer: Answer) {
        let Some(Connection { state, tables, .. }) = self.connections.get_mut(&id) else { return };
        *state = State::Discarding(answer.into());
        let region = tables.remove_region(region);
        self.release(id, region);
    }

    fn drop_queue(&mut self, id: ConnectionId, task: TaskId, answer: Answer) {
        self.workers.order(task, Order::Close);
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.state = State::DroppingQueue(task, answer.into());
        }
    }

    pub(super) fn on_job_done(&mut self, id: ConnectionId, outcome: Outcome) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.has_job = false;
        match outcome {
            Outcome::Released if matches!(connection.state, State::Releasing) => {
                return self.forget(id);
            }
            Outcome::Released if connection.state.is_ending() => {}
            unwanted if connection.state.is_ending() => self.release(id, unwanted),
            Outcome::Released => self.send_kept_answer(id),
            Outcome::Attached(Ok(attachment)) => {
                connection.attachment = Some(attachment);
                log::info!("{id}: opened by {}", connection.peer());
                self.send_kept_answer(id);
            }
            Outcome::Attached(Err(fault)) => self.fail(id, &fault),
            Outcome::Exported(Ok((region, handle))) => {
                let lend = link::Call::Lend { bytes: region.bytes, handle };
                connection.state = State::Lending(connection.tables.add_region(region));
                self.call_target(id, lend);
            }
            Outcome::Planned(Ok((mut plan, charge))) => {
                plan.is_urgent = connection.volume.as_ref().is_some_and(|it| it.is_urgent);
                let (depth, task) = (plan.depth, self.workers.place(id, *plan));
                connection.tables.add_queue(task, charge);
                (connection.state, connection.has_served) = (State::Addressing(task, depth), true);
            }
            Outcome::Exported(Err(fault)) | Outcome::Planned(Err(fault)) => {
                match self.refusal(id, fault) {
                    Ok(answer) => self.finish_call(id, &answer),
                    Err(fault) => self.fail(id, &fault),
                }
            }
        }
        self.advance(id);
    }

    pub(super) fn on_task_event(
        &mut self,
        id: ConnectionId,
        task: TaskId,
        event: TaskEvent<Report>,
    ) {
        let Some(Connection { state, deadline, tables, forwarding, .. }) =
            self.connections.get_mut(&id)
        else {
            return;
        };
        let is_dropped =
            matches!(state, State::ClosingQueue(it) | State::DroppingQueue(it, _) if *it == task);
        match (event, &*state) {
            (TaskEvent::Gone, _) => {
                tables.remove_queue(task);
                forwarding.remove(&task);
                if is_dropped {
                    self.send_kept_answer(id);
                }
            }
            (TaskEvent::Report(_), _) if is_dropped => {}
            (TaskEvent::Report(Report::Failed(fault)), &State::Addressing(new, _))
                if new == task =>
            {
                match self.refusal(id, fault) {
                    Ok(answer) => self.drop_queue(id, task, answer),
                    Err(fault) => self.fail(id, &fault),
                }
            }
            (TaskEvent::Report(Report::Failed(fault)), _) => self.fail(id, &fault),
            (
                TaskEvent::Report(Report::Addresses { channel, fabric }),
                &State::Addressing(new, depth),
            ) if new == task => {
                *state = State::Connecting(task, channel);
                self.call_target(id, link::Call::OpenQueue { depth, address: fabric });
            }
            (TaskEvent::Report(Report::Addresses { .. }), _) => {}
            (TaskEvent::Report(Report::Open), _) => {
                deadline.take_if(|_| matches!(state, State::Ready));
                forwarding.insert(task);
            }
            (TaskEvent::Report(Report::RegionChanged), _) => tables.confirm(task),
            (TaskEvent::Report(Report::Drained), _) => _ = forwarding.remove(&task),
        }
        self.advance(id);
    }

    fn send_kept_answer(&mut self, id: ConnectionId) {
        if let Some(
            State::Attaching(answer) | State::Discarding(answer) | State::DroppingQueue(_, answer),
        ) = self.connections.get(&id).map(|it| &it.state)
        {
            self.finish_call(id, &answer.clone());
        }
    }

    /// Call after every event of a connection. It leaves a state whose queues have all done their
    /// part, and sets the connection's timer.
    pub(super) fn advance(&mut self, id: ConnectionId) {
        let Some(Connection { state, tables, forwarding, .. }) = self.connections.get_mut(&id)
        else {
            return;
        };
        match *state {
            State::AddingRegion if tables.is_confirmed() => self.finish_call(id, &Answer::Lent),
            State::RemovingRegion(region) if tables.is_confirmed() => {
                *state = State::Reclaiming(region);
                self.call_target(id, link::Call::Reclaim(region));
            }
            State::Draining(ref why) if forwarding.is_empty() => {
                let why = why.clone();
                self.fail(id, &why);
            }
            _ => {}
        }
        self.release_if_idle(id);
        let deadline = self
            .connections
            .get(&id)
            .and_then(|it| it.deadline.into_iter().chain(it.locate_by).min());
        self.reactor.set_deadline(Source::Connection(id), deadline);
    }
}
