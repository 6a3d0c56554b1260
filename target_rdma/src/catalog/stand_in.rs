//! What stands in the catalog for a pool, or for a volume that could not be opened.

use std::io;

use zcstore_protocol::control::{Cause, Lineage, VolumeId};
use zcstore_protocol::{Depth, Geometry};
use zcstore_volume::{Buffers, Identity, Problem, QueueBuilder, Volume};

const BLOCK_SIZE: u32 = 4096;

/// It has no bytes, and admits nobody.
pub struct StandIn {
    /// Why it could not be opened, if so.
    pub why: Option<String>,
    pub is_durable: bool,
}

impl Volume for StandIn {
    fn geometry(&self) -> Geometry {
        Geometry {
            capacity: 0,
            block_size: BLOCK_SIZE,
            io_alignment: BLOCK_SIZE,
            buffer_alignment: BLOCK_SIZE,
            max_transfer: BLOCK_SIZE,
            max_discard: BLOCK_SIZE,
            read_only: false,
        }
    }

    fn identity(&self) -> Identity {
        let id = VolumeId::default();
        Identity { id, lineage: Lineage::new(id.0, self.is_durable) }
    }

    fn problem(&self) -> Option<Problem> {
        self.why.as_ref().map(|why| Problem::new(Cause::Unavailable, why))
    }

    fn plan_queue(&self, _: Depth, _: Buffers) -> io::Result<QueueBuilder> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
