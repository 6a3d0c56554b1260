//! The part of the DOCA SDK that zcstore uses, behind safe types. It is empty without the `doca`
//! feature.
//!
//! DOCA must be torn down from the leaves: tasks, contexts, buffers, inventories, memory maps,
//! engines, representors, devices. Here each object holds what it was made from, and declares its
//! own handle first, so dropping things in any order keeps DOCA's.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![cfg(feature = "doca")]

#[macro_use]
#[allow(unsafe_code)]
mod handle;

#[allow(unsafe_code)]
mod capabilities;
#[allow(unsafe_code)]
mod comch;
#[allow(unsafe_code)]
mod context;
#[allow(unsafe_code)]
mod device;
#[allow(unsafe_code)]
mod fast_path;
#[allow(unsafe_code)]
mod memory;
mod message_queue;
#[allow(unsafe_code)]
mod rdma;

pub use capabilities::Capabilities;
pub use comch::{Connection, Server};
pub use device::{
    Device, DeviceInfo, DeviceRole, Representor, devices, log_to_stderr, runtime_version,
};
pub use fast_path::FastPath;
pub use memory::Map;
pub use message_queue::{MessageBuffers, MessageQueue, Slots};
pub use rdma::{Direction, Payload, Rdma, RdmaSettings};
