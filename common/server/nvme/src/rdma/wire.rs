//! One NVMe/RDMA queue. Each slot is one receive, which is posted again with its command's completion.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::Poll;
use std::thread::JoinHandle;

use zcstore_os::{Event, Memory, Poller, spawn_thread};
use zcstore_transport::{Error, Result};
use zcstore_verbs::{
    CmConnection, CmRequest, Domain, PeerAccess, Purpose, QueuePair, QueuePairConfig, Registration,
    Remote, WorkQueues,
};
use zerocopy::{FromZeros, IntoBytes};

use crate::command::{Command, Completion, Descriptor};
use crate::status::Status;
use crate::wire::{Delivery, Direction, Fabric, Place, SCRATCH_BYTES, Slot, Wire};

/// The types of a descriptor with a key. The second asks us to invalidate the key, which the host does
/// itself if we do not.
const KEYED: [u8; 2] = [0x40, 0x4F];

/// Room for a discovery log of 127 entries.
const LEAST_SCRATCH_BYTES: usize = 128 << 10;

/// The protection domain of all queues on one device. A peer can reach nothing in it.
pub struct SharedDomain {
    domain: Arc<Domain>,
    /// Each registration counts against the memlock limit, so a memory volume has one.
    volumes: Mutex<Vec<Weak<Registration>>>,
}

impl SharedDomain {
    pub fn new(domain: Arc<Domain>) -> Self {
        Self { domain, volumes: Mutex::default() }
    }

    fn register(&self, memory: Memory, is_volume: bool) -> io::Result<Arc<Registration>> {
        if !is_volume {
            memory.prefer_huge_pages();
            return Ok(Registration::new(&self.domain, memory, Purpose::Staging)?.into());
        }
        let mut volumes = self.volumes.lock().unwrap_or_else(PoisonError::into_inner);
        volumes.retain(|volume| volume.strong_count() > 0);
        let mut known = volumes.iter().filter_map(Weak::upgrade);
        if let Some(same) = known.find(|volume| volume.memory().as_ptr() == memory.as_ptr()) {
            return Ok(same);
        }
        let registration = Arc::new(Registration::new(&self.domain, memory, Purpose::Volume)?);
        volumes.push(Arc::downgrade(&registration));
        Ok(registration)
    }
}

/// All that the device holds for a queue. Dropping it may block.
pub struct Pair {
    connection: Option<CmConnection>,
    /// Before the memory that it uses.
    work: WorkQueues,
    scratch: Registration,
    given: Option<Arc<Registration>>,
    domain: Arc<SharedDomain>,
    entries: u16,
}

pub struct RdmaWire {
    /// Until it is closed.
    pair: Option<Pair>,
    closing: Option<JoinHandle<()>>,
    scratch: Memory,
    /// Watches the completion queue and the connection.
    poller: Poller,
    /// By slot.
    commands: Box<[Held]>,
    arrived: VecDeque<Slot>,
    /// In order, each with the number of the work that ends it.
    moving: VecDeque<(u64, Slot)>,
    copied: VecDeque<Slot>,
    /// The completions that the send queue has no room for yet.
    unsent: VecDeque<(Slot, Completion)>,
}

#[derive(Clone, Copy)]
struct Held {
    command: Command,
    in_capsule_bytes: usize,
    is_moving: bool,
}

fn capsule_bytes() -> u32 {
    size_of::<Command>() as u32 + Fabric::Rdma.in_capsule_bytes()
}

fn capsule_offset(slot: Slot) -> u64 {
    u64::from(slot.0) * u64::from(capsule_bytes())
}

fn sends(entries: u16) -> usize {
    WorkQueues::sends_needed(3 * usize::from(entries))
}

/// The host's memory that a descriptor with a key stands for, and its length.
fn remote(&Descriptor { address, details: [a, b, c, key @ ..], .. }: &Descriptor) -> (Remote, u32) {
    (
        Remote { address: address.get(), key: u32::from_le_bytes(key) },
        u32::from_le_bytes([a, b, c, 0]),
    )
}

