//! The control link between relay and target, over TCP.

mod address;
mod cipher;
mod dialer;
#[cfg(fuzzing)]
pub mod fuzzing;
mod key;
mod listener;
mod pipe;
mod targets;

pub use address::{our_site, prepare};
pub use dialer::TcpDialer;
pub use key::{Key, KeyError};
pub use listener::TcpLinks;
pub use targets::{check_targets, target_address};
