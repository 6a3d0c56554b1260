//! The two seams that the roles are written against, and a back end for each transport.
//!
//! The *channel* joins initiator and relay; the *fabric* joins relay and target. The roles see only
//! the traits that this crate's root exports, and call them once for a batch, never for a request.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod backlog;
mod choice;
#[cfg(feature = "doca")]
pub mod doca;
mod downstream;
mod error;
mod first_fit;
pub mod link;
mod push;
mod registrations;
mod seam;
pub mod shm;
pub mod tcp;
mod upstream;
pub mod verbs;
mod wire;

pub use backlog::Backlog;
pub use choice::{Fabric, open_fabrics};
pub use downstream::Downstream;
pub use error::{Error, Result};
pub use first_fit::FirstFit;
pub use push::WriteMode;
pub use registrations::VolumeRegistration;
pub use seam::channel::{ChannelListener, Deferred, InitiatorChannel, RelayChannel};
pub use seam::control::{Dialer, Link, LinkListener, Messages, Pipe, Route};
pub use seam::fabric::{RelayAttachment, RelayFabric, TargetAttachment, TargetFabric};
pub use seam::queue::{
    Armed, Endpoint, MovableQueue, Plan, Requester, Responder, TargetQueue, Transfer,
};
pub use seam::region::{FabricRegion, LentRegion};
pub use upstream::{Probe, Upstream};
use wire::{Message, RDMA_WINDOW_BYTES, read_blob};
pub use zcstore_protocol::Ticket;
