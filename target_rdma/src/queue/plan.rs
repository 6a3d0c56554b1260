//! The part of making a queue that may block.

use std::sync::Arc;
use std::time::Duration;

use zcstore_control::{Footprint, RegionChange};
use zcstore_metrics::Recorder;
use zcstore_os::{Doing, Headroom, Memory};
use zcstore_protocol::control::Blob;
use zcstore_protocol::{Bounds, Depth};
use zcstore_transport::{Error, Plan, TargetAttachment, TargetQueue};
use zcstore_volume::{Buffers, QueueBuilder, Volume};

use crate::qos::{Gate, VolumeRates};

/// How payload gets between a region and the volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PayloadPath {
    /// The fabric reads and writes the volume's own pages.
    InPlace,
    /// The volume reads and writes the mapped regions, and the fabric carries only messages.
    Direct,
    /// Fabric and volume meet in this many bytes of the queue's own.
    Staged(usize),
}

/// What the control thread knows of a new queue.
pub struct QueueSpec {
    pub volume: Arc<dyn Volume>,
    pub attachment: Arc<dyn TargetAttachment>,
    pub depth: Depth,
    pub relay_address: Blob,
    pub bounds: Bounds,
    pub regions: Vec<RegionChange>,
    pub recorder: Recorder,
    /// These three can change while it is being planned, so they are set afterwards.
    pub gate: Option<Gate>,
    pub rates: Option<Arc<VolumeRates>>,
    pub is_held: bool,
    /// How long the relay may take to open its end.
    pub open_timeout: Duration,
}

/// What a worker builds a queue from, without blocking.
pub struct QueuePlan {
    pub spec: QueueSpec,
    pub path: PayloadPath,
    pub fabric: Plan<dyn TargetQueue>,
    pub volume: QueueBuilder,
    pub headroom: Headroom,
}

impl QueueSpec {
    fn path(&self) -> PayloadPath {
        match self.volume.pages() {
            Some(_) => PayloadPath::InPlace,
            None if self.attachment.maps_regions() && !self.volume.needs_steady_buffers() => {
                PayloadPath::Direct
            }
            None => PayloadPath::Staged(self.volume.staging_bytes(self.depth)),
        }
    }

    /// The memory that the queue will have for payload.
    pub fn staging_bytes(&self) -> u64 {
        if let PayloadPath::Staged(bytes) = self.path() { bytes as u64 } else { 0 }
    }

    pub fn plan(self) -> Result<QueuePlan, Error> {
        let headroom = Headroom::for_heap(Footprint::queue_heap_bytes(self.depth));
        let headroom = headroom.doing("allocate a queue").map_err(Error::Local)?;
        let (path, mut buffers) = (self.path(), Buffers::default());
        let local = match path {
            PayloadPath::InPlace => self.volume.pages().cloned(),
            PayloadPath::Direct => {
                for change in &self.regions {
                    if let RegionChange::Add(id, _, region) = change {
                        buffers.memories.set(id.index(), region.memory());
                    }
                }
                None
            }
            PayloadPath::Staged(bytes) => {
                let staging = Memory::for_buffers(bytes)?;
                buffers =
                    Buffers { memories: [staging.clone()].into_iter().collect(), are_sparse: true };
                Some(staging)
            }
        };
        let fabric = self.attachment.plan_queue(self.depth, &self.relay_address, local)?;
        let volume = self.volume.plan_queue(self.depth, buffers).map_err(Error::Local)?;
        Ok(QueuePlan { spec: self, path, fabric, volume, headroom })
    }
}
