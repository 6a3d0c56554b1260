//! A bare virtio-blk driver and vhost-user front end, which stand in for a guest and its QEMU.

mod frontend;
mod interrupts;
mod queue;
mod ram;

pub use frontend::{Frontend, Inflight};
pub use interrupts::Interrupts;
pub use queue::{Buffer, Descriptor, Queue, Used};
pub use ram::Ram;
