//! The lent buffers, in two sizes.

use zcstore_client::{Buffer, Disk, Error};

use super::header::MAX_PAYLOAD;

const SMALL_BYTES: usize = 4096;
const SMALL_COUNT: usize = 1024;
pub const LARGE_BYTES: usize = 256 << 10;

/// Room for two longest requests and their ragged ends, so that a client which leaves one such
/// reply unread still holds up no other.
const LARGE_TOTAL: usize = 2 * (MAX_PAYLOAD as usize + 4 * LARGE_BYTES);

/// The idle ones. The last to come back goes out first, while it is still in the cache.
pub struct IdleBuffers {
    small_bytes: usize,
    idle: [Vec<Buffer>; 2],
}

impl IdleBuffers {
    pub fn lend(disk: &Disk) -> Result<Self, Error> {
        let small_bytes = disk.geometry().io_alignment.clamp(SMALL_BYTES, LARGE_BYTES);
        let small = disk.lend(SMALL_COUNT, small_bytes)?;
        Ok(Self { small_bytes, idle: [small, disk.lend(LARGE_TOTAL / LARGE_BYTES, LARGE_BYTES)?] })
    }

    /// Lets the disk free the memory of a lost connection, which idle buffers would keep.
    pub fn refresh(&mut self, disk: &Disk) {
        self.idle.iter_mut().flatten().for_each(|buffer| disk.refresh(buffer));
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
        self.idle[self.class(length)]
            .pop()
            .expect("a request is admitted only with all its buffers")
    }

    pub fn give_back(&mut self, buffer: Buffer) {
        self.idle[self.class(buffer.len())].push(buffer);
    }
}
