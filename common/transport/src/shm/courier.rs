//! A Unix socket that carries messages and, out of the roles' sight, descriptors.
//!
//! Descriptors travel just ahead of the control message that needs them, so they are always there
//! when that message is acted on.

use std::io::ErrorKind;
use std::os::fd::{BorrowedFd, OwnedFd};

use zcstore_os::{Event, Packet, PacketSocket};
use zcstore_protocol::limits::MAX_CONTROL_BYTES;

use crate::{Error, Pipe, Result};

/// The first byte of each packet.
const MESSAGE: u8 = 0;
const DESCRIPTORS: u8 = 1;

#[derive(Debug)]
pub struct Courier {
    socket: PacketSocket,
    delivered: Option<Vec<OwnedFd>>,
}

impl Courier {
    pub fn new(socket: PacketSocket) -> Self {
        Self { socket, delivered: None }
    }

    pub fn send_descriptors(&self, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        self.send_packet(&[DESCRIPTORS], descriptors)
    }

    /// The descriptors that have come since the last call.
    pub fn take_descriptors<const N: usize>(&mut self) -> Result<[OwnedFd; N]> {
        let delivered = self.delivered.take().unwrap_or_default();
        let count = delivered.len();
        delivered
            .try_into()
            .map_err(|_| Error::Peer(format!("passed {count} descriptors, not {N}")))
    }

    fn send_packet(&self, packet: &[u8], descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        self.socket.send(packet, descriptors).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => Error::peer("does not read its control messages"),
            _ => error.into(),
        })
    }
}

impl Pipe for Courier {
    fn send_bytes(&mut self, message: &[u8]) -> Result<()> {
        self.send_packet(&[&[MESSAGE], message].concat(), &[])
    }

    fn receive_bytes(&mut self) -> Result<Option<Vec<u8>>> {
        let mut buffer = [0; 1 + MAX_CONTROL_BYTES];
        loop {
            let (packet, descriptors) = match self.socket.receive(&mut buffer)? {
                Packet::Again => return Ok(None),
                Packet::Closed => return Err(Error::Closed),
                Packet::Message(packet, descriptors) => (packet, descriptors),
            };
            match packet {
                [MESSAGE, message @ ..] => return Ok(Some(message.to_vec())),
                [DESCRIPTORS] if self.delivered.is_none() => self.delivered = Some(descriptors),
                _ => return Err(Error::peer("sent a packet that the protocol has no place for")),
            }
        }
    }

    fn event(&self) -> Option<Event<'_>> {
        Some(self.socket.event())
    }
}
