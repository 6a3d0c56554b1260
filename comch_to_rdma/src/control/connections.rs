//! What an administrator can learn of connections.

use zcstore_admin::{Claim, ConnectionInfo, ConnectionNumber};
use zcstore_metrics::OpenConnection;
use zcstore_protocol::ConnectionId;
use zcstore_protocol::control::{Access, shown_name};

use super::Relay;
use super::state::Connection;

impl Relay {
    /// Those that the target has given a volume, oldest first.
    pub(crate) fn connections(&self) -> Vec<ConnectionInfo> {
        self.connections.iter().filter_map(|(&id, it)| self.describe(id, it)).collect()
    }

    fn describe(&self, id: ConnectionId, connection: &Connection) -> Option<ConnectionInfo> {
        let Connection { state, channel, tables, .. } = connection;
        let (volume, process) = (connection.volume.as_ref()?, channel.process());
        let claim = match connection.request.as_ref()?.access {
            access if access.is_observer() => return None,
            _ if volume.bounds.geometry.read_only => Claim::ReadOnly,
            Access::Exclusive(_) => Claim::Exclusive,
            _ => Claim::Shared,
        };
        Some(ConnectionInfo {
            id: ConnectionNumber(id.0),
            state: if state.is_ending() { "closing" } else { "open" }.into(),
            tenant: shown_name(self.tenants[&connection.tenant].name.as_str()).into(),
            volume: shown_name(volume.name.as_str()).into(),
            host: connection
                .request
                .as_ref()
                .map(|request| request.host.name.to_string())
                .filter(|name| !name.is_empty()),
            relay: None,
            process: process.map(|it| it.id),
            user: process.map(|it| it.user),
            fabric: volume.transport.to_string(),
            claim,
            age_seconds: (self.now - connection.since).as_secs_f64(),
            queues: tables.tasks().count() as u64,
            lent_bytes: tables.lent_bytes(),
            in_flight: volume.presence.as_ref().map(OpenConnection::in_flight),
        })
    }
}
