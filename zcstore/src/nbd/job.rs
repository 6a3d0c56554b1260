//! One NBD request, cut into parts that are each one zcstore request at a time.

use std::ops::Range;

use smallvec::SmallVec;
use zcstore_client::{Buffer, Geometry, Request, Unwritten};

use super::pool::Pool;
use super::wire::{Command, Errno, Header, REPLY_BYTES};

/// Names a client. An export never uses one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClientId(pub u64);

pub struct Job {
    pub client: ClientId,
    pub header: Header,
    pub parts: SmallVec<[Part; 1]>,
    pub unfinished: usize,
    pub error: Option<Errno>,
    pub reply: [u8; REPLY_BYTES],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Read,
    Write,
    Flush,
    Discard,
    Zero,
    /// The first half of changing part of a block: reading the block.
    PatchRead,
    /// The second: writing it back.
    PatchWrite,
}

/// Where a part's buffer is.
#[derive(Default)]
pub enum Payload {
    /// It has none, or the queue has it.
    #[default]
    Away,
    Here(Buffer),
    /// It went with its connection. A write's data can still be read.
    Lost(Option<Unwritten>),
}

pub struct Part {
    pub action: Action,
    /// Whole blocks of the volume.
    pub offset: u64,
    pub length: usize,
    /// The bytes of those that the client asked for.
    pub window: Range<usize>,
    pub payload: Payload,
    /// The client's bytes, while the buffer holds the rest of their block.
    patch: Vec<u8>,
}

impl Job {
    /// One that is answered without reaching the volume.
    pub fn refused(client: ClientId, header: Header, error: Errno) -> Self {
        let (parts, reply) = Default::default();
        Self { client, header, parts, unfinished: 0, error: Some(error), reply }
    }

    /// The parts of a request that has passed its check. They have no buffers yet.
    pub fn new(client: ClientId, header: Header, geometry: Geometry) -> Self {
        let (unit, longest) = (geometry.io_alignment as u64, Pool::longest(geometry));
        let mut parts = SmallVec::new();
        let wanted = header.offset..header.offset.saturating_add(header.length.into());
        let mut cover = |action, bytes: Range<u64>, step: usize| {
            let end = if bytes.is_empty() { 0 } else { bytes.end.next_multiple_of(unit) };
            for offset in (bytes.start / unit * unit..end).step_by(step) {
                let length = (end - offset).min(step as u64);
                let window = bytes.start.saturating_sub(offset) as usize
                    ..length.min(bytes.end - offset) as usize;
                parts.push(Part::new(action, offset, length as usize, window));
            }
        };
        let inner = |wanted: &Range<u64>| {
            let start = wanted.start.next_multiple_of(unit).min(wanted.end);
            start..(wanted.end / unit * unit).max(start)
        };
        match header.command {
            Command::Read => cover(Action::Read, wanted, longest),
            Command::Trim => cover(Action::Discard, inner(&wanted), geometry.max_discard),
            Command::Write | Command::WriteZeroes => {
                let whole = inner(&wanted);
                cover(Action::PatchRead, wanted.start..whole.start, longest);
                match header.command {
                    Command::Write => cover(Action::Write, whole.clone(), longest),
                    _ => cover(Action::Zero, whole.clone(), geometry.max_discard),
                }
                cover(Action::PatchRead, whole.end..wanted.end, longest);
            }
            _ => parts.push(Part::new(Action::Flush, 0, 0, 0..0)),
        }
        Self {
            client,
            header,
            unfinished: parts.len(),
            parts,
            error: None,
            reply: [0; REPLY_BYTES],
        }
    }

    /// Gives each part its buffer, unless there are too few.
    pub fn equip(&mut self, pool: &mut Pool) -> bool {
        let needs_buffer =
            |part: &Part| matches!(part.action, Action::Read | Action::Write | Action::PatchRead);
        if !pool.covers(self.parts.iter().filter(|it| needs_buffer(it)).map(|it| it.length)) {
            return false;
        }
        for part in self.parts.iter_mut().filter(|it| needs_buffer(it)) {
            part.payload = Payload::Here(pool.take(part.length));
            if self.header.command == Command::WriteZeroes {
                part.bytes_mut().fill(0);
            }
        }
        true
    }

    /// All that the client is sent, in order.
    pub fn answer(&self) -> impl Iterator<Item = &[u8]> {
        let has_data = self.header.command == Command::Read && self.error.is_none();
        let data = if has_data { &self.parts[..] } else { &[] };
        [&self.reply[..]].into_iter().chain(data.iter().map(Part::bytes))
    }
}

impl Part {
    fn new(action: Action, offset: u64, length: usize, window: Range<usize>) -> Self {
        let (payload, patch) = Default::default();
        Self { action, offset, length, window, payload, patch }
    }

    /// The client's bytes, while the buffer is here.
    pub fn bytes(&self) -> &[u8] {
        if let Payload::Here(buffer) = &self.payload { &buffer[self.window.clone()] } else { &[] }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.payload {
            Payload::Here(buffer) => &mut buffer[self.window.clone()],
            _ => &mut [],
        }
    }

    /// Whether it changes the volume, or is about to.
    pub fn modifies(&self) -> bool {
        !matches!(self.action, Action::Read | Action::Flush)
    }

    pub fn covers(&self, block: u64) -> bool {
        (self.offset..self.offset + self.length as u64).contains(&block)
    }

    /// Its next request, which takes the buffer.
    pub fn request(&mut self, header: &Header) -> Request {
        if self.action == Action::PatchRead && self.patch.is_empty() {
            self.patch = self.bytes().into();
        }
        let &mut Self { offset, length, .. } = self;
        let request = match (self.action, std::mem::take(&mut self.payload)) {
            (Action::Read | Action::PatchRead, Payload::Here(it)) => {
                return Request::read(offset, it).length(length);
            }
            (Action::Write | Action::PatchWrite, Payload::Here(it)) => {
                Request::write(offset, it).length(length)
            }
            (Action::Flush, _) => return Request::flush(),
            (Action::Discard, _) => Request::discard(offset, length),
            (Action::Zero, _) if header.wants_no_hole() => {
                Request::write_zeroes(offset, length).keep_allocated()
            }
            (Action::Zero, _) => Request::write_zeroes(offset, length),
            _ => unreachable!("a lost buffer is replaced before anything more is submitted"),
        };
        if header.is_forced() { request.force_unit_access() } else { request }
    }

    /// The block has been read.
    pub fn apply_patch(&mut self) {
        let patch = std::mem::take(&mut self.patch);
        self.bytes_mut().copy_from_slice(&patch);
        (self.patch, self.action) = (patch, Action::PatchWrite);
    }

    /// Moves to a new connection's buffer. A patch starts again, since its block may have changed.
    pub fn rehouse(&mut self, pool: &mut Pool) {
        let old = match &self.payload {
            Payload::Away => return,
            Payload::Here(buffer) => &buffer[..self.length],
            Payload::Lost(unwritten) => unwritten.as_ref().map_or(&[][..], |it| &it[..self.length]),
        };
        let mut new = pool.take(self.length);
        new[..old.len()].copy_from_slice(old);
        self.payload = Payload::Here(new);
        if self.action == Action::PatchWrite {
            self.action = Action::PatchRead;
        }
    }
}
