//! A transfer that is longer than the path's longest message takes several work requests.

use zcstore_protocol::limits::MAX_TRANSFER;

use crate::{Error, Result};

/// The offset and the length of each part.
#[inline]
pub fn parts(length: u32, max_message: u32) -> impl ExactSizeIterator<Item = (u64, u32)> {
    let part = move |done: u32| (done.into(), max_message.min(length - done));
    (0..length).step_by(max_message as usize).map(part)
}

/// How many the longest transfer has.
pub fn longest_chain(max_message: u32) -> Result<usize> {
    match max_message {
        0 => Err(Error::peer("has an RDMA port that carries no messages")),
        _ => Ok(parts(MAX_TRANSFER, max_message).len()),
    }
}
