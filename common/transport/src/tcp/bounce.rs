//! Lets pushed writes from borrowed memory be spliced.
//!
//! A socket must never have references to borrowed pages, so their data has to be copied. If the
//! socket copies it, the kernel allocates, clears and frees pages for every write. A copy into our
//! own memory, which is laid out as the target's landing memory is, costs far less.

use zcstore_os::{Memory, Streamer};
use zcstore_protocol::limits::MAX_REGIONS;
use zcstore_protocol::{IdTable, Tag};

use super::frame::LANDING_BYTES;
use super::stream::Placement;
use crate::push::LandingAllocator;
use crate::{Error, Result};

/// Its place among a queue's regions, where no region can be.
const BOUNCE: usize = MAX_REGIONS;

/// Gives a queue its bounce memory, which takes up only what its load has touched.
pub fn provide(memories: &mut IdTable<Memory>) -> Result<()> {
    if memories.get(BOUNCE).is_none() {
        memories.set(BOUNCE, Some(Memory::sparse(LANDING_BYTES as usize)?));
    }
    Ok(())
}

/// Copies those of `payloads` that are pushed and borrowed, and has them name their copies.
pub fn copy_borrowed(
    payloads: &mut [Placement<Tag>],
    memories: &IdTable<Memory>,
    allocator: &LandingAllocator,
) -> Result<()> {
    let Some(bounce) = memories.get(BOUNCE) else { return Ok(()) };
    // Another core or a NIC has last read these lines, and plain stores would wait to own them.
    let mut streamer = Streamer::default();
    for payload in payloads {
        let region = memories.get(payload.memory).filter(|region| region.is_borrowed());
        let Some((region, offset)) = region.zip(allocator.offset_of(payload.token)) else {
            continue;
        };
        let spans =
            bounce.span(offset, payload.bytes).zip(region.span(payload.offset, payload.bytes));
        let (copy, original) = spans.expect("a checked request is in bounds");
        streamer.copy(copy, original);
        if region.has_faulted() {
            return Err(Error::MemoryFault);
        }
        (payload.memory, payload.offset) = (BOUNCE, offset);
    }
    Ok(())
}
