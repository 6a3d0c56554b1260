//! The export's socket. Each new client negotiates on a thread of its own, and holds up nobody.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, bail};
use zcstore_client::Geometry;
use zcstore_os::{Doing, Event, Waker, outwait_predecessor};

use super::handshake::{Offer, negotiate};

/// Clients that are negotiating or being served.
const MAX_CLIENTS: usize = 256;

pub struct Listener {
    listener: UnixListener,
    path: PathBuf,
    /// The export's name. Each negotiation holds a clone, which is how they are counted.
    name: Arc<str>,
    patience: Duration,
    waker: Waker,
    admitted: (Sender<Timed>, Receiver<Timed>),
}

impl Listener {
    /// Fails if `path` is taken. Call it before a volume is claimed or taken over for nothing.
    pub fn check_free(path: &Path) -> anyhow::Result<()> {
        let probe = || match UnixStream::connect(path) {
            Ok(_) => Err(ErrorKind::AddrInUse.into()),
            Err(_) => Ok(()),
        };
        take(path, probe)
    }

    /// Listens at `path`, taking over a socket whose owner has died.
    pub fn open(path: &Path, name: &str, patience: Duration, waker: Waker) -> anyhow::Result<Self> {
        let listener = take(path, || {
            if UnixStream::connect(path).is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused)
            {
                fs::remove_file(path)?;
            }
            UnixListener::bind(path)
        })?;
        listener.set_nonblocking(true)?;
        let (path, name, admitted) = (path.into(), name.into(), mpsc::channel());
        Ok(Self { listener, path, name, patience, waker, admitted })
    }

    pub fn event(&self) -> Event<'_> {
        Event::input(&self.listener)
    }

    /// Starts negotiating with all who are waiting, beside `served` clients.
    pub fn accept(&self, served: usize, geometry: Geometry) -> io::Result<()> {
        loop {
            let stream = match self.listener.accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                accepted => accepted.doing("accept a client")?.0,
            };
            if served + Arc::strong_count(&self.name) > MAX_CLIENTS {
                log::warn!("a client was refused: the export has its limit of {MAX_CLIENTS}");
                continue;
            }
            let (name, admitted, waker) =
                (self.name.clone(), self.admitted.0.clone(), self.waker.clone());
            let deadline = Instant::now() + self.patience;
            let mut timed = Timed { stream, deadline, unsent: Vec::new() };
            let negotiation = move || {
                let outcome = negotiate(&mut timed, &Offer::new(name.to_string(), geometry));
                if let Ok(true) = outcome {
                    return admitted.send(timed).map_or((), |()| waker.wake());
                }
                // The client need not wait for the last reply.
                let _ = timed.flush();
                outcome.err().iter().for_each(super::client::log_departure);
            };
            thread::Builder::new()
                .name("negotiation".into())
                .spawn(negotiation)
                .doing("start a thread")?;
        }
    }

    /// A client that has negotiated. It gets its last reply only here, so no client can send its
    /// requests and leave before the export knows of it, and a successor is always admitted later.
    pub fn next_admitted(&self) -> Option<io::Result<UnixStream>> {
        let Timed { mut stream, unsent, .. } = self.admitted.1.try_recv().ok()?;
        Some(stream.set_nonblocking(true).and_then(|()| stream.write_all(&unsent)).map(|()| stream))
    }
}

/// Repeats `attempt` while a predecessor may still be dying.
fn take<T>(path: &Path, attempt: impl FnMut() -> io::Result<T>) -> anyhow::Result<T> {
    let name = path.display();
    if path.symlink_metadata().is_ok_and(|file| !file.file_type().is_socket()) {
        bail!("{name} exists and is no socket; choose another --socket");
    }
    match outwait_predecessor(attempt) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            bail!("{name} is in use; stop the export that has it, or choose another --socket")
        }
        taken => taken.with_context(|| format!("cannot listen on {name}")),
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A socket left behind is taken over by the next export.
        let _ = fs::remove_file(&self.path);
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
