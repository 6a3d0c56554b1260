//! The flags, logging, signals and exit statuses that zcstore's programs share.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod flags;
mod process;
mod rdma;
pub mod stats;
pub mod units;

pub use flags::{ChannelFlag, CommonFlags, TransportFlags, transport_name};
pub use process::{Usage, exit_status, say, say_ready, stop_on_signal};
pub use rdma::{NO_DOCA, RdmaFlags};

/// The release of all four programs.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What `--version` prints after a program's name.
pub const VERSION_LINE: &str = if cfg!(feature = "doca") {
    concat!(env!("CARGO_PKG_VERSION"), " (with DOCA)")
} else {
    concat!(env!("CARGO_PKG_VERSION"), " (without DOCA)")
};
