//! The Unix socket on which an export or an admin socket listens.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use anyhow::{Context, bail};
use rustix::fs::{Mode, fchmod};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use zcstore_os::{Doing, GroupId, SocketFile, SocketName, outwait_predecessor};

use crate::check_place;

const BACKLOG: i32 = 4096;

/// It never blocks, and is removed when dropped.
pub struct ListeningSocket {
    _file: SocketFile,
    listener: UnixListener,
}

impl ListeningSocket {
    /// Fails if `path` is taken. `flag` is what gave the path.
    pub fn check_free(path: &Path, flag: &str) -> anyhow::Result<()> {
        let probe = || match UnixStream::connect(path) {
            Ok(_) => Err(ErrorKind::AddrInUse.into()),
            Err(_) => Ok(()),
        };
        take(path, flag, probe)
    }

    /// Listens at `path`, taking over a socket whose owner has died. The umask says whether the
    /// group may connect, and other users never may.
    pub fn open(path: &Path, flag: &str) -> anyhow::Result<Self> {
        Self::open_to(Mode::RWXU | Mode::RWXG, path, flag)
    }

    /// The same for this user alone.
    pub fn open_private(path: &Path, flag: &str) -> anyhow::Result<Self> {
        Self::open_to(Mode::RUSR | Mode::WUSR, path, flag)
    }

    /// The same for this user and `group`.
    pub fn open_to_group(group: GroupId, path: &Path, flag: &str) -> anyhow::Result<Self> {
        let socket = Self::open_private(path, flag)?;
        std::os::unix::fs::lchown(path, None, Some(group.0)).with_context(|| {
            format!("cannot give {} to {group}; this user must be a member of it", path.display())
        })?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o660))?;
        Ok(socket)
    }

    fn open_to(mode: Mode, path: &Path, flag: &str) -> anyhow::Result<Self> {
        let listener = take(path, flag, || {
            let is_dead = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
            if UnixStream::connect(path).is_err_and(is_dead) {
                fs::remove_file(path)?;
            }
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
            // The file is created with the socket's mode, so it is never more open than that.
            fchmod(&socket, mode)?;
            net::bind(&socket, &SocketAddrUnix::new(path)?)?;
            net::listen(&socket, BACKLOG)?;
            Ok(socket.into())
        })?;
        Ok(Self { _file: SocketFile::new(path), listener })
    }

    /// The next client that is waiting.
    pub fn accept(&self) -> io::Result<Option<UnixStream>> {
        match self.listener.accept() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            accepted => Ok(Some(accepted.doing("accept a client")?.0)),
        }
    }
}

impl AsFd for ListeningSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

/// Repeats `attempt` while a predecessor may still be dying.
fn take<T>(path: &Path, flag: &str, attempt: impl FnMut() -> io::Result<T>) -> anyhow::Result<T> {
    let name = path.display();
    if path.to_str().is_some_and(|text| text.contains("://") || text.starts_with("unix:/"))
        && !path.with_file_name("").exists()
    {
        bail!("{flag} takes the path of a Unix socket, such as /run/disk.sock, and not a URI");
    }
    if looks_like_address(path) {
        bail!(
            "{flag} takes the path of a Unix socket, and does not listen on the network; for a \
             socket called {name}, write ./{name}"
        );
    }
    if path.as_os_str().len() > SocketName::MAX_BYTES {
        bail!(
            "the path of a Unix socket has at most {} bytes; shorten {flag}",
            SocketName::MAX_BYTES
        );
    }
    check_place(path).with_context(|| format!("{flag} {name}"))?;
    if path.symlink_metadata().is_ok_and(|file| !file.file_type().is_socket()) {
        bail!("{name} exists and is no socket; choose another {flag}");
    }
    match outwait_predecessor(attempt) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            bail!("{name} is in use; stop the program that has it, or choose another {flag}")
        }
        taken => taken.with_context(|| format!("cannot listen on {name}")),
    }
}

/// Whether it is a port, or ends in one.
fn looks_like_address(path: &Path) -> bool {
    path.to_str().is_some_and(|text| {
        !text.contains('/')
            && text.rsplit(':').next().is_some_and(|port| port.parse::<u16>().is_ok())
    })
}
