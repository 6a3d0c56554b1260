//! A queue's stream, which is either clear or cut into [records](super::record).

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::ops::Range;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zcstore_os::{Event, Span, receive_spans, widen_receive_buffer};
use zcstore_protocol::control::Role;

use super::frame::MIN_HEAD_BYTES;
use super::record::{Opener, Sealer, Secret};
use super::spans::scatter;
use crate::{Error, Result};

/// With this much, a frame with a page of payload takes one system call, and so does a long head.
const READ_AHEAD_BYTES: usize = 2 * MIN_HEAD_BYTES + 4096;

/// A connected, non-blocking stream.
pub struct Socket {
    pub stream: TcpStream,
    sealer: Option<Box<Sealer>>,
    opener: Option<Box<Opener>>,
    /// What a clear stream has brought along with a head, and the part of it that is left.
    ahead: Box<[u8]>,
    unread: Range<usize>,
}

impl Socket {
    pub fn new(stream: TcpStream) -> Self {
        // Without it, a deep queue is only slower.
        let _ = widen_receive_buffer(&stream);
        let ahead = vec![0; READ_AHEAD_BYTES].into();
        Self { stream, sealer: None, opener: None, ahead, unread: 0..0 }
    }

    /// From now on, frames travel in records.
    pub fn encrypt(&mut self, secret: &Secret, ours: Role, theirs: Role) {
        self.sealer = Some(Sealer::new(secret, ours).into());
        self.opener = Some(Opener::new(secret, theirs).into());
    }

    pub fn is_encrypted(&self) -> bool {
        self.sealer.is_some()
    }

    /// Sends what is left of the last record, and returns the sealer once all of that has gone.
    pub fn emptied_sealer(&mut self) -> Result<Option<&mut Sealer>> {
        while let Some(sealer) = self.sealer.as_mut().filter(|sealer| !sealer.unsent().is_empty()) {
            match unless_blocked(self.stream.write(sealer.unsent()))? {
                Some(bytes) => sealer.note_sent(bytes),
                None => return Ok(None),
            }
        }
        Ok(self.sealer.as_deref_mut())
    }

    /// Receives into `spans`, less their first `skip` bytes. Returns how many bytes came; `None` if
    /// there are none yet. If they are only a head, more may be read and kept for the next call.
    pub fn receive<'a>(
        &mut self,
        spans: impl Iterator<Item = Span<'a>>,
        skip: usize,
        is_head: bool,
    ) -> Result<Option<usize>> {
        let Some(opener) = &mut self.opener else {
            if self.unread.is_empty() && !is_head {
                return unless_ended(receive_spans(&self.stream, spans, skip)?);
            } else if self.unread.is_empty() {
                let read = unless_ended(unless_blocked(self.stream.read(&mut self.ahead))?)?;
                self.unread = 0..read.unwrap_or(0);
            }
            let bytes = scatter(&self.ahead[self.unread.clone()], spans, skip);
            self.unread.start += bytes;
            return Ok(Some(bytes).filter(|&bytes| bytes > 0));
        };
        while !opener.open()? {
            match unless_ended(unless_blocked(self.stream.read(opener.room()?))?)? {
                Some(bytes) => opener.note_received(bytes),
                None => return Ok(None),
            }
        }
        Ok(Some(opener.scatter(spans, skip)))
    }

    /// Whether more is known to have come than has been received.
    pub fn has_unread(&self) -> bool {
        !self.unread.is_empty() || self.opener.as_ref().is_some_and(|opener| opener.has_unread())
    }

    pub fn event(&self) -> Event<'_> {
        Event::input_or_space(&self.stream)
    }

    /// Whether a send would take something, or fail.
    pub fn has_space(&self) -> bool {
        poll(&mut [PollFd::new(&self.stream, PollFlags::OUT)], Some(&Timespec::default())) != Ok(0)
    }

    pub fn hang_up(&self) {
        // It fails only if the stream has ended already.
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

fn unless_blocked(moved: io::Result<usize>) -> io::Result<Option<usize>> {
    match moved {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        moved => moved.map(Some),
    }
}

fn unless_ended(received: Option<usize>) -> Result<Option<usize>> {
    if received == Some(0) { Err(Error::Closed) } else { Ok(received) }
}
