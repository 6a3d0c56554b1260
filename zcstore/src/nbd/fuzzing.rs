//! The fuzz targets' way to the negotiation, a request's header, and the cutting into parts.

use std::ops::Range;

use zcstore_client::Geometry;

pub use super::handshake::{Offer, negotiate};
pub use super::job::Action;
use super::job::{ClientId, Job};
pub use super::wire::{Command, Errno, HEADER_BYTES, Header, MAX_PAYLOAD};

/// For each part of a request that has passed its check: what it does, to which blocks, and which
/// bytes of those are the client's.
pub fn cut(header: Header, geometry: Geometry) -> Vec<(Action, Range<u64>, Range<u64>)> {
    let parts = Job::new(ClientId(0), header, geometry).parts.into_iter();
    let describe = |part: super::job::Part| {
        let at = |within: usize| part.offset + within as u64;
        (part.action, at(0)..at(part.length), at(part.window.start)..at(part.window.end))
    };
    parts.map(describe).collect()
}
