//! An I/O queue, as a fabric's queue at the target. The target's data path does the rest.

mod proof;
pub mod translate;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;

use zcstore_os::{Event, Memory};
use zcstore_protocol::{
    self as protocol, Depth, Operation, RegionId, RegionOffset, Reply, Request, Tag, VolumeOffset,
};
use zcstore_transport::{Armed, Endpoint, Responder, Result, TargetQueue, Ticket, Transfer};

pub use self::proof::Proof;
use self::proof::Witness;
use self::translate::{Blocks, Extent, RANGE_BYTES, Work, status_of};
use crate::command::Command;
use crate::connect::Connect;
use crate::controller::Namespace;
use crate::exchange::Exchange;
use crate::status::Status;
use crate::wire::{
    Completions, Delivery, Direction, MAX_ENTRIES, Place, SCRATCH_BYTES, Slot, Wire,
};

/// One of a controller's I/O queues.
pub struct IoQueue {
    wire: Box<dyn Wire>,
    completions: Completions,
    depth: Depth,
    blocks: Blocks,
    proof: Proof,
    witness: Witness,
    /// By slot.
    commands: Box<[InFlight]>,
    /// The discards whose lists have yet to be fetched, each with how much its host sends.
    unlisted: VecDeque<(Slot, Place, u32)>,
    /// The commands whose next request is due.
    continued: VecDeque<Slot>,
    moved: Vec<Ticket>,
    /// It shows the controller that the queue is still there.
    _lease: Arc<()>,
}

/// A command. One with a long range, or with several, becomes a series of requests.
#[derive(Clone)]
struct InFlight {
    id: u16,
    operation: Operation,
    flags: u8,
    /// What has yet to be requested, from the last to the first.
    extents: Vec<Extent>,
    transfer: Option<Moving>,
}

#[derive(Clone, Copy)]
enum Moving {
    Payload(Ticket),
    List(Place),
}

impl IoQueue {
    /// Takes over a queue that has been authenticated, and whose answers have left.
    pub fn new(
        exchange: Exchange,
        connect: &Connect,
        namespace: &Namespace,
        proof: Proof,
        lease: Arc<()>,
    ) -> Self {
        let Exchange { mut wire, completions, .. } = exchange;
        wire.widen();
        let slots = usize::from(MAX_ENTRIES) + 1;
        let unused = InFlight {
            id: 0,
            operation: Operation::Flush,
            flags: 0,
            extents: Vec::new(),
            transfer: None,
        };
        Self {
            wire,
            completions,
            depth: connect.depth(),
            blocks: namespace.blocks(),
            proof,
            witness: Witness::new(connect.entries),
            commands: vec![unused; slots].into(),
            unlisted: VecDeque::new(),
            continued: VecDeque::with_capacity(slots),
            moved: Vec::with_capacity(slots),
            _lease: lease,
        }
    }

    /// How many requests it can have in flight.
    pub fn depth(&self) -> Depth {
        self.depth
    }

    /// Gives it the memory for payload. This may block.
    pub fn set_memory(&mut self, memory: Memory, is_volume: bool) -> Result<()> {
        self.wire.set_memory(memory, is_volume)
    }

    /// Whether it has a command, and whether its event will tell of more. It takes none, and so serves
    /// a controller that is not active.
    pub fn peek(&mut self) -> Result<(bool, bool)> {
        // If the host has hung up since it sent that, the second look shows it.
        self.wire.progress()?;
        self.wire.progress()?;
        self.wire.flush()?;
        let is_asleep = self.wire.arm()?;
        Ok((self.wire.has_command(), is_asleep))
    }

    /// Has the host send its commands on another path. The next [`Self::peek`] tells it.
    pub fn turn_away(&mut self) {
        while let Some((slot, _)) = self.take_command() {
            self.complete(slot, Status::PATH_INACCESSIBLE);
        }
    }

    #[inline]
    fn take_command(&mut self) -> Option<(Slot, Command)> {
        let (slot, command) = self.wire.receive()?;
        self.completions.note_command();
        self.commands[slot.index()].id = command.id.get();
        Some((slot, command))
    }

    /// Returns the command's first request, unless that has to wait or there is none.
    #[inline]
    fn begin(
        &mut self,
        slot: Slot,
        command: &Command,
    ) -> std::result::Result<Option<Request>, Status> {
        if !self.proof.is_given() && self.witness.is_new(command) {
            self.proof.give();
        }
        let work = self.blocks.translate(command)?;
        let (operation, extent, flags) = match work {
            Work::Request(operation, extent, flags) => (operation, extent, flags),
            Work::Discard(_) => (Operation::Discard, Extent::default(), 0),
            Work::Nothing => return Err(Status::SUCCESS),
        };
        // What a late read or flush does, nobody can see.
        if operation.modifies() && !self.proof.is_given() {
            self.proof.ask();
            return Err(Status::TRANSIENT_TRANSPORT_ERROR);
        }
        let held = &mut self.commands[slot.index()];
        (held.operation, held.flags) = (operation, flags);
        held.extents.clear();
        match (work, operation) {
            (Work::Discard(bytes), _) => {
                // Linux sends room for the longest list, however few ranges it has.
                let check = |sent| self.wire.check(slot, sent, Direction::FromHost).map(|()| sent);
                let sent = check(bytes).or_else(|_| check(SCRATCH_BYTES))?;
                let offset = u64::from(slot.0) * u64::from(SCRATCH_BYTES);
                self.unlisted.push_back((slot, Place { is_scratch: true, offset, bytes }, sent));
                return Ok(None);
            }
            (_, Operation::Read) => {
                self.wire.check(slot, extent.bytes as u32, Direction::ToHost)?
            }
            (_, Operation::Write) => {
                self.wire.check(slot, extent.bytes as u32, Direction::FromHost)?
            }
            _ => {}
        }
        Ok(Some(self.request(slot, extent)))
    }

