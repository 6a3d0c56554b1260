//! One connection's regions and queues, which relay and target keep in the same way.

use std::collections::BTreeSet;

use zcstore_protocol::control::{Cause, Fault, Role};
use zcstore_protocol::{IdTable, QueueId, RegionId, limits};
use zcstore_transport::FabricRegion;
use zcstore_worker::TaskId;

use crate::{Charge, RegionChange};

/// A region that has been lent. Dropping it may block.
pub struct Region {
    /// Its size.
    pub bytes: u64,
    /// What the fabric has made of it.
    pub handle: FabricRegion,
    /// Its part of the tenant's share.
    pub charge: Charge,
}

/// The regions and the queues, by their ids.
#[derive(Default)]
pub struct ConnectionTables {
    regions: IdTable<Region>,
    queues: IdTable<(TaskId, Charge)>,
    /// The queues that have yet to confirm the last [`RegionChange`].
    unconfirmed: BTreeSet<TaskId>,
}

impl ConnectionTables {
    /// Refuses a region that is beyond the protocol's limits. `caller` is who asks.
    pub fn check_region(&self, bytes: u64, caller: Role) -> Result<(), Fault> {
        limits::next_region(&self.regions, bytes).map(drop).map_err(|it| it.blame(caller))
    }

    /// Adds a region that has been checked, and returns the order for the queues.
    pub fn add_region(&mut self, region: Region) -> RegionChange {
        let id = RegionId(self.regions.next_index() as u16);
        let change = RegionChange::Add(id, region.bytes, region.handle.clone());
        self.regions.set(id.index(), Some(region));
        change
    }

    /// The order that takes a region away from the queues, if there is such a region.
    pub fn plan_removal(&self, id: RegionId, caller: Role) -> Result<RegionChange, Fault> {
        let unknown = || no_such("region", id.0, caller);
        self.regions.get(id.index()).map(|_| RegionChange::Remove(id)).ok_or_else(unknown)
    }

    /// Frees a region's id.
    pub fn remove_region(&mut self, id: RegionId) -> Option<Region> {
        self.regions.set(id.index(), None)
    }

    /// Whether this server can reach any memory that the initiator has borrowed.
    pub fn has_borrowed_memory(&self) -> bool {
        self.regions.iter().any(|(_, it)| it.handle.is_borrowed())
    }

    /// The orders that give a new queue every region.
    pub fn all_regions(&self) -> Vec<RegionChange> {
        let add = |(index, it): (usize, &Region)| {
            RegionChange::Add(RegionId(index as u16), it.bytes, it.handle.clone())
        };
        self.regions.iter().map(add).collect()
    }

    /// Refuses a queue that is beyond the protocol's limits.
    pub fn check_queue(&self, caller: Role) -> Result<(), Fault> {
        limits::next_queue(&self.queues).map(drop).map_err(|it| it.blame(caller))
    }

    /// Adds a queue that has been checked.
    pub fn add_queue(&mut self, task: TaskId, charge: Charge) {
        self.queues.set(self.queues.next_index(), Some((task, charge)));
    }

    /// The task of a queue, if there is such a queue.
    pub fn task(&self, id: QueueId, caller: Role) -> Result<TaskId, Fault> {
        self.queues.get(id.index()).map(|it| it.0).ok_or_else(|| no_such("queue", id.0, caller))
    }

    /// The task of every queue.
    pub fn tasks(&self) -> impl Iterator<Item = TaskId> {
        self.queues.iter().map(|(_, it)| it.0)
    }

    /// Frees the id of a queue whose task has gone.
    pub fn remove_queue(&mut self, task: TaskId) {
        let found = self.queues.iter().find(|(_, queue)| queue.0 == task);
        if let Some((index, _)) = found {
            self.queues.set(index, None);
        }
        self.confirm(task);
    }

    /// The size of all its regions together.
    pub fn lent_bytes(&self) -> u64 {
        self.regions.iter().map(|(_, it)| it.bytes).sum()
    }

    /// Whether any task is left.
    pub fn has_queues(&self) -> bool {
        !self.queues.is_empty()
    }

    /// Has `order` send a change to every queue, and awaits their confirmations.
    pub fn broadcast(&mut self, change: &RegionChange, order: impl Fn(TaskId, RegionChange)) {
        self.unconfirmed = self.tasks().collect();
        self.unconfirmed.iter().for_each(|&task| order(task, change.clone()));
    }

    /// A queue has made the change.
    pub fn confirm(&mut self, task: TaskId) {
        self.unconfirmed.remove(&task);
    }

    /// Whether every queue has.
    pub fn is_confirmed(&self) -> bool {
        self.unconfirmed.is_empty()
    }
}

fn no_such(kind: &str, id: u16, caller: Role) -> Fault {
    Fault::new(caller, Cause::Invalid, format_args!("named {kind} {id}, which does not exist"))
}
