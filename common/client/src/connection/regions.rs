//! Lending memory to a connection, and taking it back.

use zcstore_os::Region;
use zcstore_protocol::{RegionId, limits};

use super::Connection;
use crate::control::CallError;
use crate::polling::block_on;
use crate::request::{Place, PoolId};
use crate::{Buffer, Error};

impl Connection {
    /// Lends a new region and returns it as `count` zeroed buffers of `size` bytes.
    ///
    /// They can be used on any queue. A region stays lent until it is [reclaimed](Self::reclaim)
    /// or the connection closes, and a connection has at most 64.
    pub fn lend(&self, count: usize, size: usize) -> Result<Vec<Buffer>, Error> {
        block_on(&*self.control.clock, self.lend_pool(PoolId::next(), count, size))
    }

    pub(crate) async fn lend_pool(
        &self,
        pool: PoolId,
        count: usize,
        size: usize,
    ) -> Result<Vec<Buffer>, Error> {
        let stride =
            size.checked_next_multiple_of(self.negotiated.geometry.buffer_alignment as usize);
        let stride = stride.unwrap_or(usize::MAX);
        let bytes = stride.saturating_mul(count) as u64;
        self.control
            .when_free(|channel| Ok(limits::next_region(channel.regions(), bytes)?))
            .await?;
        let (region, pieces) = Region::create(count, size, stride)
            .map_err(|error| Error::Resources(format!("{error}; lend fewer or smaller buffers")))?;
        let (region, slot) = self.control.when_free(|channel| channel.lend(region)).await?;
        self.control.answer(slot).await?;
        let lent_to = self.control.serial;
        let buffer =
            |(index, piece)| Buffer { piece, region, lent_to, place: Place { pool, index } };
        Ok(pieces.into_iter().enumerate().map(buffer).collect())
    }

    /// Takes back the region of one call of [`lend`](Self::lend), and returns once target and
    /// relay have let go of it. Other regions and all queues go on meanwhile.
    ///
    /// `buffers` must hold all of the region's buffers that have not been dropped, and no others.
    /// It is emptied if the call succeeds, and left as it is if not.
    pub fn reclaim(&self, buffers: &mut Vec<Buffer>) -> Result<(), Error> {
        let is_ours = |it: &&Buffer| {
            it.lent_to == self.control.serial
                && buffers.iter().all(|other| other.place.pool == it.place.pool)
        };
        let Some(first) = buffers.first().filter(is_ours) else {
            return Err(Error::invalid("give the buffers of one region of this connection"));
        };
        block_on(&*self.control.clock, self.reclaim_region(first.region, buffers.len()))?;
        buffers.clear();
        Ok(())
    }

    /// The caller holds `held` of the region's buffers. Any other could be in flight.
    pub(crate) async fn reclaim_region(&self, id: RegionId, held: usize) -> Result<(), Error> {
        let call = self.control.call(|channel| {
            let own = channel.regions().get(id.index()).filter(|it| !it.is_borrowed());
            let pieces = own.map_or(0, Region::pieces);
            if pieces != held {
                return Err(CallError::Unsent(Error::Invalid(format!(
                    "{held} of the region's {pieces} buffers were given; give or drop the others"
                ))));
            }
            channel.reclaim(id)
        });
        call.await.map(drop)
    }
}
