//! The relay as a program: its flags, its files and its admin socket. The logic is in `zcstore-relay`.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod admin;
mod backends;
mod command;
#[cfg(fuzzing)]
pub mod fuzzing;
mod list_file;
mod load;
mod targets;
mod tenants;

pub use command::{command_line, main};
