//! Framed control messages on a TCP stream.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use zcstore_os::{Event, UserId, tcp_peer_user};
use zcstore_protocol::KeyName;
use zcstore_protocol::control::{CodecError, Deframer, Preamble, Purpose};
use zcstore_protocol::limits::MAX_FRAME_BYTES;

use super::Key;
use super::cipher::Cipher;
use crate::tcp::{Rendezvous, Token};
use crate::{Error, Pipe, Result};

/// Far more than a call for every connection at once, so only a peer that never reads gets here.
const MAX_UNSENT_BYTES: usize = 16 << 20;

pub struct TcpPipe {
    stream: TcpStream,
    opening: Option<Opening>,
    deframer: Deframer,
    cipher: Cipher,
    unsent: Vec<u8>,
}

/// A stream that was accepted and has not yet said what it is for.
struct Opening {
    so_far: Vec<u8>,
    /// Nothing more is read, since the rest may not be ours.
    expected: usize,
    context: AcceptContext,
}

/// What a listener has for a stream that it has accepted.
pub struct AcceptContext {
    pub rendezvous: Rendezvous,
    pub keys: Arc<[Key]>,
    /// Why it cannot stay as a link. A data stream has a descriptor waiting for it.
    pub shortage: Option<io::Error>,
}

impl TcpPipe {
    pub fn dialed(stream: TcpStream, key: Option<&Key>) -> Result<Self> {
        let mut unsent = Vec::new();
        let cipher = Cipher::dial(key, &mut unsent)?;
        Ok(Self { stream, opening: None, deframer: Deframer::default(), cipher, unsent })
    }

    pub fn accepted(stream: TcpStream, context: AcceptContext) -> Self {
        let opening = Some(Opening { so_far: Vec::new(), expected: Preamble::BYTES, context });
        let (deframer, cipher, unsent) = Default::default();
        Self { stream, opening, deframer, cipher, unsent }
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
        let mut buffer = [0; MAX_FRAME_BYTES];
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
        let Some(Preamble { purpose, key }) = Preamble::decode(&opening.so_far)? else {
            return Ok(true);
        };
        let AcceptContext { rendezvous, keys, shortage } = &mut opening.context;
        match purpose {
            Purpose::Link => {
                shortage.take().map_or(Ok(()), |shortage| Err(Error::Local(shortage)))?;
                if let Some(name) = key {
                    self.cipher = Cipher::accept(name, keys, &opening.so_far)?;
                }
                self.opening = None;
            }
            Purpose::Channel => return Err(CodecError::Malformed.into()),
            Purpose::Data => {
                opening.expected = Preamble::BYTES + size_of::<Token>();
                if let Ok(token) = opening.so_far[Preamble::BYTES..].try_into() {
                    rendezvous.deliver(token, &self.stream)?;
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
        self.cipher.send(message, &mut self.unsent)?;
        self.flush()
    }

    fn receive_bytes(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            while let Some(frame) = self.deframer.pop()? {
                if let Some(message) = self.cipher.receive(frame, &mut self.unsent)? {
                    return Ok(Some(message));
                }
            }
            if !self.fill()? {
                return self.flush().map(|()| None);
            }
        }
    }

    fn named_key(&self) -> Option<KeyName> {
        self.cipher.named_key()
    }

    fn key(&self) -> Option<KeyName> {
        self.cipher.key()
    }

    fn check_user(&self) -> Result<()> {
        let is_waiting =
            || self.stream.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        let who = match tcp_peer_user(&self.stream) {
            Ok(Some(user)) if user.is_trusted() => return Ok(()),
            Ok(Some(user)) => format!("runs as {user}"),
            // A peer that has hung up has no user either, and its successor may be fine.
            _ if !is_waiting() => return Err(Error::Closed),
            Ok(None) => "runs as a user that cannot be found out".into(),
            Err(error) => return Err(Error::Local(error)),
        };
        let ours = match UserId::ours() {
            UserId::ROOT => String::new(),
            user => format!("{user}, "),
        };
        Err(Error::Denied(format!(
            "{who}, and without a key its peer trusts only {ours}root and '{}'; run both as one user, \
             or give both a key (see `zcstore keygen`), as a tenant's own or as --psk-file",
            UserId::SERVICE_NAME
        )))
    }

    fn event(&self) -> Option<Event<'_>> {
        Some(Event::input_or_space(&self.stream))
    }
}
