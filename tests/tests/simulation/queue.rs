//! The ends of a simulated queue, on either hop. They open and close late, and say "again".

use std::borrow::Borrow;
use std::task::Poll;

use zcstore_os::Event;
use zcstore_protocol::control::Blob;
use zcstore_protocol::{Reply, Request};
use zcstore_transport::{Armed, Endpoint, Requester, Responder, Result};

use crate::resources::{Counted, Kind};
use crate::timeline::{Time, ms, now, some_of, up_to};
use crate::wire::{Medium, Socket, export_handle, import_handle};

pub type RequestingEnd = End<Request, Reply>;
pub type RespondingEnd = End<Reply, Request>;

pub struct End<Out: 'static, In> {
    pub socket: Socket<Out, In>,
    address: Blob,
    unflushed: Vec<Out>,
    opens: Time,
    /// Only a server's end takes time to close: a killed initiator must not wait.
    closes: Option<Time>,
    _counted: Counted,
}

impl RequestingEnd {
    pub fn create(medium: Medium) -> Self {
        let (ours, theirs) = Socket::pair(medium);
        let closes = (medium == Medium::Ring).then(now);
        Self { address: export_handle(theirs), closes, ..Self::new(ours) }
    }
}

impl RespondingEnd {
    pub fn accept(address: &Blob) -> Self {
        Self::new(import_handle(address))
    }
}

impl<Out: Copy, In> End<Out, In> {
    fn new(socket: Socket<Out, In>) -> Self {
        Self {
            socket,
            address: Blob::default(),
            unflushed: Vec::new(),
            opens: now() + up_to(ms(15)),
            closes: None,
            _counted: Counted::new(Kind::QueueEnd),
        }
    }

    fn offer(&mut self, messages: &[impl Borrow<Out>]) -> usize {
        let count = some_of(messages.len());
        self.unflushed.extend(messages[..count].iter().map(|it| *it.borrow()));
        count
    }

    /// The peer's last messages are handed over before its leaving is reported.
    fn take(&mut self, messages: &mut [In]) -> Result<usize> {
        for (count, place) in messages.iter_mut().enumerate() {
            match self.socket.receive() {
                Ok(Some(message)) => *place = message,
                Err(error) if count == 0 => return Err(error),
                _ => return Ok(count),
            }
        }
        Ok(messages.len())
    }
}

impl<Out, In> Endpoint for End<Out, In> {
    fn poll_address(&mut self) -> Poll<Result<Blob>> {
        Poll::Ready(Ok(self.address.clone()))
    }

    fn poll_open(&mut self) -> Poll<Result<()>> {
        if now() < self.opens { Poll::Pending } else { Poll::Ready(Ok(())) }
    }

    fn flush(&mut self) -> Result<()> {
        self.unflushed.drain(..).for_each(|message| self.socket.send(message));
        Ok(())
    }

    fn arm(&mut self) -> Result<Armed> {
        Ok(self.socket.arm())
    }

    fn event(&self) -> Option<Event<'_>> {
        self.socket.notifier.event()
    }

    fn poll_close(&mut self) -> Poll<()> {
        if now() < *self.closes.get_or_insert_with(|| now() + up_to(ms(10))) {
            return Poll::Pending;
        }
        self.socket.close();
        Poll::Ready(())
    }
}

impl<R: Borrow<Request>> Requester<R> for RequestingEnd {
    fn submit(&mut self, requests: &[R]) -> Result<usize> {
        Ok(self.offer(requests))
    }

    fn probe(&mut self) -> Result<bool> {
        Ok(self.offer(&[Request::probe()]) == 1)
    }

    fn receive(&mut self, replies: &mut [Reply]) -> Result<usize> {
        self.take(replies)
    }
}

impl Responder for RespondingEnd {
    fn receive(&mut self, requests: &mut [Request]) -> Result<usize> {
        self.take(requests)
    }

    fn reply(&mut self, replies: &[Reply]) -> Result<usize> {
        Ok(self.offer(replies))
    }
}
