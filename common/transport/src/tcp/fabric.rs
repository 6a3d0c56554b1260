//! Set-up of the `tcp` fabric.

use std::sync::Arc;
use std::time::Duration;

use zcstore_os::{Memory, Splicer, host};
use zcstore_protocol::control::{Blob, Transport};
use zcstore_protocol::{Checked, Depth};

use super::Rendezvous;
use super::relay_queue::RelayStream;
use super::target_queue::TargetStream;
use crate::seam::fabric::required;
use crate::{
    FabricRegion, LentRegion, MovableQueue, Plan, RelayAttachment, RelayFabric, Requester, Result,
    Route, TargetAttachment, TargetFabric, TargetQueue, WriteMode,
};

/// The `tcp` fabric at a relay.
#[derive(Clone, Copy, Debug)]
pub struct TcpRelay(pub WriteMode);

impl RelayFabric for TcpRelay {
    fn transport(&self) -> Transport {
        Transport::Tcp
    }

    fn attach(&self, route: &Route, _: &Blob, _: Duration) -> Result<Arc<dyn RelayAttachment>> {
        Ok(Arc::new(AtRelay { route: *route, mode: self.0 }))
    }
}

struct AtRelay {
    route: Route,
    mode: WriteMode,
}

impl RelayAttachment for AtRelay {
    fn path(&self) -> String {
        format!("by TCP to {}", self.route.peer)
    }

    fn export_region(&self, region: LentRegion) -> Result<(FabricRegion, Blob)> {
        Ok((FabricRegion::Mapped(Memory::shared(&region.into_memfd()?)?), Blob::default()))
    }

    fn create_queue(&self, depth: Depth) -> Result<Box<MovableQueue>> {
        Ok(Box::new(RelayStream::new(depth, self.route, self.mode, Splicer::create())?))
    }

    fn plan_queue(&self, depth: Depth) -> Result<Plan<dyn Requester<Checked>>> {
        let &Self { route, mode } = self;
        Ok(Box::new(move || {
            Ok(Box::new(RelayStream::new(depth, route, mode, Splicer::of_thread())?))
        }))
    }
}

/// The `tcp` fabric at a target. [`TcpLinks::fabric`](crate::link::TcpLinks::fabric) makes it.
#[derive(Clone, Debug)]
pub struct TcpTarget(Rendezvous);

impl TcpTarget {
    pub(crate) fn new(rendezvous: Rendezvous) -> Self {
        Self(rendezvous)
    }
}

impl TargetFabric for TcpTarget {
    fn transport(&self) -> Transport {
        Transport::Tcp
    }

    fn attach(&self, route: &Route, _: Duration) -> Result<(Arc<dyn TargetAttachment>, Blob)> {
        let attachment = AtTarget { rendezvous: self.0.clone(), route: *route };
        Ok((Arc::new(attachment), Blob::default()))
    }
}

struct AtTarget {
    rendezvous: Rendezvous,
    route: Route,
}

impl TargetAttachment for AtTarget {
    fn import_region(&self, _: u64, _: &Blob) -> Result<FabricRegion> {
        Ok(FabricRegion::AtPeer)
    }

    fn plan_queue(
        &self,
        depth: Depth,
        _: &Blob,
        local: Option<Memory>,
    ) -> Result<Plan<dyn TargetQueue>> {
        let (local, expected) = (required(local)?, self.rendezvous.expect(self.route.peer.ip())?);
        let secret = self.route.encrypts.then(host::random).transpose()?;
        Ok(Box::new(move || Ok(Box::new(TargetStream::new(depth, expected, secret, local)?))))
    }
}