impl Pair {
    pub fn accept(mut self, request: CmRequest) -> io::Result<RdmaWire> {
        let mut reply = [0; 32];
        reply[2..4].copy_from_slice(&self.entries.to_le_bytes());
        let (poller, slots) = (Poller::new()?, usize::from(self.entries));
        let connection = request.accept(self.work.pair(), &reply)?;
        poller.watch(connection.event(), 0)?;
        poller.watch(self.work.event(), 0)?;
        self.connection = Some(connection);
        let unused = Held { command: Command::new_zeroed(), in_capsule_bytes: 0, is_moving: false };
        Ok(RdmaWire {
            scratch: self.scratch.memory().clone(),
            pair: Some(self),
            closing: None,
            poller,
            commands: vec![unused; slots].into(),
            arrived: VecDeque::with_capacity(slots),
            moving: VecDeque::with_capacity(slots),
            copied: VecDeque::with_capacity(slots),
            unsent: VecDeque::with_capacity(slots),
        })
    }

    fn push_rdma(&mut self, direction: zcstore_verbs::Direction, place: Place, data: &Descriptor) {
        let local = if place.is_scratch { Some(&self.scratch) } else { self.given.as_deref() };
        let local = local.expect("a place lies inside its memory");
        self.work.push_rdma(direction, local, place.offset, place.bytes, remote(data).0);
    }

    /// Each entry of the send queue has a buffer of its own, behind the receives.
    fn push_completion(&mut self, slot: Slot, completion: &Completion) {
        let (entry, bytes) =
            (self.work.pushed() % sends(self.entries) as u64, size_of::<Completion>());
        let offset = capsule_offset(Slot(self.entries)) + entry * bytes as u64;
        self.work
            .buffer()
            .span(offset, bytes)
            .expect("the buffer has room")
            .write(completion.as_bytes());
        self.work.push_receive(capsule_offset(slot), capsule_bytes());
        self.work.push_send(offset, bytes as u32);
    }
}

impl RdmaWire {
    /// Makes a queue pair for a request, with its receives posted. This blocks.
    pub fn prepare(
        domain: Arc<SharedDomain>,
        request: &CmRequest,
        entries: u16,
    ) -> io::Result<Pair> {
        let config = QueuePairConfig {
            port: request.port(),
            pkey_index: 0,
            sends: sends(entries),
            receives: entries.into(),
            max_message: domain.domain.device().port(request.port())?.max_message,
            peer_access: PeerAccess::None,
        };
        let buffer_bytes =
            capsule_offset(Slot(entries)) as usize + config.sends * size_of::<Completion>();
        let mut work = WorkQueues::new(QueuePair::new(&domain.domain, config)?, buffer_bytes)?;
        (0..entries)
            .for_each(|slot| work.push_receive(capsule_offset(Slot(slot)), capsule_bytes()));
        work.post()?;
        let scratch = Memory::sparse(
            (usize::from(entries) * SCRATCH_BYTES as usize).max(LEAST_SCRATCH_BYTES),
        )?;
        let scratch = Registration::new(&domain.domain, scratch, Purpose::Staging)?;
        Ok(Pair { connection: None, work, scratch, given: None, domain, entries })
    }

    fn note_moving(&mut self, slot: Slot, number: u64) {
        self.commands[slot.index()].is_moving = true;
        self.moving.push_back((number, slot));
    }

    fn has_moved(&self) -> bool {
        let completed = self.pair.as_ref().map_or(0, |pair| pair.work.completed());
        self.moving.front().is_some_and(|&(number, _)| number <= completed)
    }
}

impl Wire for RdmaWire {
    fn scratch(&self) -> &Memory {
        &self.scratch
    }

    fn set_memory(&mut self, memory: Memory, is_volume: bool) -> Result<()> {
        let pair = self.pair.as_mut().ok_or(Error::Closed)?;
        pair.given = Some(pair.domain.register(memory, is_volume).map_err(Error::Local)?);
        Ok(())
    }

    fn progress(&mut self) -> Result<bool> {
        let work = &mut self.pair.as_mut().ok_or(Error::Closed)?.work;
        let (buffer, mut is_short) = (work.buffer().clone(), false);
        let polled = work.poll(|message| {
            let slot = Slot((message.offset / u64::from(capsule_bytes())) as u16);
            let held = &mut self.commands[slot.index()];
            let span = buffer.span(message.offset, size_of::<Command>());
            span.expect("a receive is in the buffer").read(held.command.as_mut_bytes());
            held.in_capsule_bytes = message.bytes.saturating_sub(size_of::<Command>());
            is_short |= message.bytes < size_of::<Command>();
            self.arrived.push_back(slot);
        });
        match polled.map_err(Error::Local)? {
            Ok(_) if is_short => Err(Error::peer("sent a capsule that is shorter than a command")),
            Ok(has_heard) => Ok(has_heard),
            Err(error) => Err(Error::Unreachable(format!("cannot be reached: {error}"))),
        }
    }

