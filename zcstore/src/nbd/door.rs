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
use zcstore_os::{Doing, Event, Waker, outwait_predecessor};

use super::handshake::{Offer, negotiate};

/// Clients that are negotiating or being served.
const MAX_CLIENTS: usize = 256;

pub struct Door {
    listener: UnixListener,
    path: PathBuf,
    /// Each negotiation holds a clone, which is how they are counted.
    offer: Arc<Offer>,
    patience: Duration,
    waker: Waker,
    admitted: (Sender<UnixStream>, Receiver<UnixStream>),
}

impl Door {
    /// Listens at `path`, taking over a socket whose owner has died.
    pub fn open(
        path: &Path,
        offer: Offer,
        patience: Duration,
        waker: Waker,
    ) -> anyhow::Result<Self> {
        let name = path.display();
        if path.symlink_metadata().is_ok_and(|file| !file.file_type().is_socket()) {
            bail!("{name} exists and is no socket; choose another --socket");
        }
        let bound = outwait_predecessor(|| {
            if UnixStream::connect(path).is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused)
            {
                fs::remove_file(path)?;
            }
            UnixListener::bind(path)
        });
        let listener = match bound {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                bail!("{name} is in use; stop the export that has it, or choose another --socket")
            }
            bound => bound.with_context(|| format!("cannot listen on {name}"))?,
        };
        listener.set_nonblocking(true)?;
        let (path, offer, admitted) = (path.into(), Arc::new(offer), mpsc::channel());
        Ok(Self { listener, path, offer, patience, waker, admitted })
    }

    pub fn event(&self) -> Event<'_> {
        Event::input(&self.listener)
    }

    /// Starts negotiating with all who are waiting, beside `served` clients.
    pub fn accept(&self, served: usize) -> io::Result<()> {
        loop {
            let stream = match self.listener.accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                accepted => accepted.doing("accept a client")?.0,
            };
            if served + Arc::strong_count(&self.offer) > MAX_CLIENTS {
                log::warn!("a client was refused: the export has its limit of {MAX_CLIENTS}");
                continue;
            }
            let (offer, admitted, waker) =
                (self.offer.clone(), self.admitted.0.clone(), self.waker.clone());
            let mut timed = Timed { stream, deadline: Instant::now() + self.patience };
            let negotiation = move || match negotiate(&mut timed, &offer) {
                Ok(true) if admitted.send(timed.stream).is_ok() => waker.wake(),
                Err(error) => super::client::log_parting(&error),
                Ok(_) => {}
            };
            thread::Builder::new()
                .name("negotiation".into())
                .spawn(negotiation)
                .doing("start a thread")?;
        }
    }

    /// A client that is ready to send requests.
    pub fn next_admitted(&self) -> Option<UnixStream> {
        self.admitted.1.try_recv().ok()
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        // A socket left behind is taken over by the next export.
        let _ = fs::remove_file(&self.path);
    }
}

/// A stream with one deadline for all its calls, which a trickle cannot put off.
struct Timed {
    stream: UnixStream,
    deadline: Instant,
}

impl Timed {
    fn time_left(&self) -> io::Result<Option<Duration>> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() { Err(ErrorKind::TimedOut.into()) } else { Ok(Some(left)) }
    }
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(self.time_left()?)?;
        self.stream.read(buffer)
    }
}

impl Write for Timed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(self.time_left()?)?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
