//! Every bound that a peer's input is held to.

use std::ops::RangeInclusive;
use std::time::Duration;

/// Requests in flight on one queue.
pub const MAX_DEPTH: u16 = 4096;

/// Bytes in one request. A volume may allow fewer.
pub const MAX_TRANSFER: u32 = 16 << 20;

/// Queues that one connection opens in its life.
pub const MAX_QUEUES: usize = 256;

/// Regions of one connection.
pub const MAX_REGIONS: usize = 64;

/// Bytes in one region.
pub const MAX_REGION_BYTES: u64 = 256 << 30;

/// Connections on one relay, and on one control link.
pub const MAX_CONNECTIONS: usize = 16_384;

/// Tenants of one relay or target, and volumes of one target.
pub const MAX_TENANTS: usize = 16_384;

/// Control links at one target.
pub const MAX_LINKS: usize = 16_384;

/// Peers that have connected to a server and not yet said who they are.
pub const MAX_NEWCOMERS: usize = 1024;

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

/// The count of a connection's queues after one more, if that is allowed.
pub fn one_more_queue(opened: usize) -> Result<usize, Excess> {
    if opened < MAX_QUEUES { Ok(opened + 1) } else { Err(Excess::Queues) }
}
