//! One connection of a disk, with the memory that has been lent to it.
//!
//! Every connection gets new regions, because a late transfer of the last one may still reach
//! those that were in flight. A buffer moves to its place in the new region when it is next used.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use zcstore_os::Piece;
use zcstore_protocol::RegionId;

use super::exclusion::{Exclusion, SCRATCH_BUFFERS};
use super::lent_file::Borrowed;
use super::split::scratch_bytes;
use crate::control::Serial;
use crate::polling::lock;
use crate::request::PoolId;
use crate::{Buffer, Connection, Error};

/// The arguments of one call of `lend`.
#[derive(Clone, Copy, Debug)]
pub struct PoolSize {
    pub count: usize,
    pub buffer_bytes: usize,
}

pub struct Session {
    pub connection: Connection,
    pub exclusion: Arc<Exclusion<Buffer>>,
    /// The lent files that this connection has.
    pub files: Mutex<Vec<(Weak<Borrowed>, RegionId)>>,
    pools: Mutex<BTreeMap<PoolId, LentPool>>,
}

struct LentPool {
    region: RegionId,
    /// The places to which no buffer has moved yet.
    vacant: Vec<Option<Buffer>>,
}

impl Session {
    pub async fn new(
        connection: Connection,
        pools: BTreeMap<PoolId, PoolSize>,
    ) -> Result<Self, Error> {
        let bytes = scratch_bytes(&connection.negotiated.geometry) as usize;
        let scratch = connection.lend_pool(PoolId::next(), SCRATCH_BUFFERS, bytes).await?;
        let session = Self {
            connection,
            exclusion: Exclusion::new(scratch),
            files: Mutex::default(),
            pools: Mutex::default(),
        };
        for (id, size) in pools {
            let vacant = session.lend(id, size).await?.into_iter().map(Some).collect();
            lock(&session.pools).entry(id).and_modify(|pool| pool.vacant = vacant);
        }
        Ok(session)
    }

    pub async fn lend(&self, id: PoolId, size: PoolSize) -> Result<Vec<Buffer>, Error> {
        let buffers = self.connection.lend_pool(id, size.count, size.buffer_bytes).await?;
        let pool = buffers.first().map(|it| LentPool { region: it.region, vacant: Vec::new() });
        lock(&self.pools).extend(pool.map(|pool| (id, pool)));
        Ok(buffers)
    }

    /// Takes a pool's region back, once all its buffers have been dropped.
    pub async fn reclaim(&self, id: PoolId) -> Result<(), Error> {
        let Some(region) = lock(&self.pools).remove(&id).map(|it| it.region) else { return Ok(()) };
        self.connection.reclaim_region(region, 0).await
    }

    /// Moves a buffer to this connection's memory, with all but its first `skip` bytes. Returns
    /// whether it is there.
    #[inline]
    pub fn adopt(&self, buffer: &mut Buffer, skip: usize) -> bool {
        buffer.lent_to == self.connection.control.serial || self.move_here(buffer, skip).is_some()
    }

    #[cold]
    fn move_here(&self, buffer: &mut Buffer, skip: usize) -> Option<()> {
        let place = buffer.place;
        let mut new =
            lock(&self.pools).get_mut(&place.pool)?.vacant.get_mut(place.index)?.take()?;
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
