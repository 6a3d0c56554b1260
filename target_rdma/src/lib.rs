//! The target: it owns the volumes, and moves payload between them and the initiators' regions.
//!
//! `queue/serve.rs` is the whole data path. `control/` sets it up and takes it down, and `claims/`
//! decides who may write a volume.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod catalog;
mod claims;
mod command;
mod config;
mod content;
mod control;
mod devices;
#[cfg(fuzzing)]
pub mod fuzzing;
mod qos;
mod queue;
mod settings;
mod volume_flags;
mod volume_size;
mod volume_spec;

pub use catalog::{Catalog, Grant};
pub use command::{command_line, main};
pub use control::{CatalogEditor, Change, Target};
pub use settings::{Io, Keyless, Settings};
pub use volume_flags::DEFAULT_CAPACITY;
