//! One NVMe/TCP queue: from PDUs to commands and their data, and back.

use std::collections::VecDeque;
use std::io;
use std::task::Poll;

use zcstore_os::{Event, Memory, Span, Streamer};
use zcstore_transport::{Error, Result};
use zerocopy::FromZeros;

use super::inbox::Inbox;
use super::outbox::Outbox;
use super::pdu::{self, DIGEST_BYTES, MAX_DATA_BYTES, Parsed, Part, Pdu, Terms, Violation};
use super::stream::Stream;
use crate::command::{Command, Completion};
use crate::nqn::Nqn;
use crate::status::Status;
use crate::wire::{Delivery, Direction, Fabric, MAX_ENTRIES, MAX_TRANSFER, Place, Slot, Wire};

/// The type of a descriptor whose data travels in PDUs of its own.
const TRANSPORT_DATA: u8 = 0x5A;

/// How much is read beyond the data that can go straight to its place. More would be copied twice.
const READ_AHEAD_BYTES: usize = 2048;
/// Below this size, data that was asked for costs less to copy than to read by itself.
const WORTH_A_READ: u32 = 32 << 10;

/// A read that ends inside a PDU has caught the host in the middle of a batch. It is given this many
/// more to finish, unless ample commands have come, since it would send shorter batches ever after.
const MORE_READS: usize = 8;
const AMPLE_COMMANDS: usize = 32;

/// A queue on any [`Stream`].
pub struct TcpWire {
    stream: Box<dyn Stream>,
    terms: Option<Terms>,
    scratch: Memory,
    given: Option<Memory>,
    inbox: Inbox,
    outbox: Outbox,
    /// By slot.
    commands: Box<[Held]>,
    free: Vec<Slot>,
    /// Those whose completions are in the outbox. A host that reads none cannot make that grow.
    completed: Vec<Slot>,
    arrived: VecDeque<Slot>,
    /// The in-capsule data that has been given a place, and is copied there in one batch.
    copies: Vec<(Slot, Place)>,
    fetched: VecDeque<Slot>,
    delivered: VecDeque<Slot>,
    /// The command whose data is next in the stream, and how much of that.
    incoming: Option<(Slot, u32)>,
    /// How many long fetches are under way.
    long_fetches: usize,
    is_drained: bool,
}

#[derive(Clone, Copy)]
struct Held {
    command: Command,
    /// Where the data goes that an R2T has asked for, and how much of it has come.
    fetch: Option<(Place, u32)>,
}

impl TcpWire {
    /// One whose host has yet to send anything.
    pub fn new(stream: Box<dyn Stream>) -> io::Result<Self> {
        let slots = usize::from(MAX_ENTRIES) + 1;
        Ok(Self {
            stream,
            terms: None,
            scratch: Memory::sparse(MAX_TRANSFER as usize)?,
            given: None,
            inbox: Inbox::new(slots),
            outbox: Outbox::new(),
            commands: vec![Held { command: Command::new_zeroed(), fetch: None }; slots].into(),
            // Until it is widened: enough for a command beside the event requests that are held.
            free: (0..8).rev().map(Slot).collect(),
            completed: Vec::with_capacity(slots),
            arrived: VecDeque::with_capacity(slots),
            copies: Vec::with_capacity(slots),
            fetched: VecDeque::with_capacity(slots),
            delivered: VecDeque::with_capacity(slots),
            incoming: None,
            long_fetches: 0,
            is_drained: false,
        })
    }

    #[inline]
    fn terms(&self) -> Terms {
        self.terms.unwrap_or_default()
    }

