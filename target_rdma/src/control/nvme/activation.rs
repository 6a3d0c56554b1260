//! A controller's I/O queues. Each waits on the control thread until it has a command. The first
//! command makes its controller the host's active one, and only then do workers get the queues.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use zcstore_control::{Charge, Footprint};
use zcstore_nvme::{Connect, Exchange, IoQueue, Proof};
use zcstore_os::Memory;
use zcstore_protocol::control::{Blob, Cause, Fault, Role, VolumeId};
use zcstore_protocol::{ConnectionId, Depth};
use zcstore_transport::{Endpoint, Error, FabricRegion, Plan, TargetAttachment, TargetQueue};

use super::HostOrigin;
use super::association::Association;
use crate::control::connection::{ConnectionKey, Event, blame};
use crate::control::relay_link::LinkId;
use crate::control::{Source, Target};

/// How long a host may take to answer a new active controller, and how long that waits for a lock
/// which another target is just taking.
const PATIENCE: Duration = Duration::from_secs(5);
const LOCK_RETRY: Duration = Duration::from_millis(100);

/// What a controller has if it is for a volume.
pub struct Io {
    /// The connection that it has been admitted on.
    pub key: ConnectionKey,
    pub phase: Phase,
    volume: VolumeId,
    attempts: u64,
    proof: Proof,
    /// Since when its host's answer has been awaited.
    asked: Option<Instant>,
    waiting: BTreeMap<u16, Waiting>,
    /// By number, each queue that may still be somewhere.
    leases: BTreeMap<u16, Weak<()>>,
}

pub enum Phase {
    Standby,
    /// It has applied for the claim since this time. With a time to retry, it has been refused for now.
    Activating {
        since: Instant,
        retry: Option<Instant>,
    },
    /// Its connection takes one queue at a time.
    Active {
        is_calling: bool,
    },
    /// So many connections have yet to close.
    Stopping(usize),
}

struct Waiting {
    queue: IoQueue,
    is_wanted: bool,
    /// So that a host learns of a shortage when it connects.
    _charge: Charge,
}

impl Io {
    pub fn new(key: ConnectionKey, volume: VolumeId, may_write: bool) -> Self {
        let (proof, asked, waiting, leases): (Proof, _, _, _) = Default::default();
        let phase = if may_write { Phase::Standby } else { Phase::Active { is_calling: false } };
        if !may_write {
            proof.give();
        }
        Self { key, phase, volume, attempts: 0, proof, asked, waiting, leases }
    }
}

/// Takes one queue to a worker. A host has no regions, so its connection has one that is empty.
#[derive(Default)]
pub struct Conveyor {
    queue: Mutex<Option<IoQueue>>,
    is_in_place: bool,
}

impl TargetAttachment for Conveyor {
    fn import_region(&self, _: u64, _: &Blob) -> Result<FabricRegion, Error> {
        Err(Error::local("has no regions on NVMe"))
    }

    fn plan_queue(
        &self,
        _: Depth,
        _: &Blob,
        local: Option<Memory>,
    ) -> Result<Plan<dyn TargetQueue>, Error> {
        let queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner).take();
        let (mut queue, local) =
            queue.zip(local).ok_or_else(|| Error::local("has no queue to plan"))?;
        queue.set_memory(local, self.is_in_place)?;
        Ok(Box::new(|| Ok(Box::new(queue))))
    }
}

impl Target {
    fn association_of(&self, controller: u16) -> Result<(&Association, &Io), Fault> {
        let association =
            self.nvme.by_controller.get(&controller).map(|id| &self.nvme.associations[id]);
        association
            .and_then(|association| Some((association, association.io.as_ref()?)))
            .ok_or_else(no_such_controller)
    }

    fn io_of(&mut self, id: LinkId) -> Option<&mut Io> {
        self.nvme.associations.get_mut(&id)?.io.as_mut()
    }

    /// Whether an I/O queue can join its controller now. An earlier one with its number has to have
    /// gone, since the host may send the same commands on both.
    pub(super) fn has_place_for(
        &self,
        origin: &HostOrigin,
        connect: &Connect,
    ) -> Result<bool, Fault> {
        let (association, io) = self.association_of(connect.controller)?;
        let is_its_own =
            association.origin.fabric == origin.fabric && association.origin.entry == origin.entry;
        association
            .controller
            .namespace_for(connect)
            .filter(|_| is_its_own)
            .ok_or_else(no_such_controller)?;
        Ok(io.leases.get(&connect.queue).is_none_or(|lease| lease.strong_count() == 0))
    }

    pub(super) fn charge_for_queue(&self, connect: &Connect) -> Result<Charge, Fault> {
        let (_, io) = self.association_of(connect.controller)?;
        let (connection, _) =
            self.connections_of(io.key.0).next().ok_or_else(no_such_controller)?;
        self.charge(
            &connection.initiator,
            Footprint::queue(connect.depth(), 0, connection.transport),
        )
    }

    pub(super) fn add_io_queue(&mut self, exchange: Exchange, connect: &Connect, _charge: Charge) {
        let Some(&id) = self.nvme.by_controller.get(&connect.controller) else { return };
        if let Some(Association { controller, io: Some(io), .. }) =
            self.nvme.associations.get_mut(&id)
            && let Some(namespace) = controller.namespace_for(connect)
        {
            let lease = Arc::new(());
            io.leases.insert(connect.queue, Arc::downgrade(&lease));
            let queue = IoQueue::new(exchange, connect, namespace, io.proof.clone(), lease);
            self.reactor.watch(Source::NvmeQueue(id, connect.queue), queue.event());
            io.waiting.insert(connect.queue, Waiting { queue, is_wanted: false, _charge });
        }
    }

