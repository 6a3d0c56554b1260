//! What the fuzz targets need of the vhost-user-blk export.

pub use super::chain::{Chain, GuestAddress, GuestRange, Head, MAX_QUEUE_SIZE, ReadGuest};
pub use super::request::{Command, take_command, take_status};
