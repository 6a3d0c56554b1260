//! What zcstore's three roles say to each other, and the rules for checking it.
//!
//! Nothing here does I/O or reads a clock. `docs/protocol.md` gives the same formats in prose.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

#[cfg(target_endian = "big")]
compile_error!("zcstore's wire format is little-endian, and so must the machine be");

mod check;
pub mod control;
mod ids;
pub mod limits;
mod message;
mod slots;
mod table;
mod watchdog;

pub use check::{Bounds, Capacity, Checked, Geometry, Refusal};
pub use ids::{
    ConnectionId, Depth, Incarnation, KeyName, QueueId, RegionId, RegionOffset, RelayId, Tag,
    Ticket, VolumeOffset,
};
pub use message::{Opcode, Operation, Reply, Request, Status};
pub use slots::{SlotError, SlotTable};
pub use table::IdTable;
pub use watchdog::{Verdict, Watchdog};
