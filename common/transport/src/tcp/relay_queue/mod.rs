//! The data path of the `tcp` fabric at the relay, which does here what an RDMA NIC would: it
//! lets the target at a request's buffer, and at nothing else.

use std::collections::VecDeque;
use std::io::{ErrorKind, Write};
use std::sync::Arc;
use std::task::Poll;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use zcstore_os::{Doing, Event, Memory, Splicer};
use zcstore_protocol::control::{Blob, Preamble, Purpose, Role};
use zcstore_protocol::{
    Checked, Depth, IdTable, Operation, RegionId, Reply, Request, SlotTable, Status, Tag,
};

use super::bounce;
use super::frame::{Head, LANDING_BYTES};
use super::rendezvous::{Invitation, Token};
use super::socket::Socket;
use super::stream::{Placement, Reader, Recipient, WORTH_A_FRAME, Writer};
use crate::push::{LandingAllocator, forwarded};
use crate::{Armed, Backlog, Endpoint, Error, FabricRegion, Requester, Result, Route, WriteMode};

/// The longest write for which a round trip costs more than a copy at the target.
const WORTH_PUSHING: u32 = 32 << 10;

pub struct RelayStream {
    socket: Socket,
    route: Route,
    /// The part of the preamble and the token that is still to be sent.
    greeting: Vec<u8>,
    regions: IdTable<Memory>,
    writer: Writer<Request, Tag>,
    reader: Reader<Reply, Tag>,
    requests: Requests,
    mode: WriteMode,
    allocator: LandingAllocator,
    /// The most requests that have lately been in flight.
    recent_depth: usize,
    /// The target has taken payload since the last call to `progress`.
    payload_taken: bool,
}

/// The requests in flight, as far as their payload is concerned.
struct Requests {
    slots: SlotTable<(Payload, Placement<Tag>)>,
    fetched: VecDeque<Placement<Tag>>,
    replies: Backlog<Reply>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Payload {
    Unmoved(Operation),
    Moving,
    Moved,
}

impl RelayStream {
    pub fn new(
        depth: Depth,
        route: Route,
        mode: WriteMode,
        splicer: Option<Arc<Splicer>>,
    ) -> Result<Self> {
        let family = if route.peer.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(family, SocketType::STREAM, flags, None);
        let socket = Socket::new(socket.doing("create a socket")?.into());
        socket.stream.set_nodelay(true)?;
        let requests = Requests {
            slots: SlotTable::new(depth),
            fetched: VecDeque::with_capacity(depth.get()),
            replies: Backlog::new(depth.credits()),
        };
        let (mut writer, reader) = (Writer::new(depth), Reader::new(depth));
        // The initiator leaves a buffer alone until its reply, which the target sends after it has
        // taken the payload.
        writer.send_by_reference(splicer);
        let greeting = Preamble::clear(Purpose::Data).encode().into();
        Ok(Self {
            socket,
            route,
            greeting,
            regions: IdTable::default(),
            writer,
            reader,
            requests,
            mode,
            allocator: LandingAllocator::new(LANDING_BYTES, depth),
            recent_depth: 0,
            payload_taken: false,
        })
    }
}

impl Requester<Checked> for RelayStream {
    fn connect(&mut self, peer: &Blob) -> Result<()> {
        self.greeting.extend(crate::read_blob::<Token>(peer)?);
        if self.route.encrypts {
            let Invitation { secret, .. } = crate::read_blob(peer)?;
            self.socket.encrypt(&secret, Role::Relay, Role::Target);
        }
        match net::connect(&self.socket.stream, &self.route.peer) {
            Err(Errno::INPROGRESS) => Ok(()),
            connected => Ok(connected.doing("open a data stream")?),
        }
    }

    fn submit(&mut self, requests: &[Checked]) -> Result<usize> {
        // The target answers a frame as a whole. With two under way, each end has one to work on.
        let in_flight = self.requests.slots.in_flight() + requests.len();
        self.recent_depth = in_flight.max(self.recent_depth.saturating_sub(1));
        let most = self.recent_depth.div_ceil(2).next_multiple_of(WORTH_A_FRAME);
        self.reader.batch = (most / 2).max(WORTH_A_FRAME);
        for (index, request) in requests.iter().enumerate() {
            let may_push = self.mode.favours(request, WORTH_PUSHING);
            if index == most
                || !self.writer.head.has_room_for_message()
                || (may_push && !self.writer.has_room_for_payload())
            {
                return Ok(index);
            }
            let placement = Placement {
                memory: request.region.index(),
                offset: request.region_offset.0,
                bytes: request.length as usize,
                token: request.tag,
            };
            let pushed_to = may_push.then(|| self.allocator.take(request)).flatten();
            self.writer.head.messages.push(forwarded(request, pushed_to));
            let mut payload = Payload::Unmoved(request.operation());
            if pushed_to.is_some() {
                self.writer.add_payload(request.tag, placement);
                payload = Payload::Moving;
            }
            self.requests.slots.begin(request.tag, (payload, placement)).map_err(Error::local)?;
        }
        Ok(requests.len())
    }

