//! Writes in one round trip: the relay sends the payload ahead of the request, into landing memory
//! that the target has set aside for that queue. This is what `tcp` and `verbs` share of that.

use zcstore_os::{Memory, Span, Streamer};
use zcstore_protocol::{Checked, Depth, Operation, Reply, Request, Tag};

use crate::{Error, FirstFit, Result, Transfer};

/// Landing memory is whole buffers of this size, and a long write takes several in a row.
pub const BUFFER_BYTES: u32 = crate::first_fit::UNIT_BYTES as u32;

/// Bytes copied out of landing memory before the worker turns to its other queues.
const COPY_BYTES: usize = 256 << 10;

/// How a write's data reaches the target. `shm` ignores it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WriteMode {
    /// Short writes are pushed, on `verbs` only if that proves faster. Others are pulled.
    #[default]
    Auto,
    /// The target fetches the data when it has a place for it.
    Pull,
    /// The data is sent with the request, which saves a round trip and costs a copy at the target.
    Push,
}

impl WriteMode {
    /// Whether to try pushing a request, on a fabric where that pays up to `worthwhile` bytes.
    #[inline]
    pub(crate) fn favours(self, request: &Checked, worthwhile: u32) -> bool {
        request.operation() == Operation::Write
            && (self == Self::Push || (self == Self::Auto && request.length <= worthwhile))
    }
}

/// The relay's record of which write has which part of the landing memory.
#[derive(Debug)]
pub struct LandingAllocator {
    space: FirstFit,
    /// By slot: an offset and a length.
    taken: Box<[Option<(u32, u32)>]>,
    count: usize,
}

impl LandingAllocator {
    pub fn new(bytes: u32, depth: Depth) -> Self {
        Self {
            space: FirstFit::new(bytes as usize),
            taken: vec![None; depth.get()].into(),
            count: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The offset of a place for a write, which is that write's until its reply.
    #[inline]
    pub fn take(&mut self, write: &Checked) -> Option<u32> {
        let slot = self.taken.get_mut(usize::from(write.tag.slot))?;
        let offset = self.space.take(write.length)? as u32;
        *slot = Some((offset, write.length));
        self.count += 1;
        Some(offset)
    }

    /// Where the write with this tag has its place, if it has one.
    #[inline]
    pub fn offset_of(&self, tag: Tag) -> Option<u64> {
        self.taken.get(usize::from(tag.slot))?.map(|(offset, _)| offset.into())
    }

    #[inline]
    pub fn note_replies(&mut self, replies: &[Reply]) {
        for reply in replies {
            if let Some((offset, length)) =
                self.taken.get_mut(usize::from(reply.tag.slot)).and_then(Option::take)
            {
                self.space.give_back(offset.into(), length);
                self.count -= 1;
            }
        }
    }
}

/// A request as it goes to the target, with the offset that its payload was pushed to, if it was.
#[inline]
pub fn forwarded(request: &Checked, pushed_to: Option<u32>) -> Request {
    Request { landing: pushed_to.map_or(0, |offset| offset + 1), ..**request }
}

/// Where a pushed write says that its payload is.
#[inline]
pub fn landing_span<'a>(write: &Request, landing: Option<&'a Memory>) -> Result<Span<'a>> {
    let place = write.landing.checked_sub(1).zip(landing);
    let span = place.and_then(|(offset, memory)| memory.span(offset.into(), write.length as usize));
    span.ok_or_else(|| Error::peer("pushed a write outside its landing memory"))
}

/// Moves one batch of pushed payloads to their places. They are there once it has been dropped.
pub struct LandingCopier<'a> {
    landing: Option<&'a Memory>,
    local: &'a Memory,
    /// Made at first use, since dropping one costs a fence.
    streamer: Option<Streamer<'a>>,
    copied: usize,
}

impl<'a> LandingCopier<'a> {
    #[inline]
    pub fn new(landing: Option<&'a Memory>, local: &'a Memory) -> Self {
        Self { landing, local, streamer: None, copied: 0 }
    }

    /// Says "again" with `false`.
    #[inline]
    pub fn copy(&mut self, transfer: &Transfer) -> Result<bool> {
        if self.copied >= COPY_BYTES {
            return Ok(false);
        }
        let payload = landing_span(&transfer.request, self.landing)?;
        let place = self.local.span(transfer.local_offset, payload.bytes());
        let place = place.expect("a checked request is in bounds");
        self.streamer.get_or_insert_default().copy(place, payload);
        self.copied += payload.bytes();
        Ok(true)
    }
}
