//! Sends memory without copying it: the socket is given references to its pages.
//!
//! The kernel reads those pages at any time until the peer has taken the bytes. So the peer gets
//! what they hold then, which suits only a caller who knows when the peer has.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::iter::once;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use rustix::io::Errno;
use rustix::pipe::{self, PipeFlags, SpliceFlags};

use crate::Span;
use crate::vectored::with_vectors;

/// The most that one call sends.
const PIPE_BYTES: usize = 512 << 10;

/// Sends through a pipe that is empty between calls, so all of a thread's sockets can share one.
#[derive(Debug)]
pub struct Splicer(Mutex<Pipe>);

#[derive(Debug)]
struct Pipe {
    inlet: OwnedFd,
    outlet: OwnedFd,
    held_bytes: usize,
    /// Takes what a full socket has left in the pipe.
    null: File,
}

impl Splicer {
    /// `None` where the system forbids splicing, as some containers do, or has no room for the pipe.
    pub fn create() -> Option<Arc<Self>> {
        Pipe::new().ok().map(|pipe| Arc::new(Self(pipe.into())))
    }

    /// This thread's, which lasts for as long as it has a user.
    pub fn of_thread() -> Option<Arc<Self>> {
        thread_local!(static SHARED: RefCell<Weak<Splicer>> = const { RefCell::new(Weak::new()) });
        SHARED.with_borrow_mut(|shared| {
            let splicer = shared.upgrade().or_else(Self::create)?;
            *shared = Arc::downgrade(&splicer);
            Some(splicer)
        })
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
        let mut pipe = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Whatever went wrong before, one socket never gets another's bytes.
        pipe.discard()?;
        let sent = pipe.fill(head, spans, skip).and_then(|()| match pipe.drain_into(socket) {
            Err(Errno::AGAIN) => Ok(None),
            sent => Ok(Some(sent?)),
        });
        pipe.discard().and(sent)
    }
}

impl Pipe {
    fn new() -> io::Result<Self> {
        let (outlet, inlet) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        pipe::fcntl_setpipe_size(&inlet, PIPE_BYTES)?;
        let null = File::options().write(true).open("/dev/null")?;
        let mut pipe = Self { inlet, outlet, held_bytes: 0, null };
        pipe.fill(&[], once(Span::from(&mut [0][..])), 0)?;
        pipe.discard().map(|()| pipe)
    }

    fn fill<'a>(
        &mut self,
        head: &[u8],
        spans: impl Iterator<Item = Span<'a>>,
        skip: usize,
    ) -> io::Result<()> {
        if let Some(unsent @ [_, ..]) = head.get(skip..) {
            self.held_bytes = rustix::io::write(&self.inlet, unsent)?;
            if self.held_bytes < unsent.len() {
                return Ok(());
            }
        }
        // SAFETY: the spans are mapped for the call. From then on the kernel holds their pages by
        // its own references, and only reads them, since this is the pipe's writing end.
        let piped = with_vectors(spans, skip.saturating_sub(head.len()), |vectors| unsafe {
            let flags = libc::SPLICE_F_NONBLOCK;
            libc::vmsplice(self.inlet.as_raw_fd(), vectors.as_ptr(), vectors.len(), flags)
        })?;
        self.held_bytes += piped.unwrap_or(0);
        Ok(())
    }

    fn drain_into(&mut self, to: &impl AsFd) -> Result<usize, Errno> {
        splice(&self.outlet, to, self.held_bytes).inspect(|moved| self.held_bytes -= moved)
    }

    fn discard(&mut self) -> io::Result<()> {
        while self.held_bytes > 0 {
            self.held_bytes -= splice(&self.outlet, &self.null, self.held_bytes)?;
        }
        Ok(())
    }
}

fn splice(from: &impl AsFd, to: &impl AsFd, bytes: usize) -> Result<usize, Errno> {
    pipe::splice(from, None, to, None, bytes, SpliceFlags::NONBLOCK)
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
