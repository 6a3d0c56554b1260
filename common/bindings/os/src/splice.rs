//! Sends memory without copying it: the socket is given references to its pages.
//!
//! The kernel reads those pages at any time until the peer has taken the bytes. So the peer gets
//! what they hold then, which suits only a caller who knows when the peer has.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::iter::once;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::rc::{Rc, Weak};

use rustix::io::Errno;
use rustix::pipe::{self, PipeFlags, SpliceFlags};

use crate::Span;
use crate::vectored::with_vectors;

/// The most that one call sends.
const PIPE_BYTES: usize = 512 << 10;

/// The pipe that page references pass through. It is empty between calls, so a thread needs one.
#[derive(Debug)]
pub struct Splicer {
    inlet: OwnedFd,
    outlet: OwnedFd,
    held_bytes: Cell<usize>,
    /// Takes what a full socket has left in the pipe.
    null: File,
}

impl Splicer {
    /// This thread's, which lasts for as long as it has a user. `None` where the system forbids
    /// splicing, as some containers do, or has no room for the pipe.
    pub fn of_thread() -> Option<Rc<Self>> {
        thread_local!(static SHARED: RefCell<Weak<Splicer>> = const { RefCell::new(Weak::new()) });
        SHARED.with_borrow_mut(|shared| {
            let splicer = shared.upgrade().or_else(|| Self::new().ok().map(Rc::new))?;
            *shared = Rc::downgrade(&splicer);
            Some(splicer)
        })
    }

    fn new() -> io::Result<Self> {
        let (outlet, inlet) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        pipe::fcntl_setpipe_size(&inlet, PIPE_BYTES)?;
        let null = File::options().write(true).open("/dev/null")?;
        let splicer = Self { inlet, outlet, held_bytes: Cell::new(0), null };
        splicer.fill(&[], once(Span::from(&mut [0][..])), 0)?;
        splicer.discard().map(|()| splicer)
    }

    /// Sends a copy of `head` and then `spans` themselves, less the first `skip` bytes of the two,
    /// on a non-blocking socket. Returns how many bytes went; `None` if the socket is full.
    pub fn send<'a>(
        &self,
        socket: &impl AsFd,
        head: &[u8],
        spans: impl Iterator<Item = Span<'a>>,
        skip: usize,
    ) -> io::Result<Option<usize>> {
        // Whatever went wrong before, one socket never gets another's bytes.
        self.discard()?;
        let sent = self.fill(head, spans, skip).and_then(|()| match self.drain_into(socket) {
            Err(Errno::AGAIN) => Ok(None),
            sent => Ok(Some(sent?)),
        });
        self.discard().and(sent)
    }

    fn fill<'a>(
        &self,
        head: &[u8],
        spans: impl Iterator<Item = Span<'a>>,
        skip: usize,
    ) -> io::Result<()> {
        if let Some(unsent @ [_, ..]) = head.get(skip..) {
            self.held_bytes.set(rustix::io::write(&self.inlet, unsent)?);
            if self.held_bytes.get() < unsent.len() {
                return Ok(());
            }
        }
        // SAFETY: the spans are mapped for the call. From then on the kernel holds their pages by
        // its own references, and only reads them, since this is the pipe's writing end.
        let piped = with_vectors(spans, skip.saturating_sub(head.len()), |vectors| unsafe {
            let flags = libc::SPLICE_F_NONBLOCK;
            libc::vmsplice(self.inlet.as_raw_fd(), vectors.as_ptr(), vectors.len(), flags)
        })?;
        self.held_bytes.update(|bytes| bytes + piped.unwrap_or(0));
        Ok(())
    }

    fn drain_into(&self, to: &impl AsFd) -> Result<usize, Errno> {
        let held = self.held_bytes.get();
        let moved = pipe::splice(&self.outlet, None, to, None, held, SpliceFlags::NONBLOCK)?;
        self.held_bytes.set(held - moved);
        Ok(moved)
    }

    fn discard(&self) -> io::Result<()> {
        while self.held_bytes.get() > 0 {
            self.drain_into(&self.null)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};

    use super::*;
    use crate::Memory;

    fn stream() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        near.set_nonblocking(true).unwrap();
        rustix::net::sockopt::set_socket_send_buffer_size(&near, 4096).unwrap();
        (near, listener.accept().unwrap().0)
    }

    #[test]
    #[ignore = "needs vmsplice, which some containers forbid; .ci/run runs it"]
    fn full_sockets_that_share_a_pipe_each_get_their_own_bytes_in_order() {
        const BYTES: usize = 600_000;
        let splicer = Splicer::of_thread().expect("this system allows splicing");
        let mut peers = [1, 2].map(|seed| {
            let mut bytes = vec![0; BYTES];
            fastrand::Rng::with_seed(seed).fill(&mut bytes);
            let memory = Memory::private(BYTES).unwrap();
            memory.span(0, BYTES).unwrap().write(&bytes);
            (stream(), memory, bytes, Vec::new())
        });
        while peers.iter().any(|(.., received)| received.len() < BYTES) {
            for ((near, far), memory, bytes, received) in &mut peers {
                let spans = [(300, 5000), (5300, BYTES - 5300)];
                let spans = spans.into_iter().map(|(at, size)| memory.span(at, size).unwrap());
                let sent = splicer.send(near, &bytes[..300], spans, received.len()).unwrap();
                far.take(sent.unwrap_or(0) as u64).read_to_end(received).unwrap();
            }
        }
        assert!(peers.iter().all(|(.., bytes, received)| bytes == received));
    }
}
