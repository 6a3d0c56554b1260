//! The export's socket. Each new client negotiates on a thread of its own, and holds up nobody.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use zcstore_cli::ListeningSocket;
use zcstore_client::Geometry;
use zcstore_os::{Event, Waker, spawn_thread};

use super::device::Device;
use super::handshake::negotiate;
use super::header::Extensions;

/// Clients that are negotiating or being served.
const MAX_CLIENTS: usize = 256;

type Admitted = (Timed, Extensions);

pub struct Listener {
    socket: ListeningSocket,
    /// The export's name. Each negotiation holds a clone, which is how they are counted.
    name: Arc<str>,
    patience: Duration,
    waker: Waker,
    admitted: (Sender<Admitted>, Receiver<Admitted>),
}

impl Listener {
    pub fn new(socket: ListeningSocket, name: &str, patience: Duration, waker: Waker) -> Self {
        Self { socket, name: name.into(), patience, waker, admitted: mpsc::channel() }
    }

    pub fn event(&self) -> Event<'_> {
        Event::input(&self.socket)
    }

    /// Starts negotiating with all who are waiting, beside `served` clients.
    pub fn accept(&self, served: usize, geometry: Geometry, minimum_size: u32) -> io::Result<()> {
        loop {
            let Some(stream) = self.socket.accept()? else { return Ok(()) };
            if served + Arc::strong_count(&self.name) > MAX_CLIENTS {
                log::warn!("a client was refused: the export has its limit of {MAX_CLIENTS}");
                continue;
            }
            let (name, admitted, waker) =
                (self.name.clone(), self.admitted.0.clone(), self.waker.clone());
            let deadline = Instant::now() + self.patience;
            let mut timed = Timed { stream, deadline, unsent: Vec::new() };
            let negotiation = move || {
                let outcome =
                    negotiate(&mut timed, &Device::new(name.to_string(), geometry, minimum_size));
                if let Ok(Some(extensions)) = outcome {
                    return admitted.send((timed, extensions)).map_or((), |()| waker.wake());
                }
                // The client need not wait for the last reply.
                let _ = timed.flush();
                if let Err(error) = outcome {
                    super::client::log_departure(&error);
                }
            };
            spawn_thread("negotiation", negotiation)?;
        }
    }

    /// A client that has negotiated. It gets its last reply only here, so no client can send its
    /// requests and leave before the export knows of it, and a successor is always admitted later.
    pub fn next_admitted(&self) -> Option<io::Result<(UnixStream, Extensions)>> {
        let (Timed { mut stream, unsent, .. }, extensions) = self.admitted.1.try_recv().ok()?;
        Some(
            stream
                .set_nonblocking(true)
                .and_then(|()| stream.write_all(&unsent))
                .map(|()| (stream, extensions)),
        )
    }
}

/// A stream with one deadline for all its calls, which a trickle cannot put off. What is
/// written is sent before the next read.
struct Timed {
    stream: UnixStream,
    deadline: Instant,
    unsent: Vec<u8>,
}

impl Timed {
    fn time_left(&self) -> io::Result<Option<Duration>> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() { Err(ErrorKind::TimedOut.into()) } else { Ok(Some(left)) }
    }
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.flush()?;
        self.stream.set_read_timeout(self.time_left()?)?;
        self.stream.read(buffer)
    }
}

impl Write for Timed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.unsent.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        while !self.unsent.is_empty() {
            self.stream.set_write_timeout(self.time_left()?)?;
            let count = self.stream.write(&self.unsent)?;
            self.unsent.drain(..count);
        }
        Ok(())
    }
}
