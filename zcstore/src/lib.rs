//! The operator's tool.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]
#![cfg_attr(fuzzing, allow(missing_docs, reason = "only the fuzz targets see the exports' types"))]

mod admin;
mod child;
mod command;
mod connect;
mod copy;
mod demo;
mod doctor;
mod exports;
mod keygen;

mod pools;
mod status;
mod table;

pub use command::{command_line, main};
#[cfg(fuzzing)]
pub use exports::{nbd::fuzzing, vhost::fuzzing as vhost_fuzzing};
