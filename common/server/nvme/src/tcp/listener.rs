//! A port for NVMe/TCP.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use zcstore_os::{Accepted, Event, TcpListeners, accept_with_spare};
use zcstore_transport::Route;
use zcstore_transport::link::prepare;

use super::stream::Socket;
use super::wire::TcpWire;
use crate::auth::Hosts;
use crate::wire::{Fabric, Listener, Port, Wire};

/// Listens at one address.
pub struct TcpPort {
    listener: TcpListeners,
    address: SocketAddr,
}

impl TcpPort {
    /// Starts to listen.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let listener = TcpListeners::new(vec![TcpListener::bind(address)?])?;
        Ok(Self { address: listener.address()?, listener })
    }
}

impl Listener for TcpPort {
    fn port(&self) -> Port {
        Port { fabric: Fabric::Tcp, address: self.address }
    }

    fn accept(&mut self, hosts: &Arc<Hosts>) -> io::Result<Option<(Box<dyn Wire>, Route)>> {
        while let Some(Accepted { socket, shortage }) =
            accept_with_spare(|| self.listener.accept())?
        {
            shortage.map_or(Ok(()), Err)?;
            // A host that has reset the connection already has no address.
            if let Ok(route) = prepare(&socket) {
                let wire = TcpWire::new(Box::new(Socket::new(socket, hosts.clone())))?;
                return Ok(Some((Box::new(wire), route)));
            }
        }
        Ok(None)
    }

    fn event(&self) -> Option<Event<'_>> {
        Some(self.listener.event())
    }
}
