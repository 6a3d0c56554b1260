//! Linux's ublk driver, with which a process serves a block device.
//!
//! A [`Driver`] adds, starts and removes devices. Each of a device's hardware queues is served by one
//! thread, through a [`Queue`].
//!
//! Internal to zcstore: this crate's interface may change in any release.

mod abi;
#[allow(unsafe_code)]
mod driver;
#[allow(unsafe_code)]
mod queue;

pub use driver::{Device, DeviceId, Driver, Limits, State};
pub use queue::{Io, Operation, Queue, QueueRing, Tag};
