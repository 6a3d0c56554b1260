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
pub use zcstore_harness::READ;
use zcstore_protocol::Depth;

pub const BLOCK: usize = READ.length as usize;

/// The credits of a mock's queue, and the entries of each of its rings.
pub const CREDITS: usize = 8;

pub fn depth() -> Depth {
    Depth::new(CREDITS - 1).unwrap()
}
