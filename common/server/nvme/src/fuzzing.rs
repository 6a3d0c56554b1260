//! Plays a host's bytes through a TCP wire and whatever would follow it in a target.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use zcstore_os::{Event, Memory, Span};
use zcstore_protocol::control::VolumeId;
use zcstore_protocol::{Bounds, Geometry, Reply, Request, Status, Ticket};
use zcstore_transport::{Endpoint, Error, Responder, Result, TargetQueue, Transfer};

use crate::auth::{Chap, Host, Key, TlsIdentity};
use crate::tcp::{Stream, TcpWire};
use crate::{
    Controller, DiscoveryEntry, Exchange, Fabric, IoQueue, Namespace, Need, Port, Proof, Response,
    Subject, Usage,
};

const GEOMETRY: Geometry = Geometry {
    capacity: 1 << 20,
    block_size: 4096,
    io_alignment: 512,
    buffer_alignment: 512,
    max_transfer: 1 << 20,
    max_discard: 1 << 20,
    read_only: false,
};

/// More than any input needs once its last piece has been read.
const LAST_POLLS: usize = 1000;

/// What a queue becomes after its Connect command.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// It has to pass DH-HMAC-CHAP.
    Authentication,
    /// A discovery controller's admin queue.
    Discovery,
    /// That of a volume's controller.
    Admin,
    /// An I/O queue.
    Io,
}

/// Gives one piece for each read, and takes a little less than it is offered.
struct Script(VecDeque<Vec<u8>>, usize);

impl Stream for Script {
    fn receive(&mut self, first: Option<Span<'_>>, second: &mut [u8]) -> Result<usize> {
        let Some(piece) = self.0.front_mut() else {
            self.1 += 1;
            return if self.1 < LAST_POLLS { Ok(0) } else { Err(Error::Closed) };
        };
        let room = first.unwrap_or(second.into());
        let bytes = room.bytes().min(piece.len());
        room.part(0..bytes).write(piece.drain(..bytes).as_slice());
        self.0.pop_front_if(|piece| piece.is_empty());
        Ok(bytes)
    }

    fn waiting_bytes(&self) -> usize {
        self.0.front().map_or(0, Vec::len)
    }

    fn send(&mut self, spans: &mut dyn Iterator<Item = Span<'_>>, skip: usize) -> Result<usize> {
        Ok((spans.map(Span::bytes).sum::<usize>() - skip).div_ceil(2))
    }

    fn event(&self) -> Option<Event<'_>> {
        None
    }

    fn hang_up(&mut self) {}
}

/// Returns the error that has ended the queue, unless that waits for ever.
pub fn play<'a>(role: Role, pieces: impl Iterator<Item = &'a [u8]>) -> Result<()> {
    let pieces = VecDeque::from_iter(pieces.map(Vec::from));
    let (polls, now) = (pieces.len() + LAST_POLLS, Instant::now());
    let mut exchange = Exchange::new(Box::new(TcpWire::new(Box::new(Script(pieces, 0)))?));
    let mut first = (0..polls).map(|_| exchange.drive().and_then(|_| exchange.receive_connect()));
    let Some((capsule, connect)) = first.find_map(Result::transpose).transpose()? else {
        return Ok(());
    };
    exchange.respond(capsule, Response::connected(1, false));
    exchange.drive()?;
    let bounds = Bounds::new(GEOMETRY, [u64::MAX]);
    let namespace =
        Namespace { id: VolumeId([1; 16]), geometry: GEOMETRY, capacity: bounds.capacity.clone() };
    let host =
        Host { dhchap_key: Some(key()), dhchap_controller_key: Some(key()), ..Host::default() };
    let mut chap = Chap::new(&connect, &host).expect("the host has a key");
    let subject = match role {
        Role::Authentication => {
            for _ in 0..polls {
                exchange.drive()?;
                exchange
                    .receive()?
                    .map_or(Ok(()), |capsule| chap.answer(capsule, &mut exchange))?;
                assert!(!chap.has_passed(), "a host has passed without the key");
            }
            return Ok(());
        }
        Role::Io => {
            let queue =
                IoQueue::new(exchange, &connect, &namespace, Proof::default(), Arc::new(()));
            return serve(queue, &bounds, polls);
        }
        Role::Discovery => Subject::Discovery,
        Role::Admin => Subject::Volume(namespace, 4),
    };
    let port = Port { fabric: Fabric::Tcp, address: ([127, 0, 0, 1], 4420).into() };
    let entry = DiscoveryEntry { subsystem: connect.subsystem.clone(), port, needs_tls: false };
    let mut controller =
        Controller::new(exchange, connect, (1, Fabric::Tcp), subject, Some(chap), now);
    for _ in 0..polls {
        match controller.poll(now, Usage::default)? {
            Some(Need::Listing) => controller.list(vec![entry.clone(); 3], now),
            Some(Need::Reset | Need::Shutdown) => controller.note_stopped(),
            Some(Need::Poll) => {}
            None => controller.note_change(),
        }
    }
    Ok(())
}

/// Does what a worker does for a volume in memory. Each request must be one that it would accept.
fn serve(mut queue: IoQueue, bounds: &Bounds, polls: usize) -> Result<()> {
    queue.set_memory(Memory::sparse(GEOMETRY.capacity as usize)?, true)?;
    let (mut requests, mut tickets) = ([Request::probe(); 16], [Ticket(0); 16]);
    let (mut waiting, mut writes) = (Vec::new(), std::collections::HashMap::new());
    for _ in 0..polls {
        queue.progress()?;
        let count = queue.receive(&mut requests)?;
        for &request in &requests[..count] {
            let request =
                bounds.check(request).expect("a command is checked before it becomes a request");
            match request.operation().has_payload() {
                true => waiting.push(Transfer {
                    ticket: Ticket(request.tag.slot),
                    request,
                    local_offset: request.volume_offset.0,
                }),
                false => _ = queue.reply(&[Reply::new(request.tag, Status::OK)])?,
            }
        }
        let started = queue.start(&waiting)?;
        for Transfer { ticket, request, .. } in waiting.drain(..started) {
            match request.operation().modifies() {
                true => assert!(writes.insert(ticket.0, request.tag).is_none()),
                false => _ = queue.reply(&[Reply::new(request.tag, Status::OK)])?,
            }
        }
        let count = queue.reap(&mut tickets);
        for tag in tickets[..count].iter().filter_map(|ticket| writes.remove(&ticket.0)) {
            queue.reply(&[Reply::new(tag, Status::OK)])?;
        }
        queue.flush()?;
        queue.arm()?;
    }
    Ok(())
}

/// Looks for the key of a TLS identity.
pub fn derive_tls_key(identity: &[u8]) -> Option<Vec<u8>> {
    TlsIdentity::parse(identity)?.derive(&key())
}

fn key() -> Key {
    Key { secret: vec![7; 32], hash: None }
}
