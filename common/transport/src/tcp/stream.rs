//! Frames on a non-blocking socket, for either end. No call here waits, and each moves a bounded
//! amount, so a slow or stalled peer costs its worker's other queues nothing.

use std::iter::once;
use std::slice;
use std::sync::Arc;

use zcstore_os::{Memory, Span, Splicer, send_spans};
use zcstore_protocol::{Depth, IdTable, Tag};

use super::frame::{Head, MIN_HEAD_BYTES};
use super::socket::Socket;
use crate::{Error, Message, Result};

/// Payloads in one frame, and the bytes after which no more are added. A frame's messages take
/// effect only at its end, so smaller ones let the two ends overlap; larger ones save system calls.
const FRAME_PAYLOADS: usize = 32;
const FRAME_BYTES: usize = 256 << 10;

/// Fewer requests than this do not pay for a system call at each end.
pub const WORTH_A_FRAME: usize = 8;

/// The least that a frame's payloads must come to, in all and on average, for references to their
/// pages to cost less than a copy.
const WORTH_SPLICING: usize = 32 << 10;
const WORTH_SPLICING_EACH: usize = 4 << 10;

/// Where a payload lies, with what its queue wants back when it has been moved.
#[derive(Clone, Copy, Debug)]
pub struct Placement<T> {
    /// An index into the queue's memories.
    pub memory: usize,
    pub offset: u64,
    pub bytes: usize,
    pub token: T,
}

/// The payloads of one frame.
struct Payloads<T> {
    placements: Vec<Placement<T>>,
    bytes: usize,
}

impl<T: Copy> Payloads<T> {
    fn new(capacity: usize) -> Self {
        Self { placements: Vec::with_capacity(capacity), bytes: 0 }
    }

    fn push(&mut self, placement: Placement<T>) {
        self.bytes += placement.bytes;
        self.placements.push(placement);
    }

    fn spans<'a>(&self, memories: &'a IdTable<Memory>) -> impl Iterator<Item = Span<'a>> {
        self.placements.iter().map(|&Placement { memory, offset, bytes, .. }| {
            let span = memories.get(memory).and_then(|memory| memory.span(offset, bytes));
            span.expect("a checked request is in bounds")
        })
    }

    fn are_long(&self) -> bool {
        self.bytes >= WORTH_SPLICING.max(self.placements.len() * WORTH_SPLICING_EACH)
    }

    /// Borrowed pages are never spliced: a socket could still be reading them after they have been
    /// given back.
    fn are_worth_splicing(&self, memories: &IdTable<Memory>) -> bool {
        let is_borrowed = |placement: &Placement<T>| {
            memories.get(placement.memory).is_some_and(Memory::is_borrowed)
        };
        self.are_long() && !self.placements.iter().any(is_borrowed)
    }

    /// A copy that we have made ourselves finds zeros where a page has vanished, and goes on.
    fn check_pages(&self, memories: &IdTable<Memory>) -> Result<()> {
        let mut used =
            self.placements.iter().filter_map(|placement| memories.get(placement.memory));
        if used.any(Memory::has_faulted) { Err(Error::MemoryFault) } else { Ok(()) }
    }

    fn finish(&mut self) -> impl Iterator<Item = T> {
        self.bytes = 0;
        self.placements.drain(..).map(|placement| placement.token)
    }
}

/// The sending half: one frame being filled, and one going out.
pub struct Writer<M, T> {
    pub head: Head<M>,
    filling: Payloads<T>,
    wire_head: Vec<u8>,
    going: Payloads<T>,
    sent: usize,
    is_blocked: bool,
    splicer: Option<Arc<Splicer>>,
}

impl<M: Message, T: Copy> Writer<M, T> {
    pub fn new(depth: Depth) -> Self {
        let head = Head::new(depth);
        Self {
            wire_head: Vec::with_capacity(head.max_bytes()),
            head,
            filling: Payloads::new(FRAME_PAYLOADS),
            going: Payloads::new(FRAME_PAYLOADS),
            sent: 0,
            is_blocked: false,
            splicer: None,
        }
    }

    /// From now on a payload that has gone may still be read, until the peer has it.
    pub fn send_by_reference(&mut self, splicer: Option<Arc<Splicer>>) {
        self.splicer = splicer;
    }

    pub fn has_room_for_payload(&self) -> bool {
        self.filling.placements.len() < FRAME_PAYLOADS && self.filling.bytes < FRAME_BYTES
    }

    pub fn add_payload(&mut self, tag: Tag, placement: Placement<T>) {
        self.head.payloads.push(tag);
        self.filling.push(placement);
    }

    /// The next frame's payloads, if they are long enough to be spliced.
    pub fn payloads_to_splice(&mut self) -> Option<&mut [Placement<T>]> {
        (self.splicer.is_some() && self.filling.are_long()).then_some(&mut self.filling.placements)
    }

    /// Whether there is nothing to do until the socket's event signals.
    pub fn can_sleep(&self) -> bool {
        self.is_blocked || self.is_empty()
    }

    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    fn is_empty(&self) -> bool {
        self.wire_head.is_empty() && self.head.is_empty()
    }

