//! How a connection ends. Whatever ends it, the steps are the same: the target fences it, the
//! workers close its queues, and only then is the initiator's memory let go.

use std::time::Duration;

use zcstore_protocol::ConnectionId;
use zcstore_protocol::control::channel::Answer;
use zcstore_protocol::control::{Cause, Fault, Role, link};
use zcstore_transport::Messages;

use super::Relay;
use super::state::{Connection, Source, State};
use crate::queue::Order;

/// How long requests in flight get to finish when relay or target shuts down.
const DRAIN_TIME: Duration = Duration::from_millis(700);

/// How long a target may take to fence a connection that [may be abandoned](Connection::may_be_abandoned).
pub(super) const ABANDON_TIME: Duration = Duration::from_millis(250);

impl Relay {
    /// Ends a connection once its requests in flight have completed.
    pub(super) fn drain(&mut self, id: ConnectionId, why: &Fault) {
        let Some(connection) = self.connections.get_mut(&id).filter(|it| !it.state.is_ending())
        else {
            return;
        };
        if !connection.tables.has_queues() {
            return self.fail(id, why);
        }
        connection.tables.tasks().for_each(|task| self.workers.order(task, Order::Drain));
        connection.state = State::Draining(why.clone());
        connection.deadline = Some(self.now + DRAIN_TIME);
    }

    /// Ends a connection without the target's acknowledgement.
    pub(super) fn abandon(&mut self, id: ConnectionId, why: &Fault) {
        if let Some(Connection { state: State::Fencing, channel, .. }) =
            self.connections.get_mut(&id)
        {
            // An initiator that is closing must not take `Closed` to mean that it was fenced.
            let _ = channel.send(&Answer::Ended(why.clone()));
        }
        self.fail(id, why);
        self.drop_queues(id);
    }

    /// Ends the connections whose device has failed.
    pub(super) fn check_attachments(&mut self) {
        let connections = self.connections.iter();
        let failed: Vec<_> = connections
            .filter_map(|(&id, it)| Some((id, it.attachment.as_ref()?.check().err()?)))
            .collect();
        for (id, error) in failed {
            self.fail(id, &super::state::on_fabric(error));
            self.advance(id);
        }
    }

    pub(super) fn fail(&mut self, id: ConnectionId, fault: &Fault) {
        let Some(connection) = self.connections.get_mut(&id).filter(|it| !it.state.has_ended())
        else {
            return;
        };
        if connection.state.is_handshake() {
            self.refusals.warn(self.now, format_args!("{}: refused: {fault}", connection.peer()));
        } else {
            log::warn!("{id}: ended: {fault}");
        }
        // An initiator that has gone needs no explanation.
        let _ = connection.channel.send(&Answer::Ended(fault.clone()));
        if let (Role::Target, Cause::TimedOut | Cause::Unreachable, Some(uplink)) =
            (fault.role, fault.cause(), self.uplinks.get_mut(&connection.uplink))
            && connection.state.is_known_to_target()
        {
            uplink.suspect_until = Some(self.now + self.settings.control_timeout);
        }
        let is_unopened = connection.attachment.is_none();
        if is_unopened && fault.cause() != Cause::Disconnected {
            self.count_refusal(fault);
        }
        self.fence(id);
    }

    pub(super) fn fence(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.get(&id) else { return };
        if !connection.state.is_known_to_target() {
            return self.drop_queues(id);
        }
        connection.tables.tasks().for_each(|task| self.workers.order(task, Order::Halt));
        let time = if connection.may_be_abandoned() { ABANDON_TIME } else { self.step_timeout() };
        self.begin_step_within(id, State::Fencing, time);
        self.call_target(id, link::Call::Close);
    }

    /// The target has let go, or never will.
    pub(super) fn drop_queues(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        if let State::DroppingQueues | State::Releasing = connection.state {
            return;
        }
        connection.tables.tasks().for_each(|task| self.workers.order(task, Order::Close));
        (connection.state, connection.deadline) = (State::DroppingQueues, None);
        self.pending.remove(id);
        self.waiting.remove(&id);
    }

    /// Lets go of a connection's regions once nothing of the relay uses them.
    pub(super) fn release_if_idle(&mut self, id: ConnectionId) {
        let Some(Connection {
            state: state @ State::DroppingQueues,
            tables,
            attachment,
            has_job: false,
            ..
        }) = self.connections.get_mut(&id).filter(|it| !it.tables.has_queues())
        else {
            return;
        };
        *state = State::Releasing;
        match (std::mem::take(tables), attachment.take()) {
            (_, None) => self.forget(id),
            held => self.release(id, held),
        }
    }

    /// Tells the initiator that its regions are free.
    pub(super) fn forget(&mut self, id: ConnectionId) {
        let Some(Connection { tenant, mut channel, request, has_served, .. }) =
            self.connections.remove(&id)
        else {
            return;
        };
        self.reactor.forget(Source::Connection(id), channel.event());
        if let Some(client) = request.map(|request| (request.client.id, request.host.boot)) {
            self.must_review_waiting |= self.clients.remove(&(tenant, client, id));
        }
        if has_served && self.settings.once {
            self.shutdown.request();
        }
        // An initiator that has gone needs no answer.
        let _ = channel.send(&Answer::Closed);
        self.close_channel(tenant, channel);
    }
}
