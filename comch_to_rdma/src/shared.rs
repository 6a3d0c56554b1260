//! The parts of the relay that connections share.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use zcstore_metrics::Registry;
use zcstore_protocol::ConnectionId;
use zcstore_protocol::control::link::Call;
use zcstore_transport::RelayFabric;
use zcstore_worker::{Pool, Throttle};

use crate::fences::Fences;
use crate::task::RelayTask;
use crate::uplink::{Uplink, UplinkId};

pub struct Shared {
    /// First, so that workers end before what their queues use is dropped.
    pub workers: Pool<RelayTask, ConnectionId>,
    pub uplinks: Vec<Uplink>,
    /// Those that could not send a call.
    pub broken_uplinks: BTreeSet<UplinkId>,
    pub fabrics: Vec<Box<dyn RelayFabric>>,
    pub fences: Fences,
    pub meters: Option<Registry>,
    pub refusals: Throttle,
    /// How long a step of set-up may take.
    pub patience: Duration,
    pub now: Instant,
}

impl Shared {
    pub fn call(&mut self, via: UplinkId, id: ConnectionId, call: Call) {
        self.uplinks[via.0].call(id, call);
        if self.uplinks[via.0].has_failed() {
            self.broken_uplinks.insert(via);
        }
    }

    /// Holds back new connections on every link, since tenants may share a volume.
    pub fn note_link_lost(&mut self, uplink: UplinkId) {
        self.uplinks[uplink.0].unfenced.get_or_insert_with(|| self.fences.raise());
    }

    /// A welcome comes after the fence, and a refusal from a target that never had the link.
    pub fn note_link_answered(&mut self, uplink: UplinkId) {
        if let Some(fence) = self.uplinks[uplink.0].unfenced.take() {
            self.fences.acknowledge(fence);
        }
    }
}
