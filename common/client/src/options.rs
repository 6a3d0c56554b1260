//! How to connect.

use std::time::Duration;

use zcstore_protocol::control::{self, ClientId};
use zcstore_transport::shm::ChannelName;

use crate::{Direct, Error};

/// Whether a connection writes, and whether others may.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// It writes if the volume allows that, beside other writers. Refused if one is exclusive.
    #[default]
    ReadWrite,
    /// It only reads, whoever writes.
    ReadOnly,
    /// It claims the volume: it is refused if there is another writer, and others are while it lasts.
    Exclusive,
}

impl Access {
    pub(crate) fn on_wire(self, claim: ClientId) -> control::Access {
        match self {
            Self::ReadWrite => control::Access::ReadWrite,
            Self::ReadOnly => control::Access::ReadOnly,
            Self::Exclusive => control::Access::Exclusive(claim),
        }
    }
}

/// What [`Connection::open`](crate::Connection::open) needs to know. Start from the default and
/// change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Connect to these targets, with no relay. `channel`, `device` and `relay_user` must then be
    /// left as they are.
    pub direct: Option<Direct>,
    /// The relay's channel: a name, or the path of a socket if it has a `/`.
    pub channel: String,
    /// A BlueField's host function, by PCI address, name or interface. The channel is then DOCA
    /// Comch if that is built in and the device supports it, and else the software channel.
    pub device: Option<String>,
    /// A user, by name or number, whose relay may be lent memory. One that runs as this user, as
    /// root or as the package's `zcstore` always may.
    pub relay_user: Option<String>,
    /// Which volume; `None` for the tenant's only one. A pool's is `POOL/NAME`, and a snapshot of
    /// that is `POOL/NAME@SNAPSHOT`.
    pub volume: Option<String>,
    /// Whether to write, and whether alone.
    pub access: Access,
    /// Also write a scratch volume, whose data any benchmark may overwrite. It is for programs that
    /// generate load. Without it, a target refuses a writer of such a volume.
    pub allow_scratch: bool,
    /// How long a peer may be silent while requests wait for it (5 s; 10 ms to a day). It does not
    /// bound a request's age: a slow request on a live connection never times out.
    pub io_timeout: Duration,
    /// How long to wait for the relay or the target to appear, and for each step of set-up and
    /// teardown (10 s).
    pub control_timeout: Duration,
}

impl Options {
    /// Refuses what a direct client would ignore.
    pub(crate) fn check_direct(&self) -> Result<(), Error> {
        let (field, fix) = if self.device.is_some() {
            ("device", "name an RDMA device in Direct::fabric")
        } else if self.channel != ChannelName::DEFAULT {
            ("channel", "name a tenant in Direct::tenant")
        } else if self.relay_user.is_some() {
            ("relay_user", "leave it out")
        } else {
            return Ok(());
        };
        Err(Error::Invalid(format!("Options::{field} does not apply to a direct client; {fix}")))
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            direct: None,
            channel: ChannelName::DEFAULT.into(),
            device: None,
            relay_user: None,
            volume: None,
            access: Access::default(),
            allow_scratch: false,
            io_timeout: Duration::from_secs(5),
            control_timeout: Duration::from_secs(10),
        }
    }
}
