//! The relay: it takes initiators' requests from a channel and forwards them over a fabric.
//!
//! `queue/forward.rs` is the whole data path. `connection/` sets it up and takes it down, `upstream/`
//! reaches the targets, and `control/` is the thread that runs those two.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod admin;
mod backends;
mod command;
mod connection;
mod control;
#[cfg(fuzzing)]
pub mod fuzzing;
mod list_file;
mod load;
mod queue;
mod settings;
mod targets;
mod tenants;
mod upstream;

pub use command::{command_line, main};
pub use control::Relay;
pub use settings::{Channel, ChannelId, Channels, Io, Settings};
pub use upstream::{Rejection, TargetDialers};
