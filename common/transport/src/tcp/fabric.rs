//! Set-up of the `tcp` fabric.

use std::net::{IpAddr, SocketAddr};

use zcstore_os::Memory;
use zcstore_protocol::control::{Blob, Transport};
use zcstore_protocol::{Checked, Depth};

use super::Rendezvous;
use super::relay_queue::RelayStream;
use super::target_queue::TargetStream;
use crate::{
    LentRegion, Plan, RelayAttachment, RelayFabric, Requester, Result, Route, TargetAttachment,
    TargetFabric, TargetQueue, WriteMode,
};

/// The `tcp` fabric at a relay.
#[derive(Clone, Copy, Debug)]
pub struct TcpRelay(pub WriteMode);

impl RelayFabric for TcpRelay {
    fn transport(&self) -> Transport {
        Transport::Tcp
    }

    fn attach(&mut self, route: &Route, _: &Blob) -> Result<Box<dyn RelayAttachment>> {
        Ok(Box::new(AtRelay { target: route.peer, mode: self.0, regions: Vec::new() }))
    }
}

struct AtRelay {
    target: SocketAddr,
    mode: WriteMode,
    regions: Vec<Memory>,
}

impl RelayAttachment for AtRelay {
    fn path(&self) -> String {
        format!("by TCP to {}", self.target)
    }

    fn export_region(&mut self, region: LentRegion) -> Result<Blob> {
        let file = region.into_memfd()?;
        self.regions.push(Memory::shared(&file)?);
        Ok(Blob::default())
    }

    fn plan_queue(&mut self, depth: Depth) -> Result<Plan<dyn Requester<Checked>>> {
        let (target, regions, mode) = (self.target, self.regions.clone(), self.mode);
        Ok(Box::new(move || Ok(Box::new(RelayStream::new(depth, target, regions, mode)?))))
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

    fn attach(&mut self, route: &Route) -> Result<(Box<dyn TargetAttachment>, Blob)> {
        let attachment = AtTarget { rendezvous: self.0.clone(), relay: route.peer.ip() };
        Ok((Box::new(attachment), Blob::default()))
    }
}

struct AtTarget {
    rendezvous: Rendezvous,
    relay: IpAddr,
}

impl TargetAttachment for AtTarget {
    /// Only the relay ever reaches into a region.
    fn import_region(&mut self, _: u64, _: &Blob) -> Result<()> {
        Ok(())
    }

    fn plan_queue(
        &mut self,
        depth: Depth,
        _: &Blob,
        local: Memory,
    ) -> Result<Plan<dyn TargetQueue>> {
        let appointment = self.rendezvous.expect(self.relay)?;
        Ok(Box::new(move || Ok(Box::new(TargetStream::new(depth, appointment, local)?))))
    }
}
