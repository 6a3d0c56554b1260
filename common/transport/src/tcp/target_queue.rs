//! The data path of the `tcp` fabric at the target.

use std::collections::VecDeque;
use std::task::Poll;

use zcstore_os::{Event, Memory};
use zcstore_protocol::control::Blob;
use zcstore_protocol::{Depth, Operation, Reply, Request, Tag};

use super::frame::Head;
use super::rendezvous::Appointment;
use super::stream::{Extent, Reader, Recipient, Socket, Writer};
use crate::{Armed, Backlog, Endpoint, Error, Responder, Result, TargetQueue, Ticket, Transfer};

pub struct TargetStream {
    appointment: Appointment,
    socket: Option<Socket>,
    local: [Memory; 1],
    writer: Writer<Reply, Ticket>,
    reader: Reader<Request, Ticket>,
    inbox: Inbox,
}

struct Inbox {
    requests: Backlog<Request>,
    /// The writes whose payloads were asked for, which must come in this order.
    fetching: VecDeque<(Tag, Extent<Ticket>)>,
    finished: Backlog<Ticket>,
}

impl TargetStream {
    pub fn new(depth: Depth, appointment: Appointment, local: Memory) -> Self {
        let credits = depth.credits();
        let inbox = Inbox {
            requests: Backlog::new(credits),
            fetching: VecDeque::with_capacity(credits),
            finished: Backlog::new(credits),
        };
        let (writer, reader) = (Writer::new(depth), Reader::new(depth));
        Self { appointment, socket: None, local: [local], writer, reader, inbox }
    }
}

impl TargetQueue for TargetStream {
    fn start(&mut self, transfers: &[Transfer]) -> Result<usize> {
        for (index, &Transfer { ticket, request, local_offset }) in transfers.iter().enumerate() {
            let bytes = request.length as usize;
            let extent = Extent { memory: 0, offset: local_offset, bytes, token: ticket };
            match request.operation() {
                Operation::Read if !self.writer.has_room_for_payload() => return Ok(index),
                Operation::Read => self.writer.add_payload(request.tag, extent),
                // Only a relay that sends payload unasked, and reads nothing, gets this far.
                _ if !self.writer.head.has_room_for_fetch() => return Ok(index),
                _ => {
                    self.writer.head.fetches.push(request.tag);
                    self.inbox.fetching.push_back((request.tag, extent));
                }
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
        Poll::Ready(Ok(Blob(self.appointment.token().into())))
    }

    fn poll_open(&mut self) -> Poll<Result<()>> {
        if self.socket.is_none() {
            self.socket = self.appointment.take().transpose()?.map(Socket);
        }
        if self.socket.is_some() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn progress(&mut self) -> Result<bool> {
        let socket = self.socket.as_ref().ok_or(Error::Closed)?;
        self.reader.receive(socket, &self.local, &mut self.inbox)
    }

    fn flush(&mut self) -> Result<()> {
        let socket = self.socket.as_ref().ok_or(Error::Closed)?;
        self.writer.send(socket, &self.local, |ticket| self.inbox.finished.push(ticket)).map(drop)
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
        self.socket.iter().for_each(Socket::hang_up);
        Poll::Ready(())
    }
}

impl Recipient<Request, Ticket> for Inbox {
    fn place(&mut self, tag: Tag) -> Result<Extent<Ticket>> {
        match self.fetching.pop_front() {
            Some((expected, extent)) if expected == tag => Ok(extent),
            _ => Err(Error::peer("sent a payload that was not the next one asked for")),
        }
    }

    fn deliver(
        &mut self,
        head: &Head<Request>,
        landed: impl Iterator<Item = Ticket>,
    ) -> Result<()> {
        landed.for_each(|ticket| self.finished.push(ticket));
        head.messages.iter().try_for_each(|&request| self.requests.admit(request))
    }
}
