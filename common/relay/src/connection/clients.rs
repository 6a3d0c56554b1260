//! Which connections are one client's. A new one supersedes the older ones, and waits until they
//! have let go of the client's memory. Who may write is not decided here, but at the target.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use zcstore_protocol::ConnectionId;
use zcstore_protocol::control::{BootId, Cause, ClientId, Epoch, Fault, Role};

use super::tenant::TenantId;
use crate::upstream::Request;

/// Clones of one machine have the same id and share no memory, so the boot counts too.
type ClientKey = (TenantId, ClientId, BootId);

#[derive(Default)]
pub struct Clients {
    connections: BTreeMap<(ClientKey, Epoch), ConnectionId>,
    owners: BTreeMap<ConnectionId, (ClientKey, Epoch)>,
    /// Those that have yet to be told.
    pub superseded: VecDeque<ConnectionId>,
}

impl Clients {
    /// Adds a connection, unless its client has a newer one.
    pub fn add(
        &mut self,
        id: ConnectionId,
        tenant: TenantId,
        request: &Request,
    ) -> Result<(), Fault> {
        let (client, epoch) =
            ((tenant, request.client.id, request.host.boot), request.client.epoch);
        let others = self.connections.range(all_epochs(client));
        if others.clone().any(|(&(_, other), _)| other >= epoch) {
            return Err(superseded());
        }
        self.superseded.extend(others.map(|(_, &older)| older));
        self.connections.insert((client, epoch), id);
        self.owners.insert(id, (client, epoch));
        Ok(())
    }

    /// Returns whether it was known, so that a successor may have waited for it.
    pub fn remove(&mut self, id: ConnectionId) -> bool {
        self.owners.remove(&id).and_then(|owner| self.connections.remove(&owner)).is_some()
    }

    pub fn has_predecessor(&self, id: ConnectionId) -> bool {
        self.owners.get(&id).is_some_and(|&(client, _)| {
            self.connections.range(all_epochs(client)).any(|(_, &other)| other != id)
        })
    }
}

fn all_epochs(client: ClientKey) -> RangeInclusive<(ClientKey, Epoch)> {
    (client, Epoch(0))..=(client, Epoch(u64::MAX))
}

pub fn superseded() -> Fault {
    Fault::new(Role::Relay, Cause::Superseded, "has a newer connection of the same client")
}
