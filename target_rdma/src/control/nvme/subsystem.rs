//! From a subsystem's name to a connection to its volume.

use std::sync::Arc;

use zcstore_admin::Claim;
use zcstore_control::Holdings;
use zcstore_nvme::{Fabric, Namespace, Nqn, Subject, Subsystem};
use zcstore_os::host;
use zcstore_protocol::control::{
    Access, Blob, Cause, Client, Fault, Host, Name, Role, Text, Transport, VolumeId, pool_prefix,
    shown_name,
};
use zcstore_protocol::{Bounds, ConnectionId};
use zcstore_volume::PathId;

use super::HostOrigin;
use super::activation::{Conveyor, Io};
use crate::admission;
use crate::catalog::{Grant, ServedVolume};
use crate::control::connection::{ConnectionKey, Initiator, State};
use crate::control::opening::{Opening, check_usable};
use crate::control::relay_link::LinkId;
use crate::control::{Target, Waiter};

/// The I/O queues that a controller offers for each of the target's workers, and in all.
const QUEUES_PER_WORKER: usize = 4;
const QUEUES: (usize, usize) = (8, 64);

/// A controller's first connection, which it has for as long as it is not active.
const STANDBY: ConnectionId = ConnectionId(0);

/// Names a volume's cache, if its target can lose that and keep the volume.
pub fn cache_name(served: &ServedVolume) -> Option<u32> {
    let lineage = served.volume.identity().lineage;
    (lineage.is_durable && !served.is_multi_target())
        .then(|| u128::from_le_bytes(lineage.cache) as u32)
}

fn transport_of(fabric: Fabric) -> Transport {
    if fabric == Fabric::Tcp { Transport::Tcp } else { Transport::Verbs }
}

fn no_such_subsystem(nqn: &Nqn) -> Fault {
    let reason = format_args!(
        "has no subsystem {nqn} for this host; `nvme discover` lists those that it has, and a volume \
         gets another name when it is replaced or rolled back"
    );
    Fault::new(Role::Target, Cause::NoSuchVolume, reason)
}

impl Target {
    /// Starts to open the volume that an admin queue has asked for.
    pub(in crate::control) fn open_subsystem(&mut self, id: LinkId) -> Result<(), Fault> {
        let Some(caller) = self.nvme.greetings.get(&id).and_then(|greeting| greeting.opener())
        else {
            return Ok(());
        };
        let (origin, nqn) = (caller.origin.clone(), caller.connect.subsystem.clone());
        let Some(Subsystem::Volume(name, volume)) = nqn.subsystem() else {
            return Err(no_such_subsystem(&nqn));
        };
        origin.check(&self.catalog)?;
        let mut grant =
            self.grant_for(&origin, name, volume).ok_or_else(|| no_such_subsystem(&nqn))?.clone();
        check_usable(&self.volumes[&grant.served.key], transport_of(origin.fabric))?;
        if grant.pool.is_some() {
            let pooled =
                (grant.served.key, name.parse::<Name>().map_err(|_| no_such_subsystem(&nqn))?);
            let Some(served) = self.pooled_volume(&pooled) else {
                self.wait_for_pooled(pooled, Waiter::Host(id), origin.to_string());
                return Ok(());
            };
            grant = grant.for_volume(&pooled.1, served.clone());
        }
        match self.volumes[&grant.served.key].location().id {
            Some(present) if present == volume => {
                self.apply_as_host((id, STANDBY), &origin, grant, volume)
            }
            Some(_) => Err(no_such_subsystem(&nqn)),
            None => Err(Fault::new(
                Role::Target,
                Cause::Unavailable,
                "has not reached the volume's storage yet",
            )),
        }
    }

    /// The grant for a volume, or for its pool. Several names can have the same spelling.
    fn grant_for(&self, origin: &HostOrigin, name: &str, volume: VolumeId) -> Option<&Grant> {
        let tenant = self.catalog.tenant(&Text::of(&origin.entry.tenant))?;
        let is_candidate = |grant: &&Grant| match grant.pool {
            Some(_) => {
                pool_prefix(name) == Some(&grant.name)
                    && tenant.grant(&Text::of(name), Access::ReadOnly).is_ok()
            }
            None => Nqn::spelling(&grant.name) == name,
        };
        let candidates = tenant.grants.iter().filter(is_candidate);
        candidates
            .max_by_key(|grant| (grant.served.volume.identity().id == volume, grant.pool.is_some()))
    }

    /// Opens a connection for a controller: its first, or a later one that claims the volume.
    pub(super) fn apply_as_host(
        &mut self,
        key: ConnectionKey,
        origin: &HostOrigin,
        grant: Grant,
        volume: VolumeId,
    ) -> Result<(), Fault> {
        let HostOrigin { nqn, entry, fabric, route, .. } = origin;
        let (tenant, mut geometry) = (Text::of(&entry.tenant), grant.geometry());
        // A host stores data.
        geometry.read_only |= grant.served.volume.is_scratch();
        let path = format!("{:?} {fabric} {} {}", self.nvme.machine, route.local, route.peer.ip());
        let controller = admission::Controller {
            number: key.0.0,
            path: PathId(u128::from_le_bytes(host::digest(&path)) as u32),
            volume,
            cache: cache_name(&grant.served),
            may_write: !geometry.read_only,
        };
        let claim = if key.1 == STANDBY { Claim::ReadOnly } else { Claim::Exclusive };
        let host = Host { name: Text::of(nqn), keeps_id: true, ..Host::default() };
        let (mut connection, applicant) = self.prepare_connection(Opening {
            key,
            client: Client { id: nqn.client(), ..Client::default() },
            initiator: Initiator {
                nvme: Some(origin.clone()),
                ..Initiator::new(tenant, route.peer, host, nqn.client())
            },
            asked_for: Text::of(shown_name(&grant.name)),
            grant,
            claim,
            could_write: controller.may_write,
            // A command names no region, so any buffer is inside.
            bounds: Bounds::new(geometry, [u64::MAX]),
            transport: transport_of(*fabric),
            is_counted: true,
            controller: Some(controller),
        })?;
        if let Some((standby, _)) = self.connections.get(&(key.0, STANDBY)) {
            (connection.number, connection.since) = (standby.number, standby.since);
        }
        let served = connection.volume();
        self.add_connection(
            connection,
            State::Applying(Arc::new(Conveyor::default()), Blob::default()),
        );
        self.tell_admissions(served, admission::Event::Apply(key, applicant));
        Ok(())
    }

    pub(super) fn on_subsystem_opened(&mut self, id: LinkId) -> Result<(), Fault> {
        let Some((connection, _)) = self.connections.get(&(id, STANDBY)) else { return Ok(()) };
        let (served, bounds) = (&connection.grant.served, &connection.bounds);
        let namespace = Namespace {
            id: served.volume.identity().id,
            geometry: bounds.geometry,
            capacity: bounds.capacity.clone(),
        };
        let quota = self.catalog.quota(&connection.initiator.tenant);
        let queues = (QUEUES_PER_WORKER * self.settings.workers.count()).clamp(QUEUES.0, QUEUES.1);
        // A host gives up if it is refused a queue that it was offered.
        let (holder, one) =
            (&connection.initiator.holder, Holdings { queues: 1, ..Holdings::default() });
        let held = self.fair_share.holdings(holder);
        quota.check(holder, held, one)?;
        let queues =
            quota.queues.map_or(queues, |most| queues.min((most - held.queues) as usize)) as u16;
        let io = Io::new(connection.key, namespace.id, connection.could_write);
        self.associate(id, Subject::Volume(namespace, queues), Some(io))
    }
}
