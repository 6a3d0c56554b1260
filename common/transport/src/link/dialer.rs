//! The relay's way to its target.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{TcpStream, ToSocketAddrs};
use std::task::Poll;
use std::thread::JoinHandle;
use std::time::Duration;

use zcstore_os::spawn_thread;

use super::Key;
use super::address::prepare;
use super::pipe::TcpPipe;
use crate::{Dialer, Link};

/// Dials `HOST:PORT`, looking the host up anew for each attempt.
#[derive(Debug)]
pub struct TcpDialer {
    address: String,
    timeout: Duration,
    key: Option<Key>,
    /// A name look-up can only block, so each attempt has a thread.
    attempt: Option<JoinHandle<io::Result<TcpStream>>>,
}

impl TcpDialer {
    /// A dialer that gives each of the host's addresses `timeout` to answer.
    pub fn new(address: String, timeout: Duration) -> Self {
        Self { address, timeout, key: None, attempt: None }
    }

    /// Has its links authenticated and encrypted with `key`.
    pub fn with_key(self, key: Option<Key>) -> Self {
        Self { key, ..self }
    }
}

fn dial(address: &str, timeout: Duration) -> io::Result<TcpStream> {
    let mut failure = io::Error::new(ErrorKind::NotFound, "the host has no address");
    // Only the resolver knows an interface's name, as in [fe80::1%eth0], and it takes no brackets.
    let (host, port) = address.rsplit_once(':').ok_or(ErrorKind::InvalidInput)?;
    for address in (host.trim_matches(['[', ']']), port.parse::<u16>().map_err(io::Error::other)?)
        .to_socket_addrs()?
    {
        match TcpStream::connect_timeout(&address, timeout) {
            // Dialing a free local port can be given that very port as its source.
            Ok(stream) if stream.local_addr()? == address => {
                failure = ErrorKind::ConnectionRefused.into();
            }
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

impl Dialer for TcpDialer {
    fn poll_dial(&mut self) -> Poll<io::Result<Link>> {
        if self.attempt.is_none() {
            let (address, timeout) = (self.address.clone(), self.timeout);
            self.attempt = Some(spawn_thread("dialer", move || dial(&address, timeout))?);
        }
        let Some(attempt) = self.attempt.take_if(|attempt| attempt.is_finished()) else {
            return Poll::Pending;
        };
        let stream = attempt.join().map_err(|_| io::Error::other("the dialer panicked"))??;
        let route = prepare(&stream)?;
        let pipe = TcpPipe::dialed(stream, self.key.as_ref()).map_err(io::Error::other)?;
        Poll::Ready(Ok(Link { pipe: Box::new(pipe), route }))
    }
}

impl fmt::Display for TcpDialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.address)
    }
}