    /// The request for as much of an extent as the volume takes at once.
    #[inline]
    fn request(&mut self, slot: Slot, Extent { offset, bytes }: Extent) -> Request {
        let held = &mut self.commands[slot.index()];
        let length = bytes.min(self.blocks.geometry.max_discard.into());
        if length < bytes {
            held.extents.push(Extent { offset: offset + length, bytes: bytes - length });
        }
        Request {
            tag: Tag { slot: slot.0, generation: 0 },
            length: length as u32,
            opcode: held.operation.into(),
            flags: held.flags,
            region: RegionId(0),
            landing: 0,
            region_offset: RegionOffset(0),
            volume_offset: VolumeOffset(offset),
        }
    }

    #[inline]
    fn complete(&mut self, slot: Slot, status: Status) {
        self.wire.complete(slot, self.completions.make(self.commands[slot.index()].id, status, 0));
    }

    #[inline]
    fn go_on(&mut self, slot: Slot, status: Status) {
        match status == Status::SUCCESS && !self.commands[slot.index()].extents.is_empty() {
            true => self.continued.push_back(slot),
            false => self.complete(slot, status),
        }
    }

    /// Nothing of a list is discarded unless all of it is sound.
    fn read_list(&mut self, slot: Slot, place: Place) -> Status {
        let mut list = [0; SCRATCH_BYTES as usize];
        let list = &mut list[..place.bytes as usize];
        place.span(self.wire.scratch(), None).read(list);
        for entry in list.as_chunks::<RANGE_BYTES>().0 {
            match self.blocks.range(entry) {
                Ok(Extent { bytes: 0, .. }) => {}
                Ok(extent) => self.commands[slot.index()].extents.push(extent),
                Err(status) => return status,
            }
        }
        Status::SUCCESS
    }

    #[inline]
    fn collect_moved(&mut self) {
        while let Some(&(slot, place, bytes)) = self.unlisted.front()
            && self.wire.fetch(slot, Place { bytes, ..place })
        {
            self.commands[slot.index()].transfer = Some(Moving::List(place));
            self.unlisted.pop_front();
        }
        while let Some(slot) = self.wire.reap() {
            match self.commands[slot.index()].transfer.take() {
                Some(Moving::Payload(ticket)) => self.moved.push(ticket),
                Some(Moving::List(place)) => {
                    let status = self.read_list(slot, place);
                    self.go_on(slot, status);
                }
                None => {}
            }
        }
    }
}

impl TargetQueue for IoQueue {
    fn start(&mut self, transfers: &[Transfer]) -> Result<usize> {
        for (index, &Transfer { ticket, request, local_offset }) in transfers.iter().enumerate() {
            let slot = Slot(request.tag.slot);
            let held = &mut self.commands[slot.index()];
            let place = Place { is_scratch: false, offset: local_offset, bytes: request.length };
            if request.operation() == Operation::Read {
                let completion = self.completions.make(held.id, Status::SUCCESS, 0);
                let is_implied = self.completions.may_imply();
                if !self.wire.deliver(slot, Delivery { place, completion, is_implied }) {
                    return Ok(index);
                }
                self.completions.note_delivery(is_implied);
            } else if !self.wire.fetch(slot, place) {
                return Ok(index);
            }
            held.transfer = Some(Moving::Payload(ticket));
        }
        Ok(transfers.len())
    }

    fn reap(&mut self, finished: &mut [Ticket]) -> usize {
        self.collect_moved();
        let count = self.moved.len().min(finished.len());
        finished[..count].copy_from_slice(&self.moved[..count]);
        self.moved.drain(..count);
        count
    }
}

impl Responder for IoQueue {
    fn receive(&mut self, requests: &mut [Request]) -> Result<usize> {
        let mut count = 0;
        while count < requests.len() {
            let request = if let Some(slot) = self.continued.pop_front() {
                self.commands[slot.index()].extents.pop().map(|extent| self.request(slot, extent))
            } else if let Some((slot, command)) = self.take_command() {
                self.begin(slot, &command).unwrap_or_else(|status| {
                    self.complete(slot, status);
                    None
                })
            } else {
                break;
            };
            if let Some(request) = request {
                requests[count] = request;
                count += 1;
            }
        }
        Ok(count)
    }

    fn reply(&mut self, replies: &[Reply]) -> Result<usize> {
        for &Reply { tag, status, .. } in replies {
            let slot = Slot(tag.slot);
            match (status, self.commands[slot.index()].operation) {
                // Its completion has followed its data.
                (protocol::Status::OK, Operation::Read) => {}
                (status, operation) => self.go_on(slot, status_of(status, operation)),
            }
        }
        Ok(replies.len())
    }
}

impl Endpoint for IoQueue {
    fn progress(&mut self) -> Result<bool> {
        let has_heard = self.wire.progress()?;
        self.collect_moved();
        Ok(has_heard)
    }

    fn flush(&mut self) -> Result<()> {
        self.collect_moved();
        self.wire.flush()
    }

    fn arm(&mut self) -> Result<Armed> {
        let has_work =
            self.wire.has_command() || !self.continued.is_empty() || !self.moved.is_empty();
        Ok(match has_work || !self.wire.arm()? {
            true => Armed::Busy,
            false if self.wire.event().is_none() || !self.unlisted.is_empty() => Armed::NoEvent,
            false => Armed::Yes,
        })
    }

    fn event(&self) -> Option<Event<'_>> {
        self.wire.event()
    }

    fn poll_close(&mut self) -> Poll<()> {
        self.wire.poll_close()
    }
}