    /// Sends what the socket takes, and passes on the tokens of the payloads that have gone.
    /// Returns whether a full socket took more, which only the peer can have brought about.
    pub fn send(
        &mut self,
        socket: &mut Socket,
        memories: &IdTable<Memory>,
        mut gone: impl FnMut(T),
    ) -> Result<bool> {
        let mut was_drained = false;
        while self.is_blocked || !self.is_empty() {
            if self.wire_head.is_empty() && !self.is_empty() {
                self.head.encode(&mut self.wire_head);
                std::mem::swap(&mut self.filling, &mut self.going);
            }
            let (whole, before) = (self.wire_head.len() + self.going.bytes, self.sent);
            let has_room = self.send_some(socket, memories)?;
            was_drained |= self.is_blocked && (has_room || self.sent > before);
            self.is_blocked = !has_room;
            if self.sent == whole {
                self.going.finish().for_each(&mut gone);
                self.wire_head.clear();
                self.sent = 0;
            }
            if self.is_blocked || self.sent > 0 {
                break;
            }
        }
        Ok(was_drained)
    }

    /// Makes one try at the rest of the frame that is going out. Returns `false` if the socket is full.
    fn send_some(&mut self, socket: &mut Socket, memories: &IdTable<Memory>) -> Result<bool> {
        if socket.is_encrypted() {
            return self.send_records(socket, memories);
        }
        let (head, payloads) = (self.wire_head.as_mut_slice(), self.going.spans(memories));
        let sent = match self.splicer.as_ref().filter(|_| self.going.are_worth_splicing(memories)) {
            // Finding out by a splice would take and drop a reference to every page.
            Some(_) if self.is_blocked && !socket.has_space() => None,
            Some(splicer) => splicer.send(&socket.stream, head, payloads, self.sent)?,
            None => send_spans(&socket.stream, once(head.into()).chain(payloads), self.sent)?,
        };
        self.sent += sent.unwrap_or(0);
        Ok(sent.is_some())
    }

    /// What is in a record counts as sent, although a full socket may still have to take it.
    fn send_records(&mut self, socket: &mut Socket, memories: &IdTable<Memory>) -> Result<bool> {
        let end = (self.wire_head.len() + self.going.bytes).min(self.sent + FRAME_BYTES);
        while let Some(sealer) = socket.emptied_sealer()? {
            if self.sent >= end {
                return Ok(true);
            }
            let spans =
                once(self.wire_head.as_mut_slice().into()).chain(self.going.spans(memories));
            let bytes = sealer.gather(spans, self.sent);
            self.going.check_pages(memories)?;
            sealer.seal(bytes);
            self.sent += bytes;
        }
        Ok(false)
    }
}

/// What a queue does with the frames that it is sent.
pub trait Recipient<M, T> {
    /// Where the payload of the request with this tag goes, if it is expected. `messages` are
    /// those of its frame that no earlier payload has looked at.
    fn place(&mut self, tag: Tag, messages: &mut slice::Iter<'_, M>) -> Result<Placement<T>>;

    /// A frame has arrived whole.
    fn deliver(&mut self, head: &Head<M>, landed: impl Iterator<Item = T>) -> Result<()>;
}

/// The receiving half.
pub struct Reader<M, T> {
    /// The head that is arriving, and how much of it has come and is known to be due.
    wire_head: Box<[u8]>,
    head_received: usize,
    head_expected: usize,
    /// The frame whose payloads are arriving.
    head: Head<M>,
    coming: Payloads<T>,
    payload_received: usize,
    is_drained: bool,
    /// Frames that have piled up are read until they have brought this many messages.
    pub batch: usize,
    /// What the present call has delivered.
    delivered_entries: usize,
    delivered_bytes: usize,
}

impl<M: Message, T: Copy> Reader<M, T> {
    pub fn new(depth: Depth) -> Self {
        let head = Head::new(depth);
        Self {
            wire_head: vec![0; head.max_bytes()].into(),
            head_received: 0,
            head_expected: MIN_HEAD_BYTES,
            head,
            coming: Payloads::new(depth.credits()),
            payload_received: 0,
            is_drained: false,
            batch: WORTH_A_FRAME,
            delivered_entries: 0,
            delivered_bytes: 0,
        }
    }

    /// Whether there is nothing to do until the socket's event signals.
    pub fn can_sleep(&self) -> bool {
        self.is_drained
    }

    /// Reads up to the end of one frame, or of several short ones that have piled up. Returns whether
    /// anything came.
    ///
    /// Each short frame would otherwise get a short one in answer, and batches would only ever shrink.
    pub fn receive(
        &mut self,
        socket: &mut Socket,
        memories: &IdTable<Memory>,
        recipient: &mut impl Recipient<M, T>,
    ) -> Result<bool> {
        (self.delivered_entries, self.delivered_bytes) = (0, 0);
        let mut heard = false;
        loop {
            let before = self.delivered_entries;
            heard |= self.receive_frame(socket, memories, recipient)?;
            let is_enough =
                self.delivered_entries >= self.batch || self.delivered_bytes >= FRAME_BYTES;
            let has_more = self.head_received > 0 || socket.has_unread();
            if self.delivered_entries == before || is_enough || !has_more {
                return Ok(heard);
            }
        }
    }

