//! Stand-ins for the three roles, which do one step at a time as a test tells them.

pub mod greetings;
mod initiator;
mod memory;
mod queue;
mod relay;
mod sockets;
mod target;

pub use initiator::Initiator;
pub use memory::{Lent, Rings};
pub use queue::{Frame, Queue};
pub use relay::Relay;
pub use sockets::{Packets, Stream};
pub use target::{Served, Target};
use zcstore_protocol::{Depth, Opcode, RegionId, RegionOffset, Request, Tag, VolumeOffset};

pub const BLOCK: usize = 4096;

/// A read that every mock's connection allows.
pub const READ: Request = Request {
    tag: Tag { slot: 0, generation: 0 },
    length: BLOCK as u32,
    opcode: Opcode(1),
    flags: 0,
    region: RegionId(0),
    landing: 0,
    region_offset: RegionOffset(0),
    volume_offset: VolumeOffset(0),
};

/// The credits of a mock's queue, and the entries of each of its rings.
pub const CREDITS: usize = 8;

pub fn depth() -> Depth {
    Depth::new(CREDITS - 1).unwrap()
}
