//! A Unix socket that carries messages and, out of the roles' sight, descriptors.
//!
//! Descriptors travel just ahead of the control message that needs them, so they are always there
//! when that message is acted on.

use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, OwnedFd};

use zcstore_os::{Event, Packet, PacketSocket};
use zcstore_protocol::limits::MAX_CONTROL_BYTES;

use crate::{Error, Pipe, Result};

/// The first byte of each packet.
const MESSAGE: u8 = 0;
const DESCRIPTORS: u8 = 1;

/// Deliveries that are looked at for one call. A socket holds fewer.
const MAX_STALE_DELIVERIES: usize = 1024;

#[derive(Debug)]
pub struct DescriptorSocket {
    socket: PacketSocket,
    delivered: Option<Delivery>,
    /// Descriptors that came against the protocol. Closing one can block, so they are closed only
    /// with the socket.
    unwanted: Vec<OwnedFd>,
}

/// The descriptors for one call, or why this process had no room for them. Closing a peer's
/// descriptor may block.
#[derive(Debug, Default)]
pub struct Delivery {
    descriptors: Vec<OwnedFd>,
    shortage: Option<io::Error>,
}

impl Delivery {
    pub fn exactly<const N: usize>(self) -> Result<[OwnedFd; N]> {
        let miscounted =
            |all: Vec<_>| Error::Peer(format!("passed {} descriptors, not {N}", all.len()));
        self.shortage.map_or(Ok(()), Err)?;
        self.descriptors.try_into().map_err(miscounted)
    }
}

impl DescriptorSocket {
    pub fn new(socket: PacketSocket) -> Self {
        Self { socket, delivered: None, unwanted: Vec::new() }
    }

    pub fn send_descriptors(&self, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        self.send_packet(&[DESCRIPTORS], descriptors)
    }

    /// The descriptors that came ahead of the last message.
    pub fn take_delivery(&mut self) -> Delivery {
        self.delivered.take().unwrap_or_default()
    }

    /// The last descriptors on a socket whose calls travel another way. Earlier ones were for
    /// calls that were refused.
    pub fn read_last_delivery(&mut self) -> Result<Delivery> {
        for _ in 0..MAX_STALE_DELIVERIES {
            match self.receive_packet()? {
                None => return Ok(self.take_delivery()),
                Some(Arrival::Descriptors(delivery)) => self.delivered = Some(delivery),
                Some(Arrival::Message(_)) => {
                    return Err(Error::peer("sent a message in place of descriptors"));
                }
            }
        }
        Err(unexpected_packet())
    }

    fn receive_packet(&mut self) -> Result<Option<Arrival>> {
        let (mut buffer, before) = ([0; 1 + MAX_CONTROL_BYTES], self.unwanted.len());
        let shortage = match self.socket.receive(&mut buffer, &mut self.unwanted) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Some(error),
            Err(error) => return Err(error.into()),
            Ok(Packet::Again) => return Ok(None),
            Ok(Packet::Closed) => return Err(Error::Closed),
            Ok(Packet::Message([MESSAGE, message @ ..])) if self.unwanted.len() == before => {
                return Ok(Some(Arrival::Message(message.into())));
            }
            Ok(Packet::Message([DESCRIPTORS])) => None,
            Ok(Packet::Message(_)) => return Err(unexpected_packet()),
        };
        Ok(Some(Arrival::Descriptors(Delivery {
            descriptors: self.unwanted.split_off(before),
            shortage,
        })))
    }

    fn send_packet(&self, packet: &[u8], descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        self.socket.send(packet, descriptors).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => Error::peer("does not read its control messages"),
            _ => error.into(),
        })
    }
}

impl Pipe for DescriptorSocket {
    fn send_bytes(&mut self, message: &[u8]) -> Result<()> {
        self.send_packet(&[&[MESSAGE], message].concat(), &[])
    }

    fn receive_bytes(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            match self.receive_packet()? {
                None => return Ok(None),
                Some(Arrival::Message(message)) => return Ok(Some(message)),
                Some(Arrival::Descriptors(second)) if self.delivered.is_some() => {
                    self.unwanted.extend(second.descriptors);
                    return Err(unexpected_packet());
                }
                Some(Arrival::Descriptors(delivery)) => self.delivered = Some(delivery),
            }
        }
    }

    fn event(&self) -> Option<Event<'_>> {
        Some(self.socket.event())
    }
}

enum Arrival {
    Message(Vec<u8>),
    Descriptors(Delivery),
}

fn unexpected_packet() -> Error {
    Error::peer("sent a packet that the protocol has no place for")
}
