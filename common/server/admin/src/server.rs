//! A server's end of the socket, and SIGHUP.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use serde::Serialize;
use signal_hook::consts::SIGHUP;
use signal_hook::iterator::Signals;
use zcstore_cli::{ListeningSocket, Usage};
use zcstore_metrics::Registry;
use zcstore_os::{Credentials, UserId, spawn_thread};

use crate::messages::{Reply, receive, send};
use crate::{
    AwayClaim, ConnectionInfo, ConnectionNumber, Eviction, Listed, Rehearsal, Request, SnapshotInfo,
};

const MAX_REQUEST_BYTES: u64 = 64 << 10;
/// How long a client may stall before its thread is taken back.
const SILENCE: Duration = Duration::from_secs(10);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// What a server does for its administrator. Calls come on several threads, and may wait.
pub trait Administration: Send + Sync + 'static {
    /// Applies the files as they are now, and says what has changed. If it fails, nothing has.
    fn reload(&self, force: bool) -> anyhow::Result<Vec<String>>;

    /// Says what [`Self::reload`] would do, and changes nothing.
    fn rehearse_reload(&self, force: bool) -> anyhow::Result<Rehearsal>;

    /// Every connection, oldest first.
    fn connections(&self) -> anyhow::Result<Vec<ConnectionInfo>>;

    /// The claims whose clients are not connected.
    fn away_claims(&self) -> anyhow::Result<Vec<AwayClaim>> {
        Ok(Vec::new())
    }

    /// Frees a volume's claim, unless its client is connected.
    fn release(&self, _volume: &str) -> anyhow::Result<Option<AwayClaim>> {
        bail!(Usage::new("only a target has claims; use its admin socket"))
    }

    /// Lets an NVMe host connect to a volume again.
    fn readmit(&self, _volume: &str, _host: &str) -> anyhow::Result<()> {
        bail!(Usage::new("only a target has NVMe hosts; use its admin socket"))
    }

    /// Fences a connection, and keeps its client out.
    fn evict(&self, id: ConnectionNumber) -> anyhow::Result<Eviction>;

    /// Makes a crash-consistent copy of a volume.
    fn snapshot(&self, volume: &str, name: &str) -> anyhow::Result<SnapshotInfo>;
}

/// An admin socket that is bound. Clients and SIGHUP wait until it is served.
pub struct AdminSocket {
    socket: ListeningSocket,
    hangups: Signals,
}

struct Service<Server> {
    server: Server,
    meters: Registry,
}

impl AdminSocket {
    pub(crate) fn open(path: &Path) -> anyhow::Result<Self> {
        let hangups = Signals::new([SIGHUP]).context("cannot handle signals")?;
        let socket = ListeningSocket::open_private(path, "--admin-socket")?;
        Ok(Self { socket, hangups })
    }

    /// Starts serving. The socket's file is removed when the result is dropped.
    pub fn serve(
        self,
        server: impl Administration,
        meters: Registry,
    ) -> io::Result<ListeningSocket> {
        let Self { socket, mut hangups } = self;
        let service = Arc::new(Service { server, meters });
        let (listener, on_signal) =
            (UnixListener::from(socket.as_fd().try_clone_to_owned()?), service.clone());
        listener.set_nonblocking(false)?;
        spawn(move || hangups.forever().for_each(|_| drop(on_signal.reload(false))))?;
        spawn(move || service.accept(&listener))?;
        Ok(socket)
    }
}

impl<Server: Administration> Service<Server> {
    fn accept(self: Arc<Self>, listener: &UnixListener) {
        for socket in listener.incoming() {
            let start = |socket: UnixStream| {
                // The file's mode keeps strangers out too, unless somebody changes it.
                if ![UserId::ours(), UserId::ROOT].contains(&Credentials::of(socket.as_fd())?.user)
                {
                    socket.set_nonblocking(true)?;
                    return reply::<()>(
                        &socket,
                        Err(anyhow!("only the server's user and root can use its admin socket")),
                    );
                }
                let service = self.clone();
                // A client that has gone needs no answer.
                spawn(move || drop(service.answer(&socket)))
            };
            if let Err(error) = socket.and_then(start) {
                log::debug!("cannot take a client of the admin socket: {error}");
                thread::sleep(ACCEPT_RETRY);
            }
        }
    }

    fn answer(&self, socket: &UnixStream) -> io::Result<()> {
        socket.set_read_timeout(Some(SILENCE))?;
        socket.set_write_timeout(Some(SILENCE))?;
        match receive(socket, MAX_REQUEST_BYTES) {
            Ok(Request::Reload { force }) => reply(socket, self.reload(force)),
            Ok(Request::RehearseReload { force }) => {
                reply(socket, self.server.rehearse_reload(force))
            }
            Ok(Request::Connections) => reply(socket, self.list()),
            Ok(Request::Readmit { volume, host }) => {
                reply(socket, self.server.readmit(&volume, &host))
            }
            Ok(Request::Release { volume }) => reply(socket, self.server.release(&volume)),
            Ok(Request::Evict { id }) => reply(socket, self.server.evict(id)),
            Ok(Request::Snapshot { volume, name }) => {
                reply(socket, self.server.snapshot(&volume, &name))
            }
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                let what = format!(
                    "the server does not know this request ({error}); use the `zcstore admin` of its release"
                );
                reply::<()>(socket, Err(Usage::new(what).into()))
            }
            Err(error) => Err(error),
        }
    }

    fn list(&self) -> anyhow::Result<Vec<Listed>> {
        let connections = self.server.connections()?.into_iter().map(Listed::Connection);
        Ok(connections.chain(self.server.away_claims()?.into_iter().map(Listed::Away)).collect())
    }

    fn reload(&self, force: bool) -> anyhow::Result<Vec<String>> {
        let changes = self.server.reload(force);
        self.meters.events().note_reload(changes.is_err());
        match &changes {
            Ok(changes) if changes.is_empty() => log::info!("reloaded: nothing has changed"),
            Ok(changes) => changes.iter().for_each(|change| log::info!("reloaded: {change}")),
            Err(error) => log::error!("a reload failed, and changed nothing: {error:#}"),
        }
        changes
    }
}

fn reply<T: Serialize>(socket: &UnixStream, result: anyhow::Result<T>) -> io::Result<()> {
    let reply = match result {
        Ok(result) => Reply::Result(result),
        Err(error) if error.is::<Usage>() => Reply::Mistake(format!("{error:#}")),
        Err(error) => Reply::Error(format!("{error:#}")),
    };
    send(socket, &reply)
}

fn spawn(run: impl FnOnce() + Send + 'static) -> io::Result<()> {
    spawn_thread("admin", run).map(drop)
}
