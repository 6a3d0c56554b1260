//! Set-up of the `shm` fabric.
//!
//! For each connection the target listens on a new Unix socket, and its invitation gives that
//! socket's random name and a one-time token. The relay connects, shows the token, and passes
//! descriptors there.

use std::os::fd::AsFd;

use zcstore_os::{Memory, PacketListener, PacketSocket, SealedFile, SocketName, UserId, host};
use zcstore_protocol::control::{Blob, Transport};
use zcstore_protocol::{Checked, Depth};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::courier::Courier;
use super::rings::{RequestingEnd, RespondingEnd};
use super::target_queue::CopyingQueue;
use crate::{
    Error, LentRegion, Pipe, Plan, RelayAttachment, RelayFabric, Requester, Result, Route,
    TargetAttachment, TargetFabric, TargetQueue,
};

/// Callers at a connection's socket that are looked at before its relay is given up.
const MAX_STRANGERS: usize = 64;

/// The `shm` fabric, for either role.
#[derive(Clone, Copy, Debug)]
pub struct Shm;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Invitation {
    name: [u8; 16],
    token: [u8; 16],
}

impl Invitation {
    /// The prefix keeps a target from steering the relay to some other program's socket.
    fn socket(&self) -> SocketName {
        SocketName::Abstract(format!("zcstore-shm/{:032x}", u128::from_le_bytes(self.name)))
    }
}

impl RelayFabric for Shm {
    fn transport(&self) -> Transport {
        Transport::Shm
    }

    fn attach(&mut self, _: &Route, invitation: &Blob) -> Result<Box<dyn RelayAttachment>> {
        let invitation: Invitation = crate::read_blob(invitation)?;
        let socket = PacketSocket::connect(&invitation.socket())?
            .ok_or_else(|| Error::peer("is not on the relay's machine, which shm needs"))?;
        if socket.peer()?.user != UserId::ours() {
            return Err(Error::peer("does not run as the relay's user, which shm needs"));
        }
        let mut courier = Courier::new(socket);
        courier.send_bytes(&invitation.token)?;
        Ok(Box::new(AtRelay(courier)))
    }
}

struct AtRelay(Courier);

impl RelayAttachment for AtRelay {
    fn path(&self) -> String {
        "through shared memory".into()
    }

    fn export_region(&mut self, region: LentRegion) -> Result<Blob> {
        let file = region.into_memfd()?;
        self.0.send_descriptors(&[file.as_fd()])?;
        Ok(Blob::default())
    }

    fn plan_queue(&mut self, depth: Depth) -> Result<Plan<dyn Requester<Checked>>> {
        let end = RequestingEnd::create(depth, &self.0)?;
        Ok(Box::new(|| Ok(Box::new(end))))
    }
}

impl TargetFabric for Shm {
    fn transport(&self) -> Transport {
        Transport::Shm
    }

    fn attach(&mut self, _: &Route) -> Result<(Box<dyn TargetAttachment>, Blob)> {
        let invitation = Invitation { name: host::random()?, token: host::random()? };
        let listener = PacketListener::bind(invitation.socket())?;
        let attachment =
            AtTarget { relay: Relay::Invited(listener, invitation.token), regions: Vec::new() };
        Ok((Box::new(attachment), Blob(invitation.as_bytes().into())))
    }
}

struct AtTarget {
    relay: Relay,
    regions: Vec<Memory>,
}

enum Relay {
    Invited(PacketListener, [u8; 16]),
    Arrived(Courier),
}

impl Relay {
    /// The courier, with the descriptors for the current call read. The relay sent them before
    /// the call, so there is never anything to wait for.
    fn delivery(&mut self) -> Result<&mut Courier> {
        let absent = || Error::peer("did not come to the shm socket with its token");
        for _ in 0..MAX_STRANGERS {
            match self {
                Self::Arrived(courier) => {
                    return match courier.receive_bytes()? {
                        None => Ok(courier),
                        Some(_) => Err(Error::peer("sent a message in place of descriptors")),
                    };
                }
                Self::Invited(listener, token) => {
                    let socket = listener.accept()?.ok_or_else(absent)?;
                    let same_user = socket.peer()?.user == UserId::ours();
                    let mut courier = Courier::new(socket);
                    if same_user && matches!(courier.receive_bytes(), Ok(Some(it)) if it == *token)
                    {
                        *self = Self::Arrived(courier);
                    }
                }
            }
        }
        Err(absent())
    }
}

impl TargetAttachment for AtTarget {
    fn import_region(&mut self, bytes: u64, _: &Blob) -> Result<()> {
        let [file] = self.relay.delivery()?.take_descriptors()?;
        self.regions.push(Memory::shared(&SealedFile::accept_allocated(file, bytes)?)?);
        Ok(())
    }

    fn mapped_regions(&self) -> Option<&[Memory]> {
        Some(&self.regions)
    }

    fn plan_queue(
        &mut self,
        depth: Depth,
        _: &Blob,
        local: Memory,
    ) -> Result<Plan<dyn TargetQueue>> {
        let rings = RespondingEnd::accept(depth, self.relay.delivery()?)?;
        let regions = self.regions.clone();
        Ok(Box::new(move || Ok(Box::new(CopyingQueue::new(depth, rings, regions, local)))))
    }
}
