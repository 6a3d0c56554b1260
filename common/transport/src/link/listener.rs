//! The target's port.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};

use zcstore_os::{Doing, Event};

use super::pipe::TcpPipe;
use crate::{Link, LinkListener};

/// Listens for relays.
#[derive(Debug)]
pub struct TcpLinks {
    listener: TcpListener,
}

impl TcpLinks {
    /// Listens on the first of `address`'s addresses that is free.
    pub fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener })
    }

    /// Where it listens.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}

impl LinkListener for TcpLinks {
    fn accept(&mut self) -> io::Result<Option<Link>> {
        loop {
            let stream = match self.listener.accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                accepted => accepted.doing("accept a relay")?.0,
            };
            // A peer that has reset the connection already has no address, and needs no answer.
            if let Ok(route) = super::prepare(&stream) {
                return Ok(Some(Link { pipe: Box::new(TcpPipe::accepted(stream)), route }));
            }
        }
    }

    fn event(&self) -> Option<Event<'_>> {
        Some(Event::input(&self.listener))
    }
}