    /// Makes one read, and returns whether it brought anything.
    fn read(&mut self) -> Result<bool> {
        let first = self.place_for_waiting_data();
        let is_direct = !self.terms().has_data_digest && self.stream.tls_host().is_none();
        let most = if self.long_fetches > 0 && is_direct { READ_AHEAD_BYTES } else { usize::MAX };
        let room = self.inbox.room();
        let most = most.min(room.len());
        // It is full of commands that have no slot. Whatever frees one also brings us back here.
        self.is_drained = true;
        if most == 0 {
            return Ok(false);
        }
        let span = first.map(|place| place.span(&self.scratch, self.given.as_ref()));
        let received = self.stream.receive(span, &mut room[..most])?;
        let placed = received.min(span.map_or(0, Span::bytes));
        self.inbox.note_received(received - placed);
        self.note_placed(placed as u32);
        self.is_drained = received == 0;
        Ok(received > 0)
    }

    /// Where the sectors that wait in the stream go. The inbox may have the start of the first.
    fn place_for_waiting_data(&mut self) -> Option<Place> {
        let ((slot, due), held) = (self.incoming?, self.inbox.unread().len());
        let ready = whole_sectors(held + self.stream.waiting_bytes(), due);
        let rest = ready.checked_sub(held).filter(|&rest| rest > 0)?;
        self.place_unread(slot, held);
        self.commands[slot.index()].next(rest as u32)
    }

    #[inline]
    fn place_unread(&mut self, slot: Slot, bytes: usize) {
        if let Some(place) = self.commands[slot.index()].next(bytes as u32) {
            place.span(&self.scratch, self.given.as_ref()).write(&self.inbox.unread()[..bytes]);
        }
        self.inbox.consume(bytes);
        self.note_placed(bytes as u32);
    }

    /// Takes as much of the inbox as it can.
    #[inline]
    fn parse(&mut self) -> std::result::Result<bool, Violation> {
        loop {
            if let Some((slot, due)) = self.incoming {
                let bytes = whole_sectors(self.inbox.unread().len(), due);
                self.place_unread(slot, bytes);
                if self.incoming.is_some() {
                    return Ok(true);
                }
                self.inbox.consume(usize::from(self.terms().has_data_digest) * DIGEST_BYTES);
            }
            let Some(parsed) = pdu::parse(self.inbox.unread(), self.terms)? else {
                return Ok(true);
            };
            match parsed.pdu {
                Pdu::Command(command) => {
                    if !self.is_whole(&parsed, Fabric::Tcp.in_capsule_bytes() as usize)? {
                        return Ok(true);
                    }
                    let Some(slot) = self.free.pop() else { return Ok(true) };
                    self.commands[slot.index()] = Held { command, fetch: None };
                    self.inbox.keep(slot, parsed.data_offset, parsed.data_bytes);
                    self.inbox.consume(parsed.bytes);
                    self.arrived.push_back(slot);
                }
                Pdu::Data(part) => {
                    let slot = self.check_part(&part, &parsed)?;
                    // No byte may reach a volume before its digest has been checked.
                    let is_ready = match self.terms().has_data_digest {
                        true => self.is_whole(&parsed, MAX_DATA_BYTES)?,
                        false => self.inbox.unread().len() >= parsed.data_offset,
                    };
                    if !is_ready {
                        return Ok(true);
                    }
                    self.inbox.consume(parsed.data_offset);
                    self.incoming = Some((slot, part.bytes.get()));
                }
                Pdu::Greeting(terms) => {
                    self.terms.insert(terms).write_greeting(&mut self.outbox.bytes);
                    self.inbox.consume(parsed.bytes);
                }
                Pdu::Termination => return Ok(false),
            }
        }
    }

    /// Whether all of a PDU has arrived. Its data is then sound.
    #[inline]
    fn is_whole(
        &mut self,
        parsed: &Parsed,
        most_data: usize,
    ) -> std::result::Result<bool, Violation> {
        if parsed.data_bytes > most_data || parsed.bytes > self.inbox.capacity() {
            return Err(Violation::Limit);
        }
        let Some(rest) = self.inbox.unread().get(parsed.data_offset..parsed.bytes) else {
            return Ok(false);
        };
        let (data, digest) = rest.split_at(parsed.data_bytes);
        if digest.is_empty() || pdu::digest(data) == digest {
            Ok(true)
        } else {
            Err(Violation::Digest)
        }
    }

