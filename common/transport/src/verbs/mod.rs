//! The `verbs` fabric: a reliable queue pair for each queue, on any RoCE or InfiniBand NIC.
//!
//! The relay registers the initiator's own pages, in a protection domain for that connection alone.
//! The target serves a read with an RDMA WRITE and a write with an RDMA READ, unless the relay's
//! NIC has pushed that write's payload ahead. Requests and replies travel in SENDs, as many in each
//! as are waiting.

mod budget;
mod end;
#[cfg(fuzzing)]
pub mod fuzzing;
mod landing;
mod landing_activity;
mod messenger;
mod nic;
mod notice;
mod opening;
mod pairing;
mod parts;
mod path;
mod pusher;
mod relay_fabric;
mod relay_queue;
mod target_fabric;
mod target_memory;
mod target_queue;
mod watched_nic;
mod write_trials;

pub use nic::{Nic, Options};
pub use relay_fabric::VerbsRelay;
pub use target_fabric::VerbsTarget;
pub use zcstore_verbs::Mtu;
