//! The data path of the `tcp` fabric at the target.

use std::collections::VecDeque;
use std::task::Poll;

use zcstore_os::{Event, Memory, Splicer};
use zcstore_protocol::control::{Blob, Role};
use zcstore_protocol::{Depth, IdTable, Operation, Reply, Request, Tag};
use zerocopy::IntoBytes;

use super::frame::{Head, LANDING_BYTES};
use super::record::Secret;
use super::rendezvous::{ExpectedStream, Invitation};
use super::socket::Socket;
use super::stream::{Placement, Reader, Recipient, Writer};
use crate::push::{self, LandingCopier};
use crate::{Armed, Backlog, Endpoint, Error, Responder, Result, TargetQueue, Ticket, Transfer};

/// The places of the two memories.
const LOCAL: usize = 0;
const LANDING: usize = 1;

pub struct TargetStream {
    expected: ExpectedStream,
    /// If the stream is to be encrypted.
    secret: Option<Secret>,
    socket: Option<Socket>,
    memories: IdTable<Memory>,
    writer: Writer<Reply, Ticket>,
    reader: Reader<Request, Option<Ticket>>,
    inbox: Inbox,
}

struct Inbox {
    requests: Backlog<Request>,
    /// The writes whose payloads were asked for, which must come in this order.
    fetching: VecDeque<(Tag, Placement<Option<Ticket>>)>,
    finished: Backlog<Ticket>,
    landing: Memory,
}

impl TargetStream {
    pub fn new(
        depth: Depth,
        expected: ExpectedStream,
        secret: Option<Secret>,
        local: Memory,
    ) -> Result<Self> {
        let landing = Memory::sparse(LANDING_BYTES as usize)?;
        let credits = depth.credits();
        let inbox = Inbox {
            requests: Backlog::new(credits),
            fetching: VecDeque::with_capacity(credits),
            finished: Backlog::new(credits),
            landing: landing.clone(),
        };
        let (writer, reader) = (Writer::new(depth), Reader::new(depth));
        let memories = [local, landing].into_iter().collect();
        Ok(Self { expected, secret, socket: None, memories, writer, reader, inbox })
    }
}

impl TargetQueue for TargetStream {
    fn note_local_is_volume(&mut self) {
        self.writer.send_by_reference(Splicer::of_thread());
    }

    fn start(&mut self, transfers: &[Transfer]) -> Result<usize> {
        let local = self.memories.get(LOCAL).expect("it is never taken out");
        let mut copier = LandingCopier::new(self.memories.get(LANDING), local);
        for (index, transfer) in transfers.iter().enumerate() {
            let &Transfer { ticket, request, local_offset: offset } = transfer;
            let bytes = request.length as usize;
            match (request.operation(), request.landing) {
                (Operation::Read, _) if !self.writer.has_room_for_payload() => return Ok(index),
                (Operation::Read, _) => self.writer.add_payload(
                    request.tag,
                    Placement { memory: LOCAL, offset, bytes, token: ticket },
                ),
                // Only a relay that sends payload unasked, and reads nothing, gets this far.
                (_, 0) if !self.writer.head.has_room_for_fetch() => return Ok(index),
                (_, 0) => {
                    self.writer.head.fetches.push(request.tag);
                    self.inbox.fetching.push_back((
                        request.tag,
                        Placement { memory: LOCAL, offset, bytes, token: Some(ticket) },
                    ));
                }
                _ if copier.copy(transfer)? => self.inbox.finished.push(ticket),
                _ => return Ok(index),
            }
        }
        Ok(transfers.len())
    }

    fn reap(&mut self, finished: &mut [Ticket]) -> usize {
        self.inbox.finished.pop_into(finished)
    }
}

impl Responder for TargetStream {
    fn receive(&mut self, requests: &mut [Request]) -> Result<usize> {
        Ok(self.inbox.requests.pop_into(requests))
    }

    fn reply(&mut self, replies: &[Reply]) -> Result<usize> {
        Ok(self.writer.head.add_messages(replies.iter().copied()))
    }
}

impl Endpoint for TargetStream {
    fn poll_address(&mut self) -> Poll<Result<Blob>> {
        let token = self.expected.token();
        Poll::Ready(Ok(Blob(match self.secret {
            Some(secret) => Invitation { token, secret }.as_bytes().into(),
            None => token.into(),
        })))
    }

    fn poll_open(&mut self) -> Poll<Result<()>> {
        if self.socket.is_none()
            && let Some(stream) = self.expected.take()
        {
            let socket = self.socket.insert(Socket::new(stream));
            if let Some(secret) = &self.secret {
                socket.encrypt(secret, Role::Target, Role::Relay);
            }
        }
        if self.socket.is_some() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn progress(&mut self) -> Result<bool> {
        let socket = self.socket.as_mut().ok_or(Error::Closed)?;
        self.reader.receive(socket, &self.memories, &mut self.inbox)
    }

    fn flush(&mut self) -> Result<()> {
        let socket = self.socket.as_mut().ok_or(Error::Closed)?;
        self.writer
            .send(socket, &self.memories, |ticket| self.inbox.finished.push(ticket))
            .map(drop)
    }

    fn arm(&mut self) -> Result<Armed> {
        let has_work = !self.inbox.requests.is_empty() || !self.inbox.finished.is_empty();
        let can_sleep = self.reader.can_sleep() && self.writer.can_sleep() && !has_work;
        Ok(if can_sleep { Armed::Yes } else { Armed::Busy })
    }

    fn event(&self) -> Option<Event<'_>> {
        self.socket.as_ref().map(Socket::event)
    }

    fn poll_close(&mut self) -> Poll<()> {
        if let Some(socket) = &self.socket {
            socket.hang_up();
        }
        Poll::Ready(())
    }
}

/// A payload that was fetched has a ticket. A pushed one is ahead of its request, and has none.
impl Recipient<Request, Option<Ticket>> for Inbox {
    fn place(
        &mut self,
        tag: Tag,
        requests: &mut std::slice::Iter<'_, Request>,
    ) -> Result<Placement<Option<Ticket>>> {
        if let Some((_, placement)) = self.fetching.pop_front_if(|(expected, _)| *expected == tag) {
            return Ok(placement);
        }
        let Some(write) = requests.find(|it| it.tag == tag && it.landing > 0 && it.length > 0)
        else {
            return Err(Error::peer("sent a payload that was not the next one asked for"));
        };
        let bytes = push::landing_span(write, Some(&self.landing))?.bytes();
        Ok(Placement { memory: LANDING, offset: (write.landing - 1).into(), bytes, token: None })
    }

    fn deliver(
        &mut self,
        head: &Head<Request>,
        landed: impl Iterator<Item = Option<Ticket>>,
    ) -> Result<()> {
        landed.flatten().for_each(|ticket| self.finished.push(ticket));
        head.messages.iter().try_for_each(|&request| self.requests.admit(request))
    }
}
