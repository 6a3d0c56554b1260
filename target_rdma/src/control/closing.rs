//! How a call is refused, and how a connection ends. Whatever ends it, the steps are the same: its
//! queues are fenced, its regions are released, and only then may a successor write.

use zcstore_protocol::control::link::Answer;
use zcstore_protocol::control::{Fault, Features, Role, Text};

use super::Target;
use super::state::{ConnectionKey, State};
use crate::queue::Order;

impl Target {
    /// Fails only the present call, if the fault and the connection's features allow that.
    pub(super) fn refuse(&mut self, key: ConnectionKey, fault: Fault) {
        let is_live =
            self.connections.get(&key).is_some_and(|it| it.features.contains(Features::LIVE));
        if is_live && fault.is_refusal() {
            self.refusals
                .warn(self.now, format_args!("{}: a call was refused: {fault}", self.name_of(key)));
            self.finish_call(key, Answer::Refused(fault));
        } else {
            self.fail(key, &fault);
        }
    }

    /// Ends a connection that its relay will close.
    pub(super) fn fail(&mut self, key: ConnectionKey, fault: &Fault) {
        let Some(connection) = self.connections.get_mut(&key).filter(|it| !it.state.has_ended())
        else {
            return;
        };
        connection.state = State::Failed;
        let has_queues = connection.tables.has_queues();
        self.report_failure(key, fault);
        if !has_queues {
            self.fence(key);
        }
    }

    /// Ends a connection without waiting for its relay, which may be frozen or cut off.
    pub(super) fn fail_and_fence(&mut self, key: ConnectionKey, fault: &Fault) {
        self.fail(key, fault);
        self.fence(key);
    }

    pub(super) fn report_failure(&mut self, key: ConnectionKey, fault: &Fault) {
        let reason = match fault.role {
            Role::Target => fault.reason.clone(),
            _ => Text::of(format_args!("reports that {fault}")),
        };
        self.refusals
            .warn(self.now, format_args!("{} failed: the target {reason}", self.name_of(key)));
        self.answer(key, Answer::Failed(reason, fault.cause().into()));
    }

    /// Acts on the relay's `Close`.
    pub(super) fn close(&mut self, key: ConnectionKey) {
        let Some(connection) = self.connections.get_mut(&key) else {
            return self.answer(key, Answer::Closed);
        };
        connection.is_closed = true;
        self.fence(key);
    }

    /// Has a connection start nothing more.
    pub(super) fn fence(&mut self, key: ConnectionKey) {
        let Some(connection) = self.connections.get_mut(&key) else { return };
        if let State::Fencing | State::Releasing = connection.state {
            return;
        }
        connection.state = State::Fencing;
        connection.tables.tasks().for_each(|task| self.workers.order(task, Order::Fence));
        if let Some(claims) = self.claims.get_mut(&connection.access.volume_name) {
            claims.fence(key);
        }
        self.advance(key);
    }

    /// Nothing of the connection is left.
    pub(super) fn forget(&mut self, key: ConnectionKey) {
        let Some(connection) = self.connections.remove(&key) else { return };
        let (volume, is_closed) = (connection.access.volume_name.clone(), connection.is_closed);
        if connection.has_served && self.settings.once {
            self.shutdown.request();
        }
        // It stops counting as a connection before anybody can learn that it has gone.
        drop(connection);
        self.links.get_mut(&key.0).into_iter().for_each(|it| it.connections -= 1);
        if is_closed {
            self.answer(key, Answer::Closed);
        }
        self.claims.get_mut(&volume).into_iter().for_each(|it| it.remove(key));
        self.advance_claims(&volume);
    }

    fn name_of(&self, (link, id): ConnectionKey) -> String {
        let relay = self.links.get(&link).map(|it| format!("relay {}: ", it.link.route().peer));
        format!("{}{id}", relay.unwrap_or_default())
    }
}
