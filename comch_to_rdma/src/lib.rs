//! The relay: it takes initiators' requests from a channel and forwards them over a fabric.
//!
//! `forward.rs` is the whole data path. The rest sets it up and takes it down.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod backends;
mod command;
mod connection;
mod fences;
mod forward;
#[cfg(fuzzing)]
pub mod fuzzing;
mod relay;
mod settings;
mod shared;
mod task;
mod tenants;
mod uplink;

pub use command::{command_line, main};
pub use relay::Relay;
pub use settings::{Channel, Io, Settings};
pub use uplink::Rejection;
