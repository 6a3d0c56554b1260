//! Shared memory: the software channel, and the fabric for a target on the relay's machine.
//!
//! Both hops use the same queue, two rings and a doorbell. The relay passes the region's memfd on
//! without ever mapping it, and the target copies payload straight into or out of it.

mod channel;
mod descriptor_socket;
mod fabric;
mod region;
mod rings;
mod target_queue;
mod trust;

pub use channel::{ChannelName, SocketChannel, SocketListener};
pub use fabric::Shm;
pub use trust::AllowedPeers;
