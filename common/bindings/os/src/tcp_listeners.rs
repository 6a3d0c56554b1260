//! Listening at every address of a host name, since its peers may dial any of them.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};

use rustix::io::Errno;
use rustix::net::{self, SocketFlags};

use crate::{Event, Poller};

/// The standard library's backlog is too short for many queues that open at once.
const BACKLOG: i32 = 4096;

/// A listener for each address of `name` that this machine has, all on one port. It fails if any
/// of them is taken, because whoever has that one would get some of our peers.
pub fn listen_at_each(name: impl ToSocketAddrs) -> io::Result<Vec<TcpListener>> {
    let (mut listeners, mut bound) = (Vec::new(), Vec::<SocketAddr>::new());
    let mut failure = io::Error::new(ErrorKind::NotFound, "the host has no address");
    for mut address in name.to_socket_addrs()? {
        if let Some(first) = bound.first() {
            address.set_port(first.port());
        }
        if bound.contains(&address) {
            continue;
        }
        match TcpListener::bind(address) {
            Ok(listener) => {
                bound.push(listener.local_addr()?);
                listeners.push(listener);
            }
            Err(error) if is_not_ours(&error) => failure = error,
            Err(error) => return Err(error),
        }
    }
    if listeners.is_empty() { Err(failure) } else { Ok(listeners) }
}

/// `localhost` has `::1` even on a machine without IPv6.
fn is_not_ours(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT))
}

/// Listeners that act as one, and never block.
#[derive(Debug)]
pub struct TcpListeners {
    listeners: Vec<TcpListener>,
    poller: Poller,
}

impl TcpListeners {
    /// Joins them.
    pub fn new(listeners: Vec<TcpListener>) -> io::Result<Self> {
        let poller = Poller::new()?;
        for listener in &listeners {
            listener.set_nonblocking(true)?;
            net::listen(listener, BACKLOG)?;
            poller.watch(Event::input(listener), 0)?;
        }
        Ok(Self { listeners, poller })
    }

    /// Where the first one listens.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listeners.first().ok_or(ErrorKind::NotFound)?.local_addr()
    }

    /// The next peer that is waiting at any of them, or else `EAGAIN`.
    pub fn accept(&self) -> Result<TcpStream, Errno> {
        self.poller.collect(false, |_| {});
        let accept = |listener| net::accept_with(listener, SocketFlags::CLOEXEC).map(Into::into);
        let mut outcomes = self.listeners.iter().map(accept);
        outcomes.find(|outcome| !matches!(outcome, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))
    }

    /// Signals when a peer has come.
    pub fn event(&self) -> Event<'_> {
        self.poller.event()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses<const N: usize>(hosts: [&str; N], port: u16) -> [SocketAddr; N] {
        hosts.map(|host| SocketAddr::new(host.parse().unwrap(), port))
    }

    #[test]
    fn each_address_takes_peers_on_the_same_port() {
        let name = addresses(["127.7.0.1", "127.7.0.2", "127.7.0.1"], 0);
        let listeners = TcpListeners::new(listen_at_each(&name[..]).unwrap()).unwrap();
        for address in addresses(["127.7.0.2", "127.7.0.1"], listeners.address().unwrap().port()) {
            let _peer = TcpStream::connect(address).unwrap();
            listeners.event().wait(None);
            assert_eq!(listeners.accept().unwrap().local_addr().unwrap(), address);
            assert_eq!(listeners.accept().unwrap_err(), Errno::AGAIN);
        }
    }

    #[test]
    fn one_address_that_is_taken_fails_them_all() {
        let rival = TcpListener::bind("127.7.1.2:0").unwrap();
        let name = addresses(["127.7.1.1", "127.7.1.2"], rival.local_addr().unwrap().port());
        assert_eq!(listen_at_each(&name[..]).unwrap_err().kind(), ErrorKind::AddrInUse);
    }
}