    pub(in crate::control) fn visit_waiting_queue(&mut self, id: LinkId, number: u16) {
        let Some(waiting) = self.io_of(id).and_then(|io| io.waiting.get_mut(&number)) else {
            return;
        };
        match waiting.queue.peek() {
            Ok((is_wanted, is_asleep)) => {
                waiting.is_wanted = is_wanted;
                if !is_asleep {
                    self.reactor.revisit(Source::NvmeQueue(id, number));
                }
                self.serve_waiting_queues(id);
            }
            // A host closes its I/O queues before it shuts its controller down.
            Err(Error::Closed) => drop(self.take_waiting_queue(id, number)),
            Err(error) => self.end_association(id, Some(blame(error))),
        }
    }

    /// Does whatever brings the queues that have commands closer to a worker.
    pub(super) fn serve_waiting_queues(&mut self, id: LinkId) {
        let now = self.now;
        let Some(io) = self.io_of(id) else { return };
        let Some((&number, _)) = io.waiting.iter().find(|(_, waiting)| waiting.is_wanted) else {
            return;
        };
        match io.phase {
            Phase::Standby => self.activate(id, now),
            Phase::Activating { since, retry: Some(time) } if now >= time => {
                self.activate(id, since)
            }
            Phase::Active { is_calling: false } => {
                io.phase = Phase::Active { is_calling: true };
                let key = io.key;
                if let Some(queue) = self.take_waiting_queue(id, number)
                    && let Some((connection, _)) = self.connections.get(&key)
                {
                    let (depth, is_in_place) =
                        (queue.depth(), connection.grant.served.volume.pages().is_some());
                    let conveyor = Arc::new(Conveyor { queue: Some(queue).into(), is_in_place });
                    self.events.push_back((key, Event::HostQueue(depth, conveyor)));
                }
            }
            _ => {}
        }
    }

    fn activate(&mut self, id: LinkId, since: Instant) {
        let Some(Association { origin, io: Some(io), .. }) = self.nvme.associations.get_mut(&id)
        else {
            return;
        };
        // Whatever has ended its connection is about to end it.
        let Some((standby, _)) =
            self.connections.get(&io.key).filter(|(_, state)| !state.has_ended())
        else {
            return;
        };
        (io.attempts, io.phase) = (io.attempts + 1, Phase::Activating { since, retry: None });
        let (key, origin, volume) = ((id, ConnectionId(io.attempts)), origin.clone(), io.volume);
        if let Err(fault) = self.apply_as_host(key, &origin, standby.grant.clone(), volume) {
            self.end_association(id, Some(fault));
        }
    }

    pub(super) fn on_activated(&mut self, key: ConnectionKey) {
        let Some(Association { origin, controller, io: Some(io), .. }) =
            self.nvme.associations.get_mut(&key.0)
        else {
            return;
        };
        let Some((connection, _)) = self.connections.get(&key) else { return };
        if self.volumes[&connection.volume()].admissions.has_been_alone(key, origin.nqn.client()) {
            io.proof.give();
        }
        (io.key, io.phase) = (key, Phase::Active { is_calling: false });
        controller.note_active();
        // No connection of its own was open to be told.
        if connection.bounds.present_geometry() != connection.bounds.geometry {
            controller.note_change();
        }
        self.serve_waiting_queues(key.0);
    }

    pub(super) fn on_not_activated(&mut self, id: LinkId, cause: Cause) {
        let Some(io) =
            self.nvme.associations.get_mut(&id).and_then(|association| association.io.as_mut())
        else {
            return;
        };
        let stands_by = self.connections.get(&io.key).is_some_and(|(_, state)| !state.has_ended());
        match (cause, &mut io.phase) {
            (Cause::Locked, Phase::Activating { since, retry })
                if stands_by && self.now - *since < PATIENCE =>
            {
                let time = *retry.insert(self.now + LOCK_RETRY);
                for &number in io.waiting.keys() {
                    self.reactor.set_deadline(Source::NvmeQueue(id, number), Some(time));
                }
            }
            (Cause::Superseded, _) if stands_by => {
                io.phase = Phase::Standby;
                for (&number, waiting) in &mut io.waiting {
                    waiting.is_wanted = false;
                    waiting.queue.turn_away();
                    self.reactor.revisit(Source::NvmeQueue(id, number));
                }
            }
            _ => self.end_association(id, None),
        }
    }

    /// Ends the controllers whose hosts have not answered them. It is called once a second.
    pub(in crate::control) fn check_proofs(&mut self) {
        let mut silent = Vec::new();
        for (&id, association) in &mut self.nvme.associations {
            if let Some(io) = association.io.as_mut().filter(|io| io.proof.is_awaited())
                && self.now - *io.asked.get_or_insert(self.now) >= PATIENCE
            {
                silent.push(id);
            }
        }
        for id in silent {
            let why =
                "did not repeat a write when asked to, so it seems to have given this path up";
            self.end_association(id, Some(Fault::new(Role::Relay, Cause::TimedOut, why)));
        }
    }

    fn take_waiting_queue(&mut self, id: LinkId, number: u16) -> Option<IoQueue> {
        let Waiting { queue, .. } = self.io_of(id)?.waiting.remove(&number)?;
        self.reactor.forget(Source::NvmeQueue(id, number), queue.event());
        Some(queue)
    }

    pub(super) fn drop_waiting_queues(&mut self, id: LinkId) {
        while let Some(&number) = self.io_of(id).and_then(|io| io.waiting.keys().next()) {
            self.take_waiting_queue(id, number);
        }
    }
}

fn no_such_controller() -> Fault {
    Fault::new(
        Role::Relay,
        Cause::Disconnected,
        "asked for an I/O queue that no controller of its own has",
    )
}