    fn receive_frame(
        &mut self,
        socket: &mut Socket,
        memories: &IdTable<Memory>,
        recipient: &mut impl Recipient<M, T>,
    ) -> Result<bool> {
        let mut heard = false;
        loop {
            if self.coming.bytes == 0 && self.head_received == self.head_expected {
                if self.parse_head(recipient)? && self.coming.bytes == 0 {
                    return self.deliver(recipient);
                }
                continue;
            }
            // Payloads are read together with the start of the next head.
            let head = Span::from(&mut self.wire_head[..self.head_expected]);
            let spans = self.coming.spans(memories).chain(once(head));
            let skip = self.payload_received + self.head_received;
            let count = socket.receive(spans, skip, self.coming.bytes == 0)?;
            self.is_drained = count.is_none();
            let Some(count) = count else { return Ok(heard) };
            heard = true;
            let of_payload = count.min(self.coming.bytes - self.payload_received);
            self.payload_received += of_payload;
            self.head_received += count - of_payload;
            if of_payload > 0 && self.payload_received == self.coming.bytes {
                self.coming.check_pages(memories)?;
                return self.deliver(recipient);
            } else if of_payload > 0 || self.head_received < self.head_expected {
                return Ok(true);
            }
        }
    }

    /// Returns whether the head was whole.
    fn parse_head(&mut self, recipient: &mut impl Recipient<M, T>) -> Result<bool> {
        self.head_expected = self.head.decode(&self.wire_head[..self.head_received])?;
        if self.head_received < self.head_expected {
            return Ok(false);
        }
        (self.head_received, self.head_expected) = (0, MIN_HEAD_BYTES);
        let mut messages = self.head.messages.iter();
        for &tag in &self.head.payloads {
            self.coming.push(recipient.place(tag, &mut messages)?);
        }
        Ok(true)
    }

    fn deliver(&mut self, recipient: &mut impl Recipient<M, T>) -> Result<bool> {
        self.delivered_entries += (self.head.messages.len() + self.head.fetches.len()).max(1);
        self.delivered_bytes += std::mem::take(&mut self.payload_received);
        recipient.deliver(&self.head, self.coming.finish()).map(|()| true)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;

    use zcstore_os::MemoryFile;
    use zcstore_protocol::Request;
    use zcstore_protocol::control::Role;

    use super::*;

    /// What the peer gets of a payload of ones that is overwritten with twos once it has gone.
    fn late_read(file: &MemoryFile) -> u8 {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut socket = Socket::new(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        let memories: IdTable<_> = [Memory::shared(file).unwrap()].into_iter().collect();
        let fill = |byte| {
            memories.get(0).unwrap().span(0, WORTH_SPLICING).unwrap().write(&[byte; WORTH_SPLICING])
        };
        let mut writer = Writer::<Request, ()>::new(Depth::new(1).unwrap());
        writer.send_by_reference(Splicer::of_thread());
        writer.add_payload(
            Tag::PROBE,
            Placement { memory: 0, offset: 0, bytes: WORTH_SPLICING, token: () },
        );
        fill(1);
        while !writer.is_empty() {
            writer.send(&mut socket, &memories, drop).unwrap();
        }
        fill(2);
        let mut frame = [0; MIN_HEAD_BYTES + 1];
        listener.accept().unwrap().0.read_exact(&mut frame).unwrap();
        frame[MIN_HEAD_BYTES]
    }

    #[test]
    fn a_page_that_has_vanished_is_not_encrypted_as_zeros() {
        let file = rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&file, 1 << 16).unwrap();
        let borrowed = MemoryFile::borrow(file.try_clone().unwrap(), 0, 1 << 16).unwrap();
        let memories: IdTable<_> = [Memory::shared(&borrowed).unwrap()].into_iter().collect();
        rustix::fs::ftruncate(&file, 0).unwrap();

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut socket = Socket::new(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        socket.encrypt(&[7; 32], Role::Relay, Role::Target);
        let mut writer = Writer::<Request, ()>::new(Depth::new(1).unwrap());
        writer.add_payload(Tag::PROBE, Placement { memory: 0, offset: 0, bytes: 64, token: () });
        assert!(matches!(writer.send(&mut socket, &memories, drop), Err(Error::MemoryFault)));
        drop(socket);
        assert_eq!(listener.accept().unwrap().0.read(&mut [0]).unwrap(), 0);
    }

    #[test]
    #[ignore = "needs vmsplice, which some containers forbid; .ci/run runs it"]
    fn only_the_initiators_own_memory_is_spliced() {
        let own = MemoryFile::create("test", WORTH_SPLICING).unwrap();
        let borrowed =
            MemoryFile::borrow(own.as_fd().try_clone_to_owned().unwrap(), 0, WORTH_SPLICING as u64);
        assert_eq!([late_read(&own), late_read(&borrowed.unwrap())], [2, 1]);
    }
}
