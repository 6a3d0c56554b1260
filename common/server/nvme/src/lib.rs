//! The target's side of NVMe over Fabrics. It knows commands and wires, and nothing of who may use
//! which volume.
//!
//! A [`Wire`] carries one queue's capsules, over TCP or RDMA. Each starts in an [`Exchange`], where
//! its host says who it is and [proves](auth) that. It then stays there as a [`Controller`]'s admin
//! queue, or becomes an [`IoQueue`], which a worker serves like any other fabric's.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

pub mod auth;
mod capsule;
mod command;
mod connect;
mod controller;
mod exchange;
#[cfg(fuzzing)]
pub mod fuzzing;
mod io;
mod nqn;
pub mod rdma;
mod status;
pub mod tcp;
mod wire;

pub use capsule::{Capsule, Response};
pub use connect::Connect;
pub use controller::{Controller, DiscoveryEntry, Namespace, Need, Subject, Usage};
pub use exchange::Exchange;
pub use io::{IoQueue, Proof};
pub use nqn::{Nqn, Subsystem};
pub use status::Status;
pub use wire::{Fabric, Listener, Port, Slot, Wire};
