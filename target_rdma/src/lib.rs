//! The target: it owns the volume, and moves payload between it and the initiators' regions.
//!
//! `serve.rs` is the whole data path. The rest sets it up and takes it down.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod catalog;
mod command;
mod config;
mod connection;
mod content;
mod devices;
#[cfg(fuzzing)]
pub mod fuzzing;
mod link;
mod qos;
mod recipe;
mod serve;
mod settings;
mod shared;
mod slots;
mod target;
mod task;
pub mod volume;
mod volume_flags;
mod writers;

pub use catalog::Catalog;
pub use command::{command_line, main};
pub use settings::{Io, Keyless, Settings};
pub use target::Target;
pub use volume_flags::DEFAULT_CAPACITY;
