//! The replies of NBD's transmission phase. All integers are big-endian.
//!
//! A structured reply is always one chunk, and is sent only where the specification requires one.

use smallvec::SmallVec;
use zcstore_client::Extent;

use super::header::{Command, Errno, Header};

/// What a client is told that `base:allocation` is called.
pub const ALLOCATION_CONTEXT: u32 = 1;

const SIMPLE_MAGIC: u32 = 0x6744_6698;
const STRUCTURED_MAGIC: u32 = 0x668E_33EF;
const FLAG_DONE: u16 = 1 << 0;
const TYPE_NONE: u16 = 0;
const TYPE_OFFSET_DATA: u16 = 1;
const TYPE_BLOCK_STATUS: u16 = 5;
const TYPE_ERROR: u16 = 1 << 15 | 1;
const STATE_HOLE: u32 = 1 << 0;
const STATE_ZERO: u32 = 1 << 1;

/// What precedes a read's data, and is all of any other reply. Only a block status needs the heap.
pub type Reply = SmallVec<[u8; 32]>;

/// The reply to anything but a block status that has succeeded.
pub fn outcome(header: &Header, error: Option<Errno>) -> Reply {
    let number = error.map_or(0, |error| error as u32).to_be_bytes();
    let is_structured = header.extensions.structured_replies
        && matches!(header.command, Command::Read | Command::BlockStatus);
    match error {
        _ if !is_structured => {
            join(&[&SIMPLE_MAGIC.to_be_bytes(), &number, &header.cookie.to_be_bytes()])
        }
        // The message that follows the number is empty.
        Some(_) => chunk(header, TYPE_ERROR, &join(&[&number, &[0; 2]]), 0),
        None if header.length == 0 => chunk(header, TYPE_NONE, &[], 0),
        None => chunk(header, TYPE_OFFSET_DATA, &header.offset.to_be_bytes(), header.length),
    }
}

/// `extents` start at the request's offset, and lie inside its range.
pub fn block_status(header: &Header, extents: &[Extent]) -> Reply {
    let most = if header.wants_one_extent() { 1 } else { extents.len() };
    let descriptor =
        |it: &Extent| [it.length as u32, if it.is_hole { STATE_HOLE | STATE_ZERO } else { 0 }];
    let words =
        [ALLOCATION_CONTEXT].into_iter().chain(extents.iter().take(most).flat_map(descriptor));
    chunk(header, TYPE_BLOCK_STATUS, &words.flat_map(u32::to_be_bytes).collect::<Reply>(), 0)
}

/// The same for a range of which nothing is known.
pub fn all_data(header: &Header) -> Reply {
    let words = [ALLOCATION_CONTEXT, header.length, 0].map(u32::to_be_bytes);
    chunk(header, TYPE_BLOCK_STATUS, words.as_flattened(), 0)
}

fn chunk(header: &Header, kind: u16, fields: &[u8], data_bytes: u32) -> Reply {
    let (kind, length) =
        ([FLAG_DONE, kind].map(u16::to_be_bytes), fields.len() as u32 + data_bytes);
    join(&[
        &STRUCTURED_MAGIC.to_be_bytes(),
        kind.as_flattened(),
        &header.cookie.to_be_bytes(),
        &length.to_be_bytes(),
        fields,
    ])
}

#[inline]
fn join(parts: &[&[u8]]) -> Reply {
    let mut reply = Reply::new();
    parts.iter().for_each(|it| reply.extend_from_slice(it));
    reply
}
