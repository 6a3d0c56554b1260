//! The target: it owns the volumes, and moves payload between them and the initiators' regions.
//!
//! `queue/serve.rs` is the whole data path. `control/` sets it up and takes it down, and
//! `admission/` decides who may write a volume. `load/` turns the configuration into the `catalog/`
//! that is served. `pool_commands/` creates and removes the volumes of pools.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod admin;
mod admission;
mod catalog;
mod ceph_flags;
mod command;
mod config;
mod content;
mod control;
mod devices;
#[cfg(fuzzing)]
pub mod fuzzing;
mod load;
mod nvme_flags;
mod pool_commands;
mod pool_spec;
mod qos;
mod queue;
mod settings;
mod snapshot;
mod volume_flags;
mod volume_size;
mod volume_spec;

pub use catalog::{Catalog, ServedVolume};
pub use ceph_flags::CephFlags;
pub use command::{command_line, main};
pub use control::{Reloaded, Target};
pub use settings::{Io, Keyless, Settings};
pub use volume_flags::DEFAULT_CAPACITY;
