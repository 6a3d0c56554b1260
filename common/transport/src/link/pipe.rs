//! Framed control messages on a TCP stream.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use zcstore_os::Event;
use zcstore_protocol::control::{CodecError, Deframer, Preamble, Purpose, frame};
use zcstore_protocol::limits::MAX_CONTROL_BYTES;

use crate::{Error, Pipe, Result};

/// Far more than a call for every connection at once, so only a peer that never reads gets here.
const MAX_UNSENT_BYTES: usize = 16 << 20;

pub struct TcpPipe {
    stream: TcpStream,
    /// The part of the peer's preamble that has come, until it is whole.
    preamble: Option<Vec<u8>>,
    deframer: Deframer,
    unsent: Vec<u8>,
}

impl TcpPipe {
    pub fn dialed(stream: TcpStream) -> Self {
        let unsent = Preamble { purpose: Purpose::Link }.encode().into();
        Self { stream, preamble: None, deframer: Deframer::default(), unsent }
    }

    pub fn accepted(stream: TcpStream) -> Self {
        let preamble = Some(Vec::new());
        Self { stream, preamble, deframer: Deframer::default(), unsent: Vec::new() }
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
        let wanted = self.preamble.as_ref().map_or(buffer.len(), |it| Preamble::BYTES - it.len());
        let bytes = match self.stream.read(&mut buffer[..wanted]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            Ok(0) => return Err(Error::Closed),
            count => &buffer[..count?],
        };
        let Some(start) = &mut self.preamble else {
            self.deframer.push(bytes);
            return Ok(true);
        };
        start.extend(bytes);
        match Preamble::decode(start)?.map(|preamble| preamble.purpose) {
            None => {}
            Some(Purpose::Link) => self.preamble = None,
            Some(Purpose::Channel) => return Err(CodecError::Malformed.into()),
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
