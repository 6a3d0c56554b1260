//! The target: it owns the volume, and moves payload between it and the initiators' regions.
//!
//! `serve.rs` is the whole data path. The rest sets it up and takes it down.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod command;
mod connection;
mod content;
mod devices;
#[cfg(fuzzing)]
pub mod fuzzing;
mod link;
mod serve;
mod shape;
mod staging;
mod target;
mod task;
pub mod volume;
mod volume_flags;
mod writers;

pub use command::{command_line, main};
pub use target::{Io, Keyless, Settings, Target};
pub use volume_flags::DEFAULT_CAPACITY;
