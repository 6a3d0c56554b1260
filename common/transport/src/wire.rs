//! What the back ends have in common in what they send.

use zcstore_protocol::control::Blob;
use zcstore_protocol::{Reply, Request};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Error, Result};

/// Payload in flight on one RDMA queue, after which no more is started. It is several times what a
/// 400 Gb/s link holds, and bounds how long a reply can be stuck behind payload.
pub const RDMA_WINDOW_BYTES: usize = 4 << 20;

/// What a back end put into a blob at the other end.
pub fn read_blob<T: FromBytes>(blob: &Blob) -> Result<T> {
    let malformed = |_| Error::peer("sent a malformed address or memory handle");
    T::read_from_prefix(&blob.0).map(|(value, _)| value).map_err(malformed)
}

/// A request or a reply, as back ends that carry both ways with the same code see it.
pub trait Message: Copy + Send + 'static + FromBytes + IntoBytes + Immutable {}

impl Message for Request {}
impl Message for Reply {}
