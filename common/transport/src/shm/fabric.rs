//! Set-up of the `shm` fabric.
//!
//! For each connection the target listens on a new Unix socket, and its invitation gives that
//! socket's random name and a one-time token. The relay connects, shows the token, and passes
//! descriptors there.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use zcstore_os::{Memory, PacketListener, PacketSocket, SocketName, UserId, host};
use zcstore_protocol::Depth;
use zcstore_protocol::control::{Blob, Transport};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::descriptor_socket::{Delivery, DescriptorSocket};
use super::rings::{RequestingEnd, RespondingEnd};
use super::target_queue::CopyingQueue;
use crate::{
    Error, FabricRegion, LentRegion, MovableQueue, Pipe, Plan, RelayAttachment, RelayFabric,
    Result, Route, TargetAttachment, TargetFabric, TargetQueue,
};

/// Callers at a connection's socket that are looked at before its relay is given up.
const MAX_CALLERS: usize = 64;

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

    fn attach(
        &self,
        _: &Route,
        invitation: &Blob,
        _: Duration,
    ) -> Result<Arc<dyn RelayAttachment>> {
        let invitation: Invitation = crate::read_blob(invitation)?;
        let socket = PacketSocket::connect(&invitation.socket())?
            .ok_or_else(|| Error::peer("is on another machine, so shm cannot be used"))?;
        if socket.peer()?.user != UserId::ours() {
            return Err(Error::peer("runs as another user, so shm cannot be used"));
        }
        let mut socket = DescriptorSocket::new(socket);
        socket.send_bytes(&invitation.token)?;
        Ok(Arc::new(AtRelay(socket)))
    }
}

struct AtRelay(DescriptorSocket);

impl RelayAttachment for AtRelay {
    fn path(&self) -> String {
        "through shared memory".into()
    }

    fn export_region(&self, region: LentRegion) -> Result<(FabricRegion, Blob)> {
        Ok((FabricRegion::AtPeer, super::region::send(&self.0, &region.into_memfd()?)?))
    }

    fn create_queue(&self, depth: Depth) -> Result<Box<MovableQueue>> {
        Ok(Box::new(RequestingEnd::create(depth, &self.0)?))
    }
}

impl TargetFabric for Shm {
    fn transport(&self) -> Transport {
        Transport::Shm
    }

    fn attach(&self, _: &Route, _: Duration) -> Result<(Arc<dyn TargetAttachment>, Blob)> {
        let invitation = Invitation { name: host::random()?, token: host::random()? };
        let listener = PacketListener::bind(invitation.socket())?;
        let attachment = AtTarget(Mutex::new(Relay::Invited(listener, invitation.token)));
        Ok((Arc::new(attachment), Blob(invitation.as_bytes().into())))
    }
}

struct AtTarget(Mutex<Relay>);

enum Relay {
    Invited(PacketListener, [u8; 16]),
    Arrived(DescriptorSocket),
}

impl AtTarget {
    /// The descriptors for the present call. The relay sent them before the call, so there is
    /// never anything to wait for.
    fn delivery(&self) -> Result<Delivery> {
        let absent = || Error::peer("did not come to the shm socket with its token");
        let mut relay = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for _ in 0..MAX_CALLERS {
            match &mut *relay {
                Relay::Arrived(socket) => return socket.read_last_delivery(),
                Relay::Invited(listener, token) => {
                    let socket = listener.accept()?.ok_or_else(absent)?;
                    let same_user = socket.peer()?.user == UserId::ours();
                    let mut socket = DescriptorSocket::new(socket);
                    if same_user && matches!(socket.receive_bytes(), Ok(Some(it)) if it == *token) {
                        *relay = Relay::Arrived(socket);
                    }
                }
            }
        }
        Err(absent())
    }
}

impl TargetAttachment for AtTarget {
    fn maps_regions(&self) -> bool {
        true
    }

    fn discard_call(&self) {
        drop(self.delivery());
    }

    fn import_region(&self, bytes: u64, handle: &Blob) -> Result<FabricRegion> {
        let file = super::region::accept(self.delivery()?, bytes, handle)?;
        Ok(FabricRegion::Mapped(Memory::shared(&file)?))
    }

    fn plan_queue(
        &self,
        depth: Depth,
        _: &Blob,
        local: Option<Memory>,
    ) -> Result<Plan<dyn TargetQueue>> {
        let rings = RespondingEnd::accept(depth, self.delivery()?)?;
        Ok(Box::new(move || Ok(Box::new(CopyingQueue::new(depth, rings, local)))))
    }
}
