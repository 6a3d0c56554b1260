//! The flags, logging, signals and exit statuses that zcstore's programs share.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

#[cfg(feature = "doca")]
pub mod doca;
mod flag_file;
mod flags;
#[cfg(fuzzing)]
pub mod fuzzing;
mod invocation;
mod process;
mod rdma;
mod release;
pub mod stats;
pub mod units;

pub use flags::{ChannelFlag, CommonFlags, TransportFlags, transport_name};
pub use invocation::{Invocation, run_program};
pub use process::{Usage, exit_status, say, say_ready, stop_on_signal};
pub use rdma::{NO_DOCA, RdmaFlags};
pub use release::Release;

/// The release of all four programs.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What `--version` prints after a program's name.
pub const VERSION_LINE: &str = if cfg!(feature = "doca") {
    concat!(env!("CARGO_PKG_VERSION"), " (with DOCA)")
} else {
    concat!(env!("CARGO_PKG_VERSION"), " (without DOCA)")
};
