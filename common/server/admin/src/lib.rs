//! The admin socket of relay and target, and its client.
//!
//! Each request is served on a thread of its own, which may wait for files and disks. It turns to
//! the server's control thread only for steps that cannot block.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod client;
mod description;
mod flags;
mod messages;
mod server;

pub use client::call;
pub use description::Description;
pub use flags::AdminFlags;
pub use messages::{AwayClaim, Eviction, Listed, Rehearsal, Request, SnapshotInfo};
pub use server::{AdminSocket, Administration};
pub use zcstore_control::{Claim, ConnectionInfo, ConnectionNumber, Consequences};
