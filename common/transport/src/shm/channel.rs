//! The software channel: a Unix socket for control, rings for requests.

use std::fmt;
use std::io;
use std::os::fd::AsFd;
use std::str::FromStr;

use zcstore_os::{
    Credentials, Event, PacketListener, PacketSocket, Region, SealedFile, SocketName, host,
};
use zcstore_protocol::control::Blob;
use zcstore_protocol::{Depth, Request};

use super::courier::Courier;
use super::rings::{RequestingEnd, RespondingEnd};
use crate::{
    ChannelListener, Error, InitiatorChannel, LentRegion, Pipe, Plan, RelayChannel, Requester,
    Responder, Result,
};

const ABSTRACT_PREFIX: &str = "zcstore/";
const ROOT: u32 = 0;

/// A channel's name: a file path if it has a `/`, else the abstract socket `zcstore/NAME`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChannelName(String);

impl ChannelName {
    /// The name that every program uses unless told otherwise.
    pub const DEFAULT: &str = "storage_zero_copy_comch";

    /// The name as it was given.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Equal for two names on this machine exactly when they are the same channel.
    pub fn identity(&self) -> String {
        match self.socket() {
            SocketName::Path(path) => format!("{:?}", std::path::absolute(&path).unwrap_or(path)),
            SocketName::Abstract(name) => format!("{}/{name}", host::network_namespace()),
        }
    }

    fn socket(&self) -> SocketName {
        if self.0.contains('/') {
            SocketName::Path(self.0.clone().into())
        } else {
            SocketName::Abstract(format!("{ABSTRACT_PREFIX}{}", self.0))
        }
    }
}

impl FromStr for ChannelName {
    type Err = String;

    fn from_str(name: &str) -> std::result::Result<Self, String> {
        let prefix = if name.contains('/') { 0 } else { ABSTRACT_PREFIX.len() };
        let most = SocketName::MAX_BYTES - prefix;
        if !(1..=most).contains(&name.len()) {
            return Err(format!("a channel name has 1 to {most} bytes, not {}", name.len()));
        }
        if name.contains(char::is_control) {
            return Err("a channel name has no control characters".into());
        }
        Ok(Self(name.into()))
    }
}

impl fmt::Display for ChannelName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn is_trusted(peer: Credentials) -> bool {
    peer.user == host::user() || peer.user == ROOT
}

/// Either end of a software channel.
#[derive(Debug)]
pub struct SocketChannel {
    courier: Courier,
    peer: Credentials,
}

impl SocketChannel {
    /// Connects an initiator; `None` if no relay has that name yet.
    pub fn connect(name: &ChannelName) -> Result<Option<Self>> {
        let Some(socket) = PacketSocket::connect(&name.socket())? else { return Ok(None) };
        let channel = Self::new(socket)?;
        if !is_trusted(channel.peer) {
            return Err(Error::Peer(format!(
                "runs as user {}, and memory is lent only to this user ({}) or root; \
                 run relay and initiator as the same user",
                channel.peer.user,
                host::user()
            )));
        }
        Ok(Some(channel))
    }

    fn new(socket: PacketSocket) -> io::Result<Self> {
        Ok(Self { peer: socket.peer()?, courier: Courier::new(socket) })
    }
}

impl Pipe for SocketChannel {
    fn send_bytes(&mut self, message: &[u8]) -> Result<()> {
        self.courier.send_bytes(message)
    }

    fn receive_bytes(&mut self) -> Result<Option<Vec<u8>>> {
        // An initiator has checked its relay before this. A relay turns a stranger away here,
        // having read nothing of it, by the same path as any other connection that fails.
        if !is_trusted(self.peer) {
            let (theirs, ours) = (self.peer.user, host::user());
            return Err(Error::Peer(format!(
                "runs as user {theirs}, and this channel admits only user {ours} and root"
            )));
        }
        self.courier.receive_bytes()
    }

    fn event(&self) -> Option<Event<'_>> {
        self.courier.event()
    }
}

impl InitiatorChannel for SocketChannel {
    fn export_region(&mut self, region: &Region) -> Result<Blob> {
        self.courier.send_descriptors(&[region.file().as_fd()])?;
        Ok(Blob::default())
    }

    fn plan_queue(&mut self, depth: Depth) -> Result<Plan<dyn Requester<Request>>> {
        let end = RequestingEnd::create(depth, &self.courier)?;
        Ok(Box::new(|| Ok(Box::new(end))))
    }
}

impl RelayChannel for SocketChannel {
    fn peer(&self) -> String {
        format!("process {} of user {}", self.peer.process, self.peer.user)
    }

    fn import_region(&mut self, bytes: u64, _: &Blob) -> Result<LentRegion> {
        let [file] = self.courier.take_descriptors()?;
        Ok(LentRegion::Memfd(SealedFile::accept_allocated(file, bytes)?))
    }

    fn plan_queue(&mut self, depth: Depth, _: &Blob) -> Result<Plan<dyn Responder>> {
        let end = RespondingEnd::accept(depth, &mut self.courier)?;
        Ok(Box::new(|| Ok(Box::new(end))))
    }
}

/// A relay's software channel. It admits the relay's own user, and root.
#[derive(Debug)]
pub struct SocketListener(PacketListener);

impl SocketListener {
    /// Claims the name.
    pub fn bind(name: &ChannelName) -> io::Result<Self> {
        PacketListener::bind(name.socket()).map(Self)
    }
}

impl ChannelListener for SocketListener {
    fn accept(&mut self) -> io::Result<Option<Box<dyn RelayChannel>>> {
        let Some(socket) = self.0.accept()? else { return Ok(None) };
        Ok(Some(Box::new(SocketChannel::new(socket)?)))
    }

    fn event(&self) -> Option<Event<'_>> {
        Some(self.0.event())
    }
}
