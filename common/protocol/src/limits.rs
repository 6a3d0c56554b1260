//! Every bound that a peer's input is held to.

use std::ops::RangeInclusive;
use std::time::Duration;

/// Requests in flight on one queue.
pub const MAX_DEPTH: u16 = 4096;

/// Bytes in one request. A volume may allow fewer.
pub const MAX_TRANSFER: u32 = 16 << 20;

/// Queues of one connection.
pub const MAX_QUEUES: usize = 256;

/// Regions of one connection.
pub const MAX_REGIONS: usize = 64;

/// Bytes in one region.
pub const MAX_REGION_BYTES: u64 = 256 << 30;

/// Connections on one relay, and on one control link.
pub const MAX_CONNECTIONS: usize = 16_384;

/// Bytes in one control message: what a DOCA Comch message can carry.
pub const MAX_CONTROL_BYTES: usize = 4080;

/// Bytes in a name or an explanation. Longer text is cut.
pub const MAX_TEXT_BYTES: usize = 1024;

/// How long a connection may tolerate silence.
pub const IO_TIMEOUT: RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(24 * 60 * 60);
