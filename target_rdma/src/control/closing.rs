//! How a call is refused, and how a connection ends. Whatever ends it, the steps are the same: its
//! queues are fenced, its regions are released, and only then may a successor write.

use zcstore_protocol::control::link::Answer;
use zcstore_protocol::control::{Fault, Role, Text, shown_name};

use super::Target;
use super::state::{ConnectionKey, State};
use crate::queue::Order;

impl Target {
    /// Fails only the present call, if the fault and the connection's features allow that.
    pub(super) fn refuse(&mut self, key: ConnectionKey, fault: Fault) {
        self.meters.events().note_refusal(fault.cause());
        if fault.is_refusal() {
            self.refusals
                .warn(self.now, format_args!("{}: a call was refused: {fault}", self.name_of(key)));
            self.finish_call(key, Answer::Refused(fault));
        } else {
            self.fail(key, &fault);
        }
    }

    /// Turns away a connection that has been attached.
    pub(super) fn refuse_open(&mut self, key: ConnectionKey, fault: &Fault) {
        self.meters.events().note_refusal(fault.cause());
        self.fail(key, fault);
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

    /// Ends the connections whose device has failed.
    pub(super) fn check_attachments(&mut self) {
        let live = self.connections.iter().filter(|(_, it)| !it.state.has_ended());
        let failed: Vec<_> = live
            .filter_map(|(&key, it)| Some((key, it.attachment.as_ref()?.check().err()?)))
            .collect();
        for (key, error) in failed {
            self.fail_and_fence(key, &error.blame(Role::Target, Role::Relay));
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
        self.answer(key, Answer::Failed(reason, fault.cause()));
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
        if connection.state.is_fenced() {
            return;
        }
        connection.state = State::Fencing;
        connection.tables.tasks().for_each(|task| self.workers.order(task, Order::Fence));
        if let Some(volume) = self.volumes.get_mut(&connection.volume()) {
            volume.claims.fence(key);
        }
        self.advance(key);
    }

    /// Nothing of the connection is left.
    pub(super) fn forget(&mut self, key: ConnectionKey) {
        let Some(connection) = self.connections.remove(&key) else { return };
        let (volume, is_closed) = (connection.volume(), connection.is_closed);
        if connection.was_admitted && connection.presence.is_some() {
            let (name, age) = (shown_name(&connection.grant.name), self.now - connection.since);
            log::info!("{connection}: closed volume '{name}' after {age:.1?}");
        }
        if connection.has_served && self.settings.once {
            self.shutdown.request();
        }
        let is_writer = connection.is_writer();
        // It stops counting as a connection before anybody can learn that it has gone.
        drop(connection);
        self.links.get_mut(&key.0).into_iter().for_each(|it| it.connections -= 1);
        let Some(state) = self.volumes.get_mut(&volume) else { return };
        state.claims.remove(key);
        state.connections.remove(&key);
        match &mut state.locking {
            _ if !is_closed => {}
            Some(locking) if is_writer => locking.answer_once_unlocked(key),
            _ => self.answer(key, Answer::Closed),
        }
        self.advance_locking(volume);
        self.advance_claims(volume);
        self.close_if_unused(volume);
    }

    fn name_of(&self, key: ConnectionKey) -> String {
        match (self.connections.get(&key), self.links.get(&key.0)) {
            (Some(connection), _) => connection.to_string(),
            (None, Some(relay)) => {
                format!("a new connection through the relay at {}", relay.link.route().peer)
            }
            (None, None) => "a new connection".into(),
        }
    }
}
