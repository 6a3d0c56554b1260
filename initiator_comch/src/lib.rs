//! The benchmark: it lends its memory to a relay and drives a load through the client library.
//!
//! `driver.rs` is one worker's loop, and `checker.rs` judges what it reads back.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod checker;
mod command;
mod driver;
mod expected;
mod flags;
mod history;
mod pattern;
mod progress;
mod report;
mod run;
mod schedule;
mod sizing;
mod stamp;
mod sweep;
mod tally;
mod workload;

pub use command::{command_line, main};
