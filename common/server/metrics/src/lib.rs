//! What a server has done, by tenant and volume.
//!
//! Each queue counts in a [`Recorder`] of its own, and adds that to its tenant's [`Meter`] once for
//! a batch. A [`Registry`] holds the meters and prints them for Prometheus.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod events;
mod http;
mod meter;
mod page;
mod recorder;

pub use events::Events;
pub use http::{serve, stop_listening};
pub use meter::{Meter, OpenConnection, Registry};
pub use page::{Page, write_metric};
pub use recorder::Recorder;
