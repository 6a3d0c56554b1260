//! The fuzz targets' way to the negotiation, a request's header, and the cutting into segments.

use std::ops::Range;

use zcstore_client::Geometry;

pub use super::buffers::LARGE_BYTES;
pub use super::device::Device;
pub use super::handshake::negotiate;
pub use super::header::{
    Command, Errno, Extensions, HEADER_BYTES, Header, MAX_PAYLOAD, reaches_disconnect,
};
pub use super::reply::outcome;
use super::request::{ClientNumber, NbdRequest, Segment};

/// For each segment of a request that has passed its check: which bytes the disk is asked for, and
/// which of those are the client's.
pub fn cut(header: Header, geometry: Geometry) -> Vec<(Range<u64>, Range<u64>)> {
    let describe = |segment: Segment| {
        let at = |within: usize| segment.offset + within as u64;
        (at(0)..at(segment.length), at(segment.window.start)..at(segment.window.end))
    };
    NbdRequest::new(ClientNumber(0), header, geometry).segments.into_iter().map(describe).collect()
}
