//! How long a load's requests are, what range they cover and how many buffers they pass through.

use zcstore_cli::{Release, Usage};
use zcstore_client::{Geometry, MAX_DEPTH};

use crate::flags::{Flags, Point};

pub struct Sizing {
    /// Bytes in each request.
    pub buffer_size: u64,
    /// More than one if the operation that was asked for is too long for a request.
    pub requests_per_operation: u64,
    /// The range that the load covers, a whole number of requests.
    pub size: u64,
    pub queue_depth: usize,
    /// At least `queue_depth`.
    pub buffers_per_worker: usize,
}

impl Sizing {
    pub fn new(
        flags: &Flags,
        point: Point,
        volume: Geometry,
        release: Release,
    ) -> Result<Self, Usage> {
        let workers = flags.workers() as u64;
        let (buffer_size, requests_per_operation) = request_size(flags, point, volume, release)?;
        let alignment = volume.io_alignment as u64;
        require("--offset", flags.offset, alignment, 0, volume.capacity - buffer_size)?;
        let room = volume.capacity - flags.offset;

        let wanted = u64::from(point.depth).saturating_mul(requests_per_operation);
        let size = match (flags.size, release) {
            (Some(size), _) => size,
            (None, Release::Doca2) => own_slots(wanted.saturating_mul(workers * buffer_size), room),
            (None, _) => room,
        };
        require("--size", size, 1, buffer_size, room)?;

        let share_of = |bytes: u64| (bytes / buffer_size / workers).max(1);
        let mut depth = wanted;
        if flags.execution_strategy.is_some() {
            depth = depth.min(share_of(size));
        }
        let buffers = match flags.local_io_region_size {
            None => depth,
            Some(0) => share_of(volume.capacity),
            Some(bytes) if bytes >= workers * buffer_size => share_of(bytes),
            Some(bytes) => {
                return Err(Usage::new(format!(
                    "--local-io-region-size {bytes} is less than one request for each worker; give \
                     at least {}, or 0 for the volume's capacity",
                    workers * buffer_size
                )));
            }
        };
        depth = depth.min(buffers);
        if depth > MAX_DEPTH as u64 {
            log::warn!("a worker keeps {MAX_DEPTH} requests in flight, not {depth}");
        }
        Ok(Self {
            buffer_size,
            requests_per_operation,
            size: size - size % buffer_size,
            queue_depth: MAX_DEPTH.min(depth as usize),
            buffers_per_worker: buffers as usize,
        })
    }
}

/// The bytes in a request, and how many requests make an operation.
fn request_size(
    flags: &Flags,
    point: Point,
    volume: Geometry,
    release: Release,
) -> Result<(u64, u64), Usage> {
    let (alignment, block_size) = (volume.io_alignment as u64, volume.block_size as u64);
    let longest = volume.capacity.min(volume.max_transfer as u64);
    if let Some(blocks) = flags.blocks_per_io {
        require("--blocks-per-io", blocks, 1, 1, longest / block_size)?;
        return Ok((blocks * block_size, 1));
    }
    let size = point.size.unwrap_or(block_size);
    let flag = if flags.sweep_sizes.is_empty() { "--buffer-size" } else { "--sweep-sizes" };
    if release != Release::Doca2 {
        require(flag, size, alignment, alignment, longest)?;
        return Ok((size, 1));
    }
    // DOCA 2.10 takes any buffer size below 2^31, since its target sizes itself to the initiator.
    require(flag, size, alignment, alignment, 1 << 31)?;
    let share = longest.min(volume.capacity / flags.workers() as u64);
    let parts = size.div_ceil((share - share % alignment).max(alignment));
    let part = size.div_ceil(parts).next_multiple_of(alignment);
    if parts > 1 {
        log::warn!(
            "each buffer of {size} bytes moves as {parts} requests of {part}; latencies are a request's"
        );
    }
    Ok((part, parts))
}

/// In DOCA 2.10 each buffer has a slot of its own, and the load goes nowhere else.
fn own_slots(bytes: u64, room: u64) -> u64 {
    if bytes > room {
        log::warn!(
            "the buffers take {bytes} bytes and share {room} of the volume; for a slot each, give \
             the target a larger --capacity"
        );
    }
    bytes.min(room)
}

pub fn require(flag: &str, value: u64, step: u64, least: u64, most: u64) -> Result<(), Usage> {
    if (least..=most).contains(&value) && value.is_multiple_of(step) {
        return Ok(());
    }
    let step = if step > 1 { format!(", in multiples of {step}") } else { String::new() };
    Err(Usage::new(format!(
        "{flag} {value} does not fit this volume: allowed are {least} to {most}{step}"
    )))
}