    /// The command that an H2CData PDU is the next part for.
    fn check_part(&self, part: &Part, parsed: &Parsed) -> std::result::Result<Slot, Violation> {
        let slot = Slot(part.transfer.get());
        let Some(Held { command, fetch: Some((place, received)) }) =
            self.commands.get(slot.index())
        else {
            return Err(Violation::Sequence);
        };
        let bytes = part.bytes.get();
        if command.id != part.command || bytes as usize != parsed.data_bytes {
            Err(Violation::Header)
        } else if part.offset.get() != *received || !(1..=place.bytes - received).contains(&bytes) {
            Err(Violation::Range)
        } else {
            Ok(slot)
        }
    }

    #[inline]
    fn note_placed(&mut self, bytes: u32) {
        let Some((slot, due)) = self.incoming else { return };
        self.incoming = (bytes < due).then(|| (slot, due - bytes));
        let fetch = &mut self.commands[slot.index()].fetch;
        if let Some((place, _)) = fetch.take_if(|(place, received)| {
            *received += bytes;
            *received == place.bytes
        }) {
            self.long_fetches -= usize::from(place.bytes >= WORTH_A_READ);
            self.fetched.push_back(slot);
        }
    }

    fn copy_in_capsule_data(&mut self) {
        let mut streamer = Streamer::default();
        for (slot, place) in self.copies.drain(..) {
            let start = self.commands[slot.index()].command.data.address.get() as usize;
            let data = &mut self.inbox.data(slot)[start..][..place.bytes as usize];
            streamer.copy(place.span(&self.scratch, self.given.as_ref()), data.into());
            self.inbox.release(slot);
            self.fetched.push_back(slot);
        }
    }

    fn take_in(&mut self) -> Result<()> {
        match self.parse() {
            Ok(true) => Ok(()),
            Ok(false) => Err(Error::peer("has found a fault in our PDUs, and ended the queue")),
            Err(violation) => {
                violation.write_termination(&mut self.outbox.bytes);
                // The queue ends whether or not the host hears why.
                let _ = self.outbox.send(
                    &mut *self.stream,
                    (&self.scratch, self.given.as_ref()),
                    &mut self.delivered,
                );
                Err(Error::peer(violation))
            }
        }
    }
}

/// How much of the data that is `due` may go to its place, once `bytes` have come. The place can be
/// the volume, and a stream that is cut must tear no sector.
#[inline]
fn whole_sectors(bytes: usize, due: u32) -> usize {
    if bytes >= due as usize { due as usize } else { bytes - bytes % 512 }
}

impl Held {
    /// Where the next bytes of its fetch go.
    #[inline]
    fn next(&self, bytes: u32) -> Option<Place> {
        self.fetch.map(|(place, received)| Place {
            offset: place.offset + u64::from(received),
            bytes,
            ..place
        })
    }
}

impl Wire for TcpWire {
    fn tls_host(&self) -> Option<Nqn> {
        self.stream.tls_host().cloned()
    }

    fn scratch(&self) -> &Memory {
        &self.scratch
    }

    fn widen(&mut self) {
        self.free.splice(0..0, (8..=MAX_ENTRIES).rev().map(Slot));
        self.inbox.widen();
        self.stream.widen();
    }

    fn set_memory(&mut self, memory: Memory, is_volume: bool) -> Result<()> {
        (self.given, self.outbox.may_splice) = (Some(memory), is_volume);
        Ok(())
    }

    fn progress(&mut self) -> Result<bool> {
        let has_heard = self.read()?;
        self.take_in()?;
        for _ in 0..if has_heard { MORE_READS } else { 0 } {
            if self.inbox.unread().is_empty() || self.arrived.len() >= AMPLE_COMMANDS {
                break;
            }
            self.read()?;
            self.take_in()?;
        }
        Ok(has_heard)
    }