    fn probe(&mut self) -> Result<bool> {
        Ok(self.writer.head.add_messages([Request::probe()].into_iter()) == 1)
    }

    fn receive(&mut self, replies: &mut [Reply]) -> Result<usize> {
        let count = self.requests.replies.pop_into(replies);
        self.allocator.note_replies(&replies[..count]);
        Ok(count)
    }
}

impl Endpoint for RelayStream {
    fn set_region(&mut self, id: RegionId, region: Option<&FabricRegion>) -> Result<()> {
        self.regions.set(id.index(), region.and_then(FabricRegion::memory));
        if region.is_some_and(FabricRegion::is_borrowed) && !self.route.encrypts {
            bounce::provide(&mut self.regions)?;
        }
        Ok(())
    }

    fn poll_open(&mut self) -> Poll<Result<()>> {
        while !self.greeting.is_empty() {
            match self.socket.stream.write(&self.greeting) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Poll::Pending,
                sent => drop(self.greeting.drain(..sent?)),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn progress(&mut self) -> Result<bool> {
        let heard = self.reader.receive(&mut self.socket, &self.regions, &mut self.requests)?;
        if !self.requests.fetched.is_empty() {
            self.flush()?;
        }
        Ok(std::mem::take(&mut self.payload_taken) || heard)
    }

    fn flush(&mut self) -> Result<()> {
        let Requests { slots, fetched, .. } = &mut self.requests;
        while self.writer.has_room_for_payload()
            && let Some(placement) = fetched.pop_front()
        {
            self.writer.add_payload(placement.token, placement);
        }
        if let Some(payloads) = self.writer.payloads_to_splice() {
            bounce::copy_borrowed(payloads, &self.regions, &self.allocator)?;
        }
        self.payload_taken |=
            self.writer.send(&mut self.socket, &self.regions, |tag| moved(slots, tag))?;
        Ok(())
    }

    fn arm(&mut self) -> Result<Armed> {
        let Requests { fetched, replies, .. } = &self.requests;
        let has_work =
            !replies.is_empty() || (!fetched.is_empty() && self.writer.has_room_for_payload());
        let can_sleep = self.reader.can_sleep() && self.writer.can_sleep() && !has_work;
        Ok(if can_sleep { Armed::Yes } else { Armed::Busy })
    }

    fn event(&self) -> Option<Event<'_>> {
        Some(self.socket.event().awaiting_space(self.writer.is_blocked()))
    }

    fn poll_close(&mut self) -> Poll<()> {
        self.socket.hang_up();
        Poll::Ready(())
    }
}

fn moved(slots: &mut SlotTable<(Payload, Placement<Tag>)>, tag: Tag) {
    // A request stays in the table for as long as its payload is moving.
    if let Ok((payload, _)) = slots.get_mut(tag) {
        *payload = Payload::Moved;
    }
}

impl Requests {
    /// The buffer of a request of this kind, which the target may have once.
    fn claim(&mut self, tag: Tag, operation: Operation) -> Result<Placement<Tag>> {
        let (payload, placement) = self.slots.get_mut(tag)?;
        if std::mem::replace(payload, Payload::Moving) != Payload::Unmoved(operation) {
            return Err(Error::peer("reached for a buffer twice, or in the wrong direction"));
        }
        Ok(*placement)
    }
}

impl Recipient<Reply, Tag> for Requests {
    fn place(&mut self, tag: Tag, _: &mut std::slice::Iter<'_, Reply>) -> Result<Placement<Tag>> {
        self.claim(tag, Operation::Read)
    }

    fn deliver(&mut self, head: &Head<Reply>, landed: impl Iterator<Item = Tag>) -> Result<()> {
        landed.for_each(|tag| moved(&mut self.slots, tag));
        for &tag in &head.fetches {
            let placement = self.claim(tag, Operation::Write)?;
            self.fetched.push_back(placement);
        }
        for &reply in &head.messages {
            if reply.tag != Tag::PROBE {
                match (self.slots.finish(reply.tag)?.0, reply.status) {
                    (Payload::Moving, _)
                    | (Payload::Unmoved(Operation::Read | Operation::Write), Status::OK) => {
                        return Err(Error::peer("answered a request before its payload had moved"));
                    }
                    _ => {}
                }
            }
            self.replies.admit(reply)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
