//! One thread making the copies that the target makes, with the C library's `memcpy` and nothing
//! else to do.

use anyhow::{Context, Result};

use crate::load::{BLOCK_BYTES, Kind};
use crate::rig::Rig;

/// Copies a second between `depth` buffers and random blocks of a volume.
pub fn iops(rig: &Rig, kind: Kind, depth: usize, capacity: usize) -> Result<f64> {
    super::on_cpu(rig.target_cpu, || {
        let (volume, buffers) = (super::volume(capacity)?, super::volume(depth * BLOCK_BYTES)?);
        let mut rng = fastrand::Rng::with_seed(0);
        // Hidden from the compiler, which would otherwise put its own loop in place of the call.
        let size = std::hint::black_box(BLOCK_BYTES);
        let mut buffer_index = (0..depth).cycle();
        super::rate(rig, || {
            for index in buffer_index.by_ref().take(256) {
                let offset = rng.usize(..capacity / BLOCK_BYTES) * BLOCK_BYTES;
                let block = volume.span(offset as u64, size).context("outside the volume")?;
                let buffer = buffers.span((index * size) as u64, size).context("outside")?;
                match kind {
                    Kind::Read => buffer.copy_from(block),
                    Kind::Write => block.copy_from(buffer),
                }
            }
            Ok(256)
        })
    })
}
