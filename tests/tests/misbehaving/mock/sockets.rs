//! The two kinds of socket, as a mock uses them: every call waits.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, OwnedFd};

use serde::Serialize;
use serde::de::DeserializeOwned;
use zcstore_harness::{PATIENCE, wait_for};
use zcstore_os::{Packet, PacketSocket, SocketName};
use zcstore_protocol::control::{Blob, decode, encode};
use zcstore_protocol::limits::MAX_CONTROL_BYTES;

/// A software channel, or the socket of a connection on `shm`.
pub struct Packets(pub PacketSocket);

impl Packets {
    pub fn connect(name: &SocketName) -> Self {
        Self(PacketSocket::connect(name).unwrap().unwrap())
    }

    /// The socket that an invitation on `shm` names, and the token to show there.
    pub fn invited_by(invitation: &Blob) -> (SocketName, &[u8]) {
        let (name, token) = invitation.0.split_first_chunk().unwrap();
        (SocketName::Abstract(format!("zcstore-shm/{:032x}", u128::from_le_bytes(*name))), token)
    }

    pub fn send_bytes(&self, message: &[u8]) {
        self.0.send(&[&[0], message].concat(), &[]).unwrap();
    }

    pub fn send(&self, message: &impl Serialize) {
        self.send_bytes(&encode(message).unwrap());
    }

    pub fn pass(&self, descriptors: &[impl AsFd]) {
        self.0.send(&[1], &descriptors.iter().map(AsFd::as_fd).collect::<Vec<_>>()).unwrap();
    }

    /// The next message, or the next descriptors.
    #[track_caller]
    pub fn packet(&self) -> (Vec<u8>, Vec<OwnedFd>) {
        self.0.event().wait(Some(PATIENCE));
        let mut descriptors = Vec::new();
        let packet = wait_for("a packet", || {
            match self.0.receive(&mut [0; 1 + MAX_CONTROL_BYTES], &mut descriptors).unwrap() {
                Packet::Again => None,
                Packet::Closed => panic!("the socket was closed"),
                Packet::Message(packet) => Some(packet[1..].into()),
            }
        });
        (packet, descriptors)
    }

    #[track_caller]
    pub fn receive<T: DeserializeOwned>(&self) -> T {
        decode(&self.packet().0).unwrap()
    }
}

/// A control link, or a stream of the `tcp` fabric.
pub struct Stream(TcpStream);

impl Stream {
    pub fn new(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(stream)
    }

    /// Connects, and opens with `first`.
    pub fn connect(address: &str, first: &[u8]) -> Self {
        let stream = Self::new(TcpStream::connect(address).unwrap());
        stream.write(first);
        stream
    }

    #[track_caller]
    pub fn write(&self, bytes: &[u8]) {
        (&self.0).write_all(bytes).unwrap();
    }

    #[track_caller]
    pub fn read(&self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        (&self.0).read_exact(&mut bytes).unwrap();
        bytes
    }

    pub fn hang_up(&self) {
        self.0.shutdown(Shutdown::Both).unwrap();
    }

    /// A control message as it travels, whatever its length.
    pub fn framed(message: &[u8]) -> Vec<u8> {
        [&(message.len() as u32).to_le_bytes(), message].concat()
    }

    pub fn send(&self, message: &impl Serialize) {
        self.write(&Self::framed(&encode(message).unwrap()));
    }

    #[track_caller]
    pub fn receive<T: DeserializeOwned>(&self) -> T {
        let length = u32::from_le_bytes(self.read(4).try_into().unwrap());
        decode(&self.read(length as usize)).unwrap()
    }
}
