//! The relay's logic: it takes initiators' requests from a channel and forwards them over a fabric.
//!
//! `queue/forward.rs` is the whole data path. `connection/` sets it up and takes it down, `upstream/`
//! reaches the targets, and `control/` is the thread that runs those two. The program
//! `comch_to_rdma` runs this for other processes, and `direct.rs` runs it inside a client.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod connection;
mod control;
mod direct;
mod queue;
mod settings;
mod upstream;

pub use control::{Relay, Reloaded};
pub use direct::{DirectSettings, PrivateRelay};
pub use settings::{Channel, ChannelId, Channels, Io, Settings};
pub use upstream::{Rejection, TargetDialers};
