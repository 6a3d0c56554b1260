//! Every bound that a peer's input is held to.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::{IdTable, QueueId, RegionId};

/// Requests in flight on one queue.
pub const MAX_DEPTH: u16 = 4096;

/// Bytes in one request. A volume may allow fewer.
pub const MAX_TRANSFER: u32 = 16 << 20;

/// Segments that reach a volume as one operation.
pub const MAX_SEGMENTS: usize = 256;

/// Queues of one connection.
pub const MAX_QUEUES: usize = 256;

/// Regions of one connection: enough for the 509 memory slots of a virtual machine.
pub const MAX_REGIONS: usize = 576;

/// Bytes in one region.
pub const MAX_REGION_BYTES: u64 = 256 << 30;

/// Connections on one relay, and on one control link.
pub const MAX_CONNECTIONS: usize = 16_384;

/// Tenants of one relay or target, and volumes of one target.
pub const MAX_TENANTS: usize = 16_384;

/// Control links at one target.
pub const MAX_LINKS: usize = 16_384;

/// Targets of one relay.
pub const MAX_TARGETS: usize = 256;

/// Peers that have connected to a server and not yet said who they are.
pub const MAX_PENDING_HANDSHAKES: usize = 1024;

/// Bytes in one control message: what a DOCA Comch message can carry.
pub const MAX_CONTROL_BYTES: usize = 4080;

/// Bytes in one frame of a control link: a message, and the tag that authenticates it.
pub const MAX_FRAME_BYTES: usize = MAX_CONTROL_BYTES + 16;

/// Bytes in a name or an explanation. Longer text is cut.
pub const MAX_TEXT_BYTES: usize = 1024;

/// How long a connection may tolerate silence.
pub const IO_TIMEOUT: RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(24 * 60 * 60);

/// A request for more than a limit allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Excess {
    /// Against [`IO_TIMEOUT`].
    #[error(
        "an I/O timeout of {0:?} is outside the allowed range of {min:?} to {max:?}",
        min = IO_TIMEOUT.start(),
        max = IO_TIMEOUT.end()
    )]
    IoTimeout(Duration),
    /// Against [`MAX_REGION_BYTES`].
    #[error("a region of {0} bytes is outside the allowed range of 1 to {MAX_REGION_BYTES}")]
    RegionBytes(u64),
    /// Against [`MAX_REGIONS`].
    #[error("a connection has at most {MAX_REGIONS} regions")]
    Regions,
    /// Against [`MAX_QUEUES`].
    #[error("a connection has at most {MAX_QUEUES} queues")]
    Queues,
}

/// `timeout`, if it is allowed.
pub fn io_timeout(timeout: Duration) -> Result<Duration, Excess> {
    if IO_TIMEOUT.contains(&timeout) { Ok(timeout) } else { Err(Excess::IoTimeout(timeout)) }
}

/// The id of a connection's next region, if one of this size is allowed.
pub fn next_region<T>(regions: &IdTable<T>, bytes: u64) -> Result<RegionId, Excess> {
    match regions.next_index() {
        MAX_REGIONS.. => Err(Excess::Regions),
        _ if !(1..=MAX_REGION_BYTES).contains(&bytes) => Err(Excess::RegionBytes(bytes)),
        index => Ok(RegionId(index as u16)),
    }
}

/// The id of a connection's next queue, if one more is allowed.
pub fn next_queue<T>(queues: &IdTable<T>) -> Result<QueueId, Excess> {
    match queues.next_index() {
        MAX_QUEUES.. => Err(Excess::Queues),
        index => Ok(QueueId(index as u16)),
    }
}
