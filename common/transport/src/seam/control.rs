//! Control I/O, which a role takes as a parameter.

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;

use serde::Serialize;
use serde::de::DeserializeOwned;
use zcstore_os::Event;
use zcstore_protocol::KeyName;
use zcstore_protocol::control::{decode, encode};

use crate::link::Key;
use crate::{Error, Result};

/// Carries control messages whole and in order.
pub trait Pipe {
    /// Sends a message, or keeps it until it can.
    fn send_bytes(&mut self, message: &[u8]) -> Result<()>;

    /// The next message, if one has come. It also sends off what was kept.
    fn receive_bytes(&mut self) -> Result<Option<Vec<u8>>>;

    /// The key that the peer says that it holds. It gives the peer no right.
    fn named_key(&self) -> Option<KeyName> {
        None
    }

    /// The key that the peer has proved to hold, by the messages received so far.
    fn key(&self) -> Option<KeyName> {
        None
    }

    /// Refuses a peer on this machine whose user is not trusted. The peer must have sent something.
    fn check_user(&self) -> Result<()> {
        Ok(())
    }

    /// Signals when [`Self::receive_bytes`] should be called. Without one, it has to be polled.
    fn event(&self) -> Option<Event<'_>>;
}

/// Typed messages on any [`Pipe`].
pub trait Messages: Pipe {
    /// Encodes and sends a message.
    fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.send_bytes(&encode(message).map_err(Error::local)?)
    }

    /// Receives and decodes a message.
    fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        Ok(self.receive_bytes()?.map(|bytes| decode(&bytes)).transpose()?)
    }
}

impl<P: Pipe + ?Sized> Messages for P {}

/// What a fabric needs to know of a control link, whose addresses it chooses its own from.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// Ours.
    pub local: SocketAddr,
    /// The peer's.
    pub peer: SocketAddr,
    /// Whether both ends have settled on encrypting the `tcp` fabric.
    pub encrypts: bool,
}

impl Route {
    /// That of a link whose ends have yet to greet each other.
    pub fn new(local: SocketAddr, peer: SocketAddr) -> Self {
        // A dual-stack socket shows an IPv4 peer as an IPv6 one.
        let plain = |address: SocketAddr| match address.ip().to_canonical() {
            ip if ip == address.ip() => address,
            ip => SocketAddr::new(ip, address.port()),
        };
        Self { local: plain(local), peer: plain(peer), encrypts: false }
    }

    /// Whether the peer is on this machine.
    pub fn is_local(&self) -> bool {
        self.peer.ip().is_loopback() || self.peer.ip() == self.local.ip()
    }
}

/// A control link between relay and target.
pub struct Link {
    /// Its messages.
    pub pipe: Box<dyn Pipe>,
    /// Its addresses.
    pub route: Route,
}

/// Makes a relay's links. It prints as the address that it dials.
pub trait Dialer: Display + Send {
    /// Drives one attempt. The call after its end starts the next.
    fn poll_dial(&mut self) -> Poll<io::Result<Link>>;
}

/// Accepts a target's links.
pub trait LinkListener {
    /// The next link that is waiting.
    fn accept(&mut self) -> io::Result<Option<Link>>;

    /// Lets later links authenticate with any of `keys`. Whether they have to is the target's to say.
    fn set_keys(&mut self, _keys: Arc<[Key]>) {}

    /// Signals when one is waiting. Without one, it has to be polled.
    fn event(&self) -> Option<Event<'_>>;
}
