//! One NBD request, as one request to the disk for each buffer that it needs.
//!
//! The disk takes any offset and length, but one buffer for each request, and it copies data that
//! does not line up with the blocks. So a request is spread over buffers here, in a way that does.

use std::ops::Range;

use smallvec::SmallVec;
use zcstore_client::{Buffer, Geometry, Request};

use super::buffers::{Buffers, LARGE_BYTES};
use super::header::{Command, Errno, Header};
use super::reply::Reply;

/// Names a client. An export never uses one twice, and a later client has a higher one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClientNumber(pub u64);

/// Names a request until its reply has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestId(pub usize);

pub struct NbdRequest {
    pub client: ClientNumber,
    pub header: Header,
    pub segments: SmallVec<[Segment; 1]>,
    pub unfinished: usize,
    pub error: Option<Errno>,
    pub reply: Reply,
}

pub struct Segment {
    pub offset: u64,
    pub length: usize,
    /// The bytes of those that the client asked for.
    pub window: Range<usize>,
    /// `None` if it needs none, or the disk has it.
    pub buffer: Option<Buffer>,
}

impl NbdRequest {
    /// One that is answered without reaching the volume.
    pub fn refused(client: ClientNumber, header: Header, error: Errno) -> Self {
        let (segments, reply) = Default::default();
        Self { client, header, segments, unfinished: 0, error: Some(error), reply }
    }

    /// The segments of a request that has passed its check. They have no buffers yet.
    pub fn new(client: ClientNumber, header: Header, geometry: Geometry) -> Self {
        let unit = geometry.io_alignment.min(LARGE_BYTES) as u64;
        let wanted = header.range();
        let mut segments = SmallVec::new();
        let mut cover = |bytes: Range<u64>, step: usize| {
            for offset in bytes.clone().step_by(step) {
                let length = (bytes.end - offset).min(step as u64);
                let window = wanted.start.saturating_sub(offset) as usize
                    ..length.min(wanted.end - offset) as usize;
                segments.push(Segment { offset, length: length as usize, window, buffer: None });
            }
        };
        match header.command {
            Command::Flush => {
                segments.push(Segment { offset: 0, length: 0, window: 0..0, buffer: None });
            }
            Command::BlockStatus => {}
            _ if wanted.is_empty() => {}
            Command::Read => {
                cover(wanted.start / unit * unit..wanted.end.next_multiple_of(unit), LARGE_BYTES);
            }
            Command::Write => {
                let boundary = wanted.start.next_multiple_of(unit).min(wanted.end);
                cover(wanted.start..boundary, LARGE_BYTES);
                cover(boundary..wanted.end, LARGE_BYTES);
            }
            _ => cover(wanted.clone(), usize::MAX),
        }
        let (unfinished, reply) = (segments.len(), Reply::new());
        Self { client, header, segments, unfinished, error: None, reply }
    }

    pub fn needs_buffers(&self) -> bool {
        matches!(self.header.command, Command::Read | Command::Write) && !self.segments.is_empty()
    }

    pub fn assign_buffers(&mut self, buffers: &mut Buffers) {
        for segment in &mut self.segments {
            segment.buffer = Some(buffers.take(segment.length));
        }
    }

    /// The disk's request for one segment, which takes its buffer.
    pub fn disk_request(&mut self, segment: usize) -> Request {
        let Segment { offset, length, ref mut buffer, .. } = self.segments[segment];
        let request = match (self.header.command, buffer.take()) {
            (Command::Read, Some(buffer)) => return Request::read(offset, buffer).length(length),
            (Command::Write, Some(buffer)) => Request::write(offset, buffer).length(length),
            (Command::Flush, _) => return Request::flush(),
            (Command::Trim, _) => Request::discard(offset, length),
            (Command::WriteZeroes, _) if self.header.wants_no_hole() => {
                Request::write_zeroes(offset, length).keep_allocated()
            }
            (Command::WriteZeroes, _) => Request::write_zeroes(offset, length),
            _ => {
                unreachable!("a request starts with all its buffers, and other commands make none")
            }
        };
        let request = if self.header.wants_fast_zero() { request.only_if_fast() } else { request };
        if self.header.is_forced() { request.force_unit_access() } else { request }
    }

    /// All that the client is sent, in order.
    pub fn answer(&self) -> impl Iterator<Item = &[u8]> {
        let has_data = self.header.command == Command::Read && self.error.is_none();
        let data = if has_data { &self.segments[..] } else { &[] };
        [&self.reply[..]].into_iter().chain(data.iter().map(Segment::bytes))
    }
}

impl Segment {
    /// The client's bytes, while the buffer is here.
    pub fn bytes(&self) -> &[u8] {
        self.buffer.as_ref().map_or(&[], |buffer| &buffer[self.window.clone()])
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.buffer.as_mut().map_or(&mut [], |buffer| &mut buffer[self.window.clone()])
    }
}