    /// A slot's next command can overtake the acknowledgement of its last one's data.
    fn has_command(&self) -> bool {
        self.arrived.front().is_some_and(|slot| !self.commands[slot.index()].is_moving)
    }

    fn receive(&mut self) -> Option<(Slot, Command)> {
        let slot = self.has_command().then(|| self.arrived.pop_front())??;
        Some((slot, self.commands[slot.index()].command))
    }

    fn check(
        &self,
        slot: Slot,
        bytes: u32,
        direction: Direction,
    ) -> std::result::Result<(), Status> {
        let Held { command: Command { data, .. }, in_capsule_bytes, .. } =
            &self.commands[slot.index()];
        if data.is_in_capsule() && direction == Direction::FromHost {
            data.check_in_capsule(bytes, *in_capsule_bytes)
        } else if !KEYED.contains(&data.kind) {
            Err(Status::INVALID_SGL_TYPE)
        } else if remote(data).1 != bytes {
            Err(Status::INVALID_SGL_LENGTH)
        } else {
            Ok(())
        }
    }

    fn fetch(&mut self, slot: Slot, place: Place) -> bool {
        let (Some(pair), data) = (&mut self.pair, self.commands[slot.index()].command.data) else {
            return false;
        };
        if data.is_in_capsule() {
            let offset = capsule_offset(slot) + size_of::<Command>() as u64 + data.address.get();
            let source = pair.work.buffer().span(offset, place.bytes as usize);
            let given = pair.given.as_ref().map(|given| given.memory());
            place.span(&self.scratch, given).copy_from(source.expect("it has been checked"));
            self.copied.push_back(slot);
        } else if pair.work.room() == 0 {
            return false;
        } else {
            pair.push_rdma(zcstore_verbs::Direction::FromPeer, place, &data);
            let number = pair.work.pushed();
            self.note_moving(slot, number);
        }
        true
    }

    fn deliver(&mut self, slot: Slot, Delivery { place, completion, .. }: Delivery) -> bool {
        let Some(pair) = self.pair.as_mut().filter(|pair| pair.work.room() >= 2) else {
            return false;
        };
        pair.push_rdma(
            zcstore_verbs::Direction::ToPeer,
            place,
            &self.commands[slot.index()].command.data,
        );
        let number = pair.work.pushed();
        pair.push_completion(slot, &completion);
        self.note_moving(slot, number);
        true
    }

    fn complete(&mut self, slot: Slot, completion: Completion) {
        self.unsent.push_back((slot, completion));
    }

    fn reap(&mut self) -> Option<Slot> {
        self.copied.pop_front().or_else(|| {
            let (_, slot) = self.has_moved().then(|| self.moving.pop_front())??;
            self.commands[slot.index()].is_moving = false;
            Some(slot)
        })
    }

    fn flush(&mut self) -> Result<()> {
        let pair = self.pair.as_mut().ok_or(Error::Closed)?;
        while let Some((slot, completion)) = self.unsent.pop_front_if(|_| pair.work.room() > 0) {
            pair.push_completion(slot, &completion);
        }
        if !self.moving.is_empty() {
            pair.work.signal_last();
        }
        pair.work.post().map_err(Error::Local)
    }

    fn is_sending(&self) -> bool {
        !self.unsent.is_empty() || self.pair.as_ref().is_none_or(|pair| pair.work.room() < 2)
    }

    fn arm(&mut self) -> Result<bool> {
        self.poller.collect(false, |_| {});
        let pair = self.pair.as_mut().ok_or(Error::Closed)?;
        if !pair.connection.as_ref().is_some_and(CmConnection::is_open) {
            return Err(Error::Closed);
        }
        pair.work.arm().map_err(Error::Local)?;
        Ok(!self.progress()? && !self.has_moved() && self.copied.is_empty())
    }

    fn event(&self) -> Option<Event<'_>> {
        Some(self.poller.event())
    }

    fn poll_close(&mut self) -> Poll<()> {
        if let Some(pair) = self.pair.take() {
            // If there is no thread, it has been dropped here.
            self.closing = spawn_thread("nvme-close", move || drop(pair)).ok();
        }
        if self.closing.as_ref().is_none_or(JoinHandle::is_finished) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }
}

impl Drop for RdmaWire {
    fn drop(&mut self) {
        let _ = self.poll_close();
    }
}
