//! The lent buffers, in two sizes.

use zcstore_client::{Buffer, Connection, Error, Geometry};

use super::wire::MAX_PAYLOAD;

const SMALL_BYTES: usize = 4096;
const SMALL_COUNT: usize = 1024;
const LARGE_BYTES: usize = 256 << 10;

/// Room for two longest requests and their ragged ends, so that a client which leaves one such
/// reply unread still holds up no other.
const LARGE_TOTAL: usize = 2 * (MAX_PAYLOAD as usize + 4 * LARGE_BYTES);

/// The idle ones. The last to come back goes out first, while it is still in the cache.
pub struct Pool {
    small_bytes: usize,
    idle: [Vec<Buffer>; 2],
}

impl Pool {
    pub fn lend(connection: &Connection) -> Result<Self, Error> {
        let geometry = connection.geometry();
        let (small_bytes, large_bytes) =
            (SMALL_BYTES.max(geometry.io_alignment), Self::longest(geometry));
        let small = connection.lend(SMALL_COUNT, small_bytes)?;
        Ok(Self {
            small_bytes,
            idle: [small, connection.lend(LARGE_TOTAL / large_bytes, large_bytes)?],
        })
    }

    /// The size of the large ones.
    pub fn longest(geometry: Geometry) -> usize {
        LARGE_BYTES.clamp(geometry.io_alignment, geometry.max_transfer)
    }

    fn class(&self, length: usize) -> usize {
        usize::from(length > self.small_bytes)
    }

    /// Whether it has a buffer for each of `lengths`.
    pub fn covers(&self, lengths: impl Iterator<Item = usize>) -> bool {
        let mut needed = [0; 2];
        lengths.for_each(|length| needed[self.class(length)] += 1);
        needed.iter().zip(&self.idle).all(|(&needed, idle)| needed <= idle.len())
    }

    /// A buffer that [`Self::covers`] has promised.
    pub fn take(&mut self, length: usize) -> Buffer {
        self.idle[self.class(length)].pop().expect("a job is admitted only with all its buffers")
    }

    pub fn give_back(&mut self, buffer: Buffer) {
        self.idle[self.class(buffer.len())].push(buffer);
    }
}
