//! The target's port.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use zcstore_os::{Accepted, Event, TcpListeners, accept_with_spare, listen_at_each};

use super::Key;
use super::address::prepare;
use super::pipe::{AcceptContext, TcpPipe};
use crate::tcp::{Rendezvous, TcpTarget};
use crate::{Link, LinkListener};

/// Listens for relays: for their control links, and for the streams of the `tcp` fabric.
#[derive(Debug)]
pub struct TcpLinks {
    listener: TcpListeners,
    rendezvous: Rendezvous,
    keys: Arc<[Key]>,
}

impl TcpLinks {
    /// Listens at each of `address`'s addresses.
    pub fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::new(listen_at_each(address)?)
    }

    /// Listens on every IPv4 address, and on every IPv6 one if the machine has IPv6.
    pub fn bind_all(port: u16) -> io::Result<Self> {
        let (family, flags) = (AddressFamily::INET6, SocketFlags::CLOEXEC);
        let Ok(socket) = net::socket_with(family, SocketType::STREAM, flags, None) else {
            return Self::bind((Ipv4Addr::UNSPECIFIED, port));
        };
        net::sockopt::set_ipv6_v6only(&socket, false)?;
        net::sockopt::set_socket_reuseaddr(&socket, true)?;
        net::bind(&socket, &SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)))?;
        Self::new(vec![socket.into()])
    }

    fn new(listeners: Vec<TcpListener>) -> io::Result<Self> {
        let listener = TcpListeners::new(listeners)?;
        let (rendezvous, keys) = Default::default();
        Ok(Self { listener, rendezvous, keys })
    }

    /// The `tcp` fabric whose streams come to this port.
    pub fn fabric(&self) -> TcpTarget {
        TcpTarget::new(self.rendezvous.clone())
    }

    /// Where it listens.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.address()
    }
}

impl LinkListener for TcpLinks {
    fn accept(&mut self) -> io::Result<Option<Link>> {
        let accept = || self.listener.accept();
        while let Some(Accepted { socket, shortage }) = accept_with_spare(accept)? {
            // A peer that has reset the connection already has no address, and needs no answer.
            if let Ok(route) = prepare(&socket) {
                let (rendezvous, keys) = (self.rendezvous.clone(), self.keys.clone());
                let pipe = TcpPipe::accepted(socket, AcceptContext { rendezvous, keys, shortage });
                return Ok(Some(Link { pipe: Box::new(pipe), route }));
            }
        }
        Ok(None)
    }

    fn set_keys(&mut self, keys: Arc<[Key]>) {
        self.keys = keys;
    }

    fn event(&self) -> Option<Event<'_>> {
        Some(self.listener.event())
    }
}
