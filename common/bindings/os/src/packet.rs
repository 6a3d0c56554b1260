//! Unix sockets that keep message boundaries, carry descriptors and never block.

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::{Accepted, Credentials, Doing, Event, accept_with_spare};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const MAX_DESCRIPTORS: usize = 2;
/// Room for as many as Linux lets a peer send. It would close the rest, which can block.
const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(253));
const BACKLOG: i32 = 4096;

/// Where a socket listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SocketName {
    /// In the network namespace's abstract names, which vanish with their socket.
    Abstract(String),
    /// In the file system.
    Path(PathBuf),
}

impl SocketName {
    /// The longest name of either kind.
    pub const MAX_BYTES: usize = 107;

    fn address(&self) -> Result<SocketAddrUnix, Errno> {
        match self {
            Self::Abstract(name) => SocketAddrUnix::new_abstract_name(name.as_bytes()),
            Self::Path(path) => SocketAddrUnix::new(path),
        }
    }
}

impl fmt::Display for SocketName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Abstract(name) => write!(f, "@{}", name.escape_debug()),
            Self::Path(path) => path.display().fmt(f),
        }
    }
}

fn new_socket() -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
}

/// As on an abstract name, a peer's credentials decide whether it may stay.
fn open_to_everyone(path: &Path) -> Result<(), Errno> {
    // The folder may be a tenant's, who could put a link to any file in the socket's place.
    let file = fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    if FileType::from_raw_mode(fs::fstat(&file)?.st_mode) != FileType::Socket {
        return Err(Errno::NOTSOCK);
    }
    fs::chmod(format!("/proc/self/fd/{}", file.as_raw_fd()), Mode::from(0o666))
}

/// A listening socket. One in the file system is removed when dropped.
#[derive(Debug)]
pub struct PacketListener {
    _file: Option<crate::SocketFile>,
    fd: OwnedFd,
}

impl PacketListener {
    /// Listens on `name`, taking over a socket file whose owner has died.
    pub fn bind(name: SocketName) -> io::Result<Self> {
        let listen = || {
            let (fd, address) = (new_socket()?, name.address()?);
            if let SocketName::Path(path) = &name
                && path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket())
                && net::connect(new_socket()?, &address) == Err(Errno::CONNREFUSED)
            {
                fs::unlink(path)?;
            }
            net::bind(&fd, &address)?;
            if let SocketName::Path(path) = &name {
                open_to_everyone(path)?;
            }
            net::listen(&fd, BACKLOG)?;
            rustix::io::Result::Ok(fd)
        };
        let fd = listen().doing(format_args!("listen on {name}"))?;
        let file = if let SocketName::Path(path) = &name {
            Some(crate::SocketFile::new(path))
        } else {
            None
        };
        Ok(Self { _file: file, fd })
    }

    /// The next peer that is waiting.
    pub fn accept(&self) -> io::Result<Option<PacketSocket>> {
        match net::accept_with(&self.fd, FLAGS) {
            Err(Errno::AGAIN) => Ok(None),
            fd => Ok(Some(PacketSocket(fd.doing("accept a peer")?))),
        }
    }

    /// As [`Self::accept`], even if that takes the process's spare descriptor.
    pub fn accept_with_spare(&self) -> io::Result<Option<Accepted<PacketSocket>>> {
        accept_with_spare(|| net::accept_with(&self.fd, FLAGS).map(PacketSocket))
    }

    /// Signals when a peer is waiting.
    pub fn event(&self) -> Event<'_> {
        Event::input(&self.fd)
    }
}

/// What one call to [`PacketSocket::receive`] brought.
#[derive(Debug)]
pub enum Packet<'a> {
    /// Nothing yet.
    Again,
    /// The peer has closed the socket.
    Closed,
    /// A message.
    Message(&'a [u8]),
}

/// A connected socket.
#[derive(Debug)]
pub struct PacketSocket(OwnedFd);

impl PacketSocket {
    /// Connects to `name`; `None` if nobody is listening there, or too many are waiting.
    pub fn connect(name: &SocketName) -> io::Result<Option<Self>> {
        let connect = || {
            let fd = new_socket()?;
            match net::connect(&fd, &name.address()?) {
                Err(Errno::CONNREFUSED | Errno::NOENT | Errno::AGAIN) => Ok(None),
                connected => connected.map(|()| Some(Self(fd))),
            }
        };
        connect().doing(format_args!("connect to {name}"))
    }

    /// Two that are connected to each other.
    pub fn pair() -> io::Result<[Self; 2]> {
        let pair = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None);
        Ok(<[_; 2]>::from(pair.doing("create a socket")?).map(Self))
    }

    /// Who connected, or who listened.
    pub fn peer(&self) -> io::Result<Credentials> {
        Credentials::of(self.0.as_fd())
    }

    /// Sends a message that is not empty, with up to two descriptors. A full socket is an error:
    /// our protocols never have more than a few messages under way.
    pub fn send(&self, message: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            assert!(ancillary.push(SendAncillaryMessage::ScmRights(descriptors)));
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        net::sendmsg(&self.0, &[IoSlice::new(message)], &mut ancillary, flags)?;
        Ok(())
    }

    /// The next message. One that does not fit `buffer` is an error. Whatever the outcome, the
    /// descriptors that came are added to `descriptors`, since closing a peer's descriptor can block.
    pub fn receive<'a>(
        &self,
        buffer: &'a mut [u8],
        descriptors: &mut Vec<OwnedFd>,
    ) -> io::Result<Packet<'a>> {
        let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let received = loop {
            match net::recvmsg(&self.0, &mut [IoSliceMut::new(buffer)], &mut ancillary, flags) {
                Err(Errno::AGAIN) => return Ok(Packet::Again),
                // Reported once, ahead of the last words of a peer that left ours unread.
                Err(Errno::CONNRESET) => {}
                received => break received?,
            }
        };
        let before = descriptors.len();
        for item in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(passed) = item {
                descriptors.extend(passed);
            }
        }
        let refuse = |why: String| Err(io::Error::new(io::ErrorKind::InvalidData, why));
        if received.flags.contains(ReturnFlags::TRUNC) {
            return refuse(format!("sent a message of more than {} bytes", buffer.len()));
        }
        if descriptors.len() > before + MAX_DESCRIPTORS {
            return refuse(format!("sent more than {MAX_DESCRIPTORS} descriptors in a message"));
        }
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE).doing("receive a descriptor");
        }
        let message = &buffer[..received.bytes];
        Ok(if message.is_empty() { Packet::Closed } else { Packet::Message(message) })
    }

    /// Signals when there is a message, or the peer has gone.
    pub fn event(&self) -> Event<'_> {
        Event::input(&self.0)
    }
}
