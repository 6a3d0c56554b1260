//! The software channel: a Unix socket for control, rings for requests.

use std::fmt;
use std::io;
use std::str::FromStr;

use zcstore_os::{
    Accepted, Credentials, Event, PacketListener, PacketSocket, Region, SocketName, UserId, host,
};
use zcstore_protocol::control::{Blob, Process};
use zcstore_protocol::{Depth, RegionId, Request};

use super::descriptor_socket::DescriptorSocket;
use super::rings::{RequestingEnd, RespondingEnd};
use super::trust::{AllowedPeers, check_relay};
use crate::{
    ChannelListener, Deferred, Error, InitiatorChannel, LentRegion, Pipe, Plan, RelayChannel,
    Requester, Responder, Result,
};

const ABSTRACT_PREFIX: &str = "zcstore/";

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

/// Either end of a software channel.
#[derive(Debug)]
pub struct SocketChannel {
    socket: DescriptorSocket,
    peer: Credentials,
    /// Why the relay turns this initiator away.
    refusal: Option<Error>,
}

impl SocketChannel {
    /// Connects an initiator; `None` if no relay has that name yet.
    pub fn connect(name: &ChannelName) -> Result<Option<Self>> {
        Self::connect_trusting(name, None)
    }

    /// Both ends of a channel inside this process.
    pub fn pair() -> Result<[Self; 2]> {
        let [first, second] = PacketSocket::pair()?;
        let end = |socket: PacketSocket| -> Result<Self> {
            Ok(Self { peer: socket.peer()?, socket: DescriptorSocket::new(socket), refusal: None })
        };
        Ok([end(first)?, end(second)?])
    }

    /// As [`Self::connect`], and the relay may also run as `relay_user`.
    pub fn connect_trusting(
        name: &ChannelName,
        relay_user: Option<UserId>,
    ) -> Result<Option<Self>> {
        let Some(socket) = PacketSocket::connect(&name.socket())? else { return Ok(None) };
        let peer = socket.peer()?;
        check_relay(peer.user, relay_user)?;
        Ok(Some(Self { socket: DescriptorSocket::new(socket), peer, refusal: None }))
    }
}

impl Pipe for SocketChannel {
    fn send_bytes(&mut self, message: &[u8]) -> Result<()> {
        self.socket.send_bytes(message)
    }

    fn receive_bytes(&mut self) -> Result<Option<Vec<u8>>> {
        // A stranger ends here, with nothing of its own read, like any connection that fails.
        self.refusal.take().map_or_else(|| self.socket.receive_bytes(), Err)
    }

    fn event(&self) -> Option<Event<'_>> {
        self.socket.event()
    }
}

impl InitiatorChannel for SocketChannel {
    fn export_region(&mut self, _: RegionId, region: &Region) -> Result<Blob> {
        super::region::send(&self.socket, region.file())
    }

    fn relay_process(&self) -> Option<u32> {
        // The kernel gives 0 for a process in a namespace that we cannot see.
        self.peer.process.try_into().ok().filter(|&id| id != 0)
    }

    fn plan_queue(&mut self, depth: Depth) -> Result<Plan<dyn Requester<Request>>> {
        let end = RequestingEnd::create(depth, &self.socket)?;
        Ok(Box::new(|| Ok(Box::new(end))))
    }
}

impl RelayChannel for SocketChannel {
    fn is_among(&self, allowed: AllowedPeers) -> bool {
        allowed.check(&self.peer).is_ok()
    }

    fn process(&self) -> Option<Process> {
        Some(Process { id: self.peer.process.try_into().unwrap_or(0), user: self.peer.user.0 })
    }

    fn import_region(&mut self, bytes: u64, handle: Blob) -> Deferred<LentRegion> {
        let delivery = self.socket.take_delivery();
        Box::new(move || super::region::accept(delivery, bytes, &handle).map(LentRegion::Memfd))
    }

    fn plan_queue(&mut self, depth: Depth, _: Blob) -> Deferred<Plan<dyn Responder>> {
        let delivery = self.socket.take_delivery();
        Box::new(move || {
            let end = RespondingEnd::accept(depth, delivery)?;
            Ok(Box::new(|| Ok(Box::new(end))))
        })
    }
}

/// A relay's software channel.
#[derive(Debug)]
pub struct SocketListener {
    listener: PacketListener,
    allowed: AllowedPeers,
}

impl SocketListener {
    /// Claims the name, for the relay's own user and root.
    pub fn bind(name: &ChannelName) -> io::Result<Self> {
        let listener = PacketListener::bind(name.socket())?;
        Ok(Self { listener, allowed: AllowedPeers::default() })
    }
}

impl ChannelListener for SocketListener {
    fn set_allowed(&mut self, allowed: AllowedPeers) {
        self.allowed = allowed;
    }

    fn accept(&mut self) -> io::Result<Option<Box<dyn RelayChannel>>> {
        let Some(Accepted { socket, shortage }) = self.listener.accept_with_spare()? else {
            return Ok(None);
        };
        let peer = socket.peer()?;
        let refusal = self.allowed.check(&peer).err().or(shortage.map(Error::Local));
        Ok(Some(Box::new(SocketChannel { socket: DescriptorSocket::new(socket), peer, refusal })))
    }

    fn event(&self) -> Option<Event<'_>> {
        Some(self.listener.event())
    }
}
