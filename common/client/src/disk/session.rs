//! One connection of a disk, as the connector publishes it to the queues.
//!
//! Every connection gets new regions, because a late transfer of the last one may still reach
//! those that were in flight. A buffer moves to its place in the new region when it is next used.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, mpsc};

use zcstore_os::Piece;
use zcstore_protocol::control::{Admission, Features, Lineage, Transport};
use zcstore_protocol::{self as protocol, Capacity};

use super::command::{Outcome, QueueCommand, Reply};
use super::exclusion::Exclusion;
use super::health::Health;
use crate::request::{PoolId, Serial};
use crate::sync::lock;
use crate::{Buffer, Geometry};

/// What the answer to `Open` said.
#[derive(Clone, Copy, Debug)]
pub struct Negotiated {
    pub geometry: protocol::Geometry,
    pub transport: Transport,
    pub lineage: Lineage,
    pub admission: Admission,
    /// Those that all three roles have, and the relay's own.
    pub features: Features,
    pub relay_features: Features,
    pub has_lasting_claim: bool,
    pub is_scratch: bool,
}

pub struct Session {
    pub health: Arc<Health>,
    pub negotiated: Negotiated,
    pub capacity: Capacity,
    pub exclusion: Arc<Exclusion<Buffer>>,
    /// For each pool that is older than the connection, the places to which no buffer has moved.
    pub vacant: Mutex<BTreeMap<PoolId, Vec<Option<Buffer>>>>,
    pub queue_commands: mpsc::Sender<QueueCommand>,
}

impl Negotiated {
    pub fn geometry_at(&self, capacity: &Capacity) -> Geometry {
        let Self { geometry, lineage, is_scratch, .. } = *self;
        let capacity = capacity.get() & !u64::from(geometry.io_alignment - 1);
        Geometry::new(protocol::Geometry { capacity, ..geometry }, lineage.is_durable, is_scratch)
    }
}

impl Session {
    pub fn geometry(&self) -> Geometry {
        self.negotiated.geometry_at(&self.capacity)
    }

    pub fn send<T>(&self, command: impl FnOnce(Reply<T>) -> QueueCommand) -> Outcome<T> {
        let (reply, outcome) = Reply::new();
        // If the connection has ended, the outcome says so.
        let _ = self.queue_commands.send(command(reply));
        self.health.wake_connector();
        outcome
    }

    /// Moves a buffer to this connection's memory, with all but its first `skip` bytes. Returns
    /// whether it is there.
    #[inline]
    pub fn adopt(&self, buffer: &mut Buffer, skip: usize) -> bool {
        buffer.lent_to == self.health.serial || self.move_here(buffer, skip).is_some()
    }

    #[cold]
    fn move_here(&self, buffer: &mut Buffer, skip: usize) -> Option<()> {
        let place = buffer.place;
        let mut new = lock(&self.vacant).get_mut(&place.pool)?.get_mut(place.index)?.take()?;
        copy(&mut new.piece, &buffer.piece, skip);
        *buffer = new;
        Some(())
    }
}

/// Moves a buffer that a late transfer may reach to memory that none can, with all but its first
/// `skip` bytes. `None` if there is no memory for that.
#[cold]
pub fn isolate(buffer: Buffer, skip: usize) -> Option<Buffer> {
    let mut piece = Piece::private(buffer.piece.bytes()).ok()?;
    copy(&mut piece, &buffer.piece, skip);
    Some(Buffer { piece, lent_to: Serial::NONE, ..buffer })
}

fn copy(to: &mut Piece, from: &Piece, skip: usize) {
    to.part_mut(skip..from.bytes()).copy_from_slice(from.part(skip..from.bytes()));
}