    fn has_command(&self) -> bool {
        !self.arrived.is_empty()
    }

    fn receive(&mut self) -> Option<(Slot, Command)> {
        self.arrived.pop_front().map(|slot| (slot, self.commands[slot.index()].command))
    }

    fn check(
        &self,
        slot: Slot,
        bytes: u32,
        direction: Direction,
    ) -> std::result::Result<(), Status> {
        let data = &self.commands[slot.index()].command.data;
        match data.kind {
            TRANSPORT_DATA if data.length() == bytes => Ok(()),
            TRANSPORT_DATA => Err(Status::INVALID_SGL_LENGTH),
            _ if data.is_in_capsule() && direction == Direction::FromHost => {
                data.check_in_capsule(bytes, self.inbox.data_bytes(slot))
            }
            _ => Err(Status::INVALID_SGL_TYPE),
        }
    }

    fn fetch(&mut self, slot: Slot, place: Place) -> bool {
        let (terms, held) = (self.terms(), &mut self.commands[slot.index()]);
        if !held.command.data.is_in_capsule() {
            held.fetch = Some((place, 0));
            self.long_fetches += usize::from(place.bytes >= WORTH_A_READ);
            let part = Part::whole(held.command.id.get(), slot.0, place.bytes);
            terms.write_r2t(&mut self.outbox.bytes, &part);
        } else {
            self.copies.push((slot, place));
        }
        true
    }

    fn deliver(
        &mut self,
        slot: Slot,
        Delivery { place, completion, is_implied }: Delivery,
    ) -> bool {
        if !self.outbox.has_room_for_read() {
            return false;
        }
        let (terms, part) = (self.terms(), Part::whole(completion.id.get(), 0, place.bytes));
        terms.write_data_header(&mut self.outbox.bytes, &part, is_implied);
        // A volume's pages could change between their digest and their sending.
        if terms.has_data_digest || self.stream.tls_host().is_some() {
            let copy = self.outbox.add_copy(slot, place.span(&self.scratch, self.given.as_ref()));
            let digest = terms.has_data_digest.then(|| pdu::digest(copy));
            self.outbox.bytes.extend(digest.into_iter().flatten());
        } else {
            self.outbox.add_payload(slot, place);
        }
        if !is_implied {
            terms.write_response(&mut self.outbox.bytes, &completion);
        }
        self.inbox.release(slot);
        true
    }

    fn complete(&mut self, slot: Slot, completion: Completion) {
        self.terms().write_response(&mut self.outbox.bytes, &completion);
        self.inbox.release(slot);
        self.completed.push(slot);
    }

    fn reap(&mut self) -> Option<Slot> {
        if !self.copies.is_empty() {
            self.copy_in_capsule_data();
        }
        self.fetched
            .pop_front()
            .or_else(|| self.delivered.pop_front().inspect(|&slot| self.free.push(slot)))
    }

    fn flush(&mut self) -> Result<()> {
        if !self.outbox.is_empty() {
            let memories = (&self.scratch, self.given.as_ref());
            self.outbox.send(&mut *self.stream, memories, &mut self.delivered)?;
        }
        if self.outbox.is_empty() {
            self.free.append(&mut self.completed);
        }
        Ok(())
    }

    fn is_sending(&self) -> bool {
        !self.outbox.is_empty()
    }

    fn arm(&mut self) -> Result<bool> {
        // A slot may have been freed for a command that has been read already.
        let before = self.inbox.unread().len();
        self.take_in()?;
        let has_work = self.inbox.unread().len() < before
            || !self.fetched.is_empty()
            || !self.delivered.is_empty();
        self.is_drained &= !has_work;
        Ok(self.is_drained && (self.outbox.is_empty() || self.outbox.is_blocked))
    }

    fn event(&self) -> Option<Event<'_>> {
        self.stream.event()
    }

    fn poll_close(&mut self) -> Poll<()> {
        self.stream.hang_up();
        Poll::Ready(())
    }
}
