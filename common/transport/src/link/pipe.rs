//! Framed control messages on a TCP stream.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use zcstore_os::Event;
use zcstore_protocol::control::{CodecError, Deframer, Preamble, Purpose, frame};
use zcstore_protocol::limits::MAX_CONTROL_BYTES;

use crate::tcp::{Rendezvous, Token};
use crate::{Error, Pipe, Result};

/// Far more than a call for every connection at once, so only a peer that never reads gets here.
const MAX_UNSENT_BYTES: usize = 16 << 20;

pub struct TcpPipe {
    stream: TcpStream,
    opening: Option<Opening>,
    deframer: Deframer,
    unsent: Vec<u8>,
}

/// A stream that was accepted and has not yet said what it is for.
struct Opening {
    so_far: Vec<u8>,
    /// Nothing more is read, since the rest may not be ours.
    expected: usize,
    rendezvous: Rendezvous,
}

impl TcpPipe {
    pub fn dialed(stream: TcpStream) -> Self {
        let unsent = Preamble { purpose: Purpose::Link }.encode().into();
        Self { stream, opening: None, deframer: Deframer::default(), unsent }
    }

    pub fn accepted(stream: TcpStream, rendezvous: Rendezvous) -> Self {
        let opening = Some(Opening { so_far: Vec::new(), expected: Preamble::BYTES, rendezvous });
        Self { stream, opening, deframer: Deframer::default(), unsent: Vec::new() }
    }

    fn flush(&mut self) -> Result<()> {
        while !self.unsent.is_empty() {
            match self.stream.write(&self.unsent) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                sent => drop(self.unsent.drain(..sent?)),
            }
        }
        if self.unsent.len() > MAX_UNSENT_BYTES {
            return Err(Error::peer("does not read its control messages"));
        }
        Ok(())
    }

    /// Reads once. Returns whether anything came.
    fn fill(&mut self) -> Result<bool> {
        let mut buffer = [0; MAX_CONTROL_BYTES];
        let wanted = self.opening.as_ref().map_or(buffer.len(), |it| it.expected - it.so_far.len());
        let bytes = match self.stream.read(&mut buffer[..wanted]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            Ok(0) => return Err(Error::Closed),
            count => &buffer[..count?],
        };
        let Some(opening) = &mut self.opening else {
            self.deframer.push(bytes);
            return Ok(true);
        };
        opening.so_far.extend(bytes);
        match Preamble::decode(&opening.so_far)?.map(|preamble| preamble.purpose) {
            None => {}
            Some(Purpose::Link) => self.opening = None,
            Some(Purpose::Channel) => return Err(CodecError::Malformed.into()),
            Some(Purpose::Data) => {
                opening.expected = Preamble::BYTES + size_of::<Token>();
                if let Ok(token) = opening.so_far[Preamble::BYTES..].try_into() {
                    opening.rendezvous.deliver(token, &self.stream)?;
                    // The stream now belongs to a queue. As a link, it has ended.
                    return Err(Error::Closed);
                }
            }
        }
        Ok(true)
    }
}

impl Pipe for TcpPipe {
    fn send_bytes(&mut self, message: &[u8]) -> Result<()> {
        frame(message, &mut self.unsent).map_err(Error::local)?;
        self.flush()
    }

    fn receive_bytes(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            if let Some(message) = self.deframer.pop()? {
                return Ok(Some(message));
            }
            if !self.fill()? {
                return self.flush().map(|()| None);
            }
        }
    }

    fn event(&self) -> Option<Event<'_>> {
        Some(Event::input_or_space(&self.stream))
    }
}
