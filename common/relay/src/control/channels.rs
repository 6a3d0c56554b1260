//! Initiators' channels: accepting, reading and closing them.

use zcstore_control::ACCEPT_RETRY;
use zcstore_protocol::ConnectionId;
use zcstore_protocol::control::channel::Answer;
use zcstore_protocol::control::{Cause, Fault, Role};
use zcstore_protocol::limits::MAX_CONNECTIONS;
use zcstore_transport::{Messages, RelayChannel};

use super::{Relay, Source};
use crate::connection::{Connection, DirectQueues, Done, Ending, Event, TenantId};

/// A tenant with this many channel ends still to be closed is not given more descriptors.
const MAX_CLOSING: usize = 4;

impl Relay {
    pub(super) fn accept(&mut self, id: TenantId) {
        let tenant = self.shared.tenants.get_mut(&id).filter(|tenant| tenant.closing < MAX_CLOSING);
        let accepted = tenant.and_then(|tenant| tenant.listener.as_mut()?.accept().transpose());
        let displaced = match accepted {
            None => None,
            Some(Ok(channel)) => {
                self.reactor.revisit(Source::Channel(id));
                self.add_connection(id, channel, None)
            }
            Some(Err(error)) => {
                self.shared.warn(error);
                self.reactor
                    .set_deadline(Source::Channel(id), Some(self.shared.now + ACCEPT_RETRY));
                self.pending.oldest_pending(self.shared.now)
            }
        };
        if let Some(displaced) = displaced {
            let idle = "opened no connection, and others are waiting";
            let fault = Fault::new(Role::Initiator, Cause::TimedOut, idle);
            self.deliver(displaced, Event::End(Ending::Fail(fault)));
        }
    }

    /// Starts a connection of the only tenant, for an initiator in this process.
    pub(crate) fn accept_direct(&mut self, channel: Box<dyn RelayChannel>, queues: DirectQueues) {
        self.add_connection(self.last_tenant, channel, Some(queues));
    }

    /// Starts a connection, and returns the pending one that has to go for it.
    fn add_connection(
        &mut self,
        tenant: TenantId,
        channel: Box<dyn RelayChannel>,
        direct_queues: Option<DirectQueues>,
    ) -> Option<ConnectionId> {
        if self.connections.len() >= MAX_CONNECTIONS {
            let reason = format!("has its limit of {MAX_CONNECTIONS} connections");
            let fault = Fault::new(Role::Relay, Cause::Shortage, reason);
            self.shared.count_refusal(&fault);
            self.close_channel(tenant, channel, &Answer::Ended(fault));
            return None;
        }
        let id = self.next_id;
        self.next_id.0 += 1;
        self.reactor.watch(Source::Connection(id), channel.event());
        let connection = Connection::new(id, tenant, channel, direct_queues, &self.shared);
        self.connections.insert(id, connection);
        self.pending.insert(id, tenant, self.shared.now)
    }

    /// Acts on one message, or else on the connection's deadline.
    pub(super) fn read_channel(&mut self, id: ConnectionId) {
        let connection = self.connections.get_mut(&id);
        let event = connection.and_then(|connection| connection.next_event(self.shared.now));
        if event.is_some() {
            self.reactor.revisit(Source::Connection(id));
        }
        self.deliver(id, event.unwrap_or(Event::Poll));
    }

    /// Drops a connection that has finished, and tells its initiator that its regions are free.
    pub(super) fn forget(&mut self, id: ConnectionId) {
        if let Some(Connection { core, .. }) = self.connections.remove(&id) {
            self.reactor.forget(Source::Connection(id), core.channel.event());
            self.must_poll_waiting |= self.shared.clients.remove(id);
            if core.has_served && self.once {
                self.shutdown.request();
            }
            self.close_channel(core.tenant, core.channel, &Answer::Closed);
        }
    }

    /// A channel may hold descriptors from its initiator, and closing one of those can block.
    fn close_channel(
        &mut self,
        id: TenantId,
        mut channel: Box<dyn RelayChannel>,
        farewell: &Answer,
    ) {
        // It is closed whether or not the initiator hears this.
        let _ = channel.send(farewell);
        self.shared.tenants.entry(id).and_modify(|tenant| tenant.closing += 1);
        self.shared.background.run(id.job_group(), move || {
            drop(channel);
            Done::ChannelClosed(id)
        });
    }

    pub(super) fn on_channel_closed(&mut self, id: TenantId) {
        self.shared.tenants.entry(id).and_modify(|tenant| tenant.closing -= 1);
        self.reactor.revisit(Source::Channel(id));
    }

    /// Returns whether it was listening, as only a relay for other processes is.
    pub(super) fn stop_listening(&mut self) -> bool {
        let mut was_listening = false;
        for (&id, tenant) in &mut self.shared.tenants {
            if let Some(listener) = tenant.listener.take() {
                self.reactor.forget(Source::Channel(id), listener.event());
                was_listening = true;
            }
        }
        was_listening
    }
}
