//! Waking a peer in another process.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::{Doing, Event};

/// An honest peer rings once for each time we sleep, so more reads would only serve a flood.
const READS_PER_CLEARING: usize = 4;

/// One end of a socket pair; each end can ring the other.
///
/// A futex cannot join an epoll set, and a peer can make a shared eventfd block. A socket has
/// `MSG_DONTWAIT`, which no peer can take away, and it tells when the other end is gone.
#[derive(Debug)]
pub struct Doorbell(OwnedFd);

impl Doorbell {
    /// Our end, and the descriptor to pass to the peer.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) =
            net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)
                .doing("create a doorbell")?;
        Ok((Self(ours), theirs))
    }

    /// Checks a descriptor from the peer.
    pub fn accept(fd: OwnedFd) -> io::Result<Self> {
        if net::sockopt::socket_domain(&fd) == Ok(AddressFamily::UNIX)
            && net::sockopt::socket_type(&fd) == Ok(SocketType::STREAM)
        {
            return Ok(Self(fd));
        }
        Err(io::Error::new(io::ErrorKind::InvalidData, "passed a doorbell that is no Unix socket"))
    }

    /// Signals the peer's event.
    pub fn ring(&self) {
        // A full socket has been rung already, and a closed one is noticed by `clear`.
        let _ = net::send(&self.0, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Silences our event. Returns whether the peer still holds its end.
    pub fn clear(&self) -> bool {
        for _ in 0..READS_PER_CLEARING {
            match net::recv(&self.0, &mut [0; 256], RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => break,
                Ok((0, _)) | Err(_) => return false,
                Ok(_) => {}
            }
        }
        true
    }

    /// Tells the peer that we are gone, while the descriptor stays open.
    pub fn hang_up(&self) {
        // It fails only if the peer has gone first.
        let _ = net::shutdown(&self.0, net::Shutdown::Both);
    }

    /// Signals when the peer rings or goes.
    pub fn event(&self) -> Event<'_> {
        Event::input(&self.0)
    }
}
