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
mod key_file;
mod metrics;
mod process;
mod rdma;
mod release;
mod secrecy;
mod socket;
mod state_folder;
pub mod stats;
mod strangers;
mod text_file;
pub mod units;
mod version;
mod write_mode;

pub use flags::{
    ChannelFlag, CommonFlags, CpuList, LogFlag, OutputFormat, TransportFlags, transport_name,
};
pub use invocation::{Invocation, run_program};
pub use key_file::{read_key, read_secret};
pub use metrics::MetricsFlags;
pub use process::{
    Usage, exit_at_once, exit_status, notify_ready_after, prepare_for_writeback, refuse_suspension,
    say, say_ready, stop_on_signal, stop_on_signal_with, stop_on_termination,
};
pub use rdma::{NO_DOCA, RdmaFlags};
pub use release::Release;
pub use secrecy::SecrecyFlag;
pub use socket::ListeningSocket;
pub use state_folder::usual_state_folder;
pub use strangers::check_place;
pub use text_file::read_text;
pub use version::{VERSION, VERSION_LINE};
pub use write_mode::WriteModeFlag;
