//! Set-up of the `doca` fabric.

use std::io;
use std::sync::Arc;

use zcstore_doca::{Device, Map, Payload, Rdma, RdmaSettings};
use zcstore_os::Memory;
use zcstore_protocol::control::{Blob, Transport};
use zcstore_protocol::{Checked, Depth, Reply, Request};

use super::messenger::{Messenger, slots};
use super::target_queue::{DocaQueue, TRANSFERS};
use crate::{
    Error, LentRegion, Plan, RelayAttachment, RelayFabric, Requester, Result, Route,
    TargetAttachment, TargetFabric, TargetQueue,
};

/// The `doca` fabric at a relay. Its device must be the channel's, on which regions are imported.
#[derive(Clone)]
pub struct DocaRelay {
    device: Arc<Device>,
    settings: RdmaSettings,
    /// Of one connection, in the clone that is its attachment.
    regions: Vec<Arc<Map>>,
}

impl DocaRelay {
    /// The fabric on `device`.
    pub fn new(device: Arc<Device>, settings: RdmaSettings) -> Self {
        Self { device, settings, regions: Vec::new() }
    }
}

impl RelayFabric for DocaRelay {
    fn transport(&self) -> Transport {
        Transport::Doca
    }

    fn attach(&mut self, _: &Route, _: &Blob) -> Result<Box<dyn RelayAttachment>> {
        Ok(Box::new(self.clone()))
    }
}

impl RelayAttachment for DocaRelay {
    fn path(&self) -> String {
        "by DOCA RDMA (try --gid-index on both servers)".into()
    }

    fn export_region(&mut self, region: LentRegion) -> Result<Blob> {
        let LentRegion::Doca(map) = region else {
            return Err(Error::local("can use the doca fabric only behind a Comch channel"));
        };
        let blob = map.export_rdma().map_err(Error::Local)?;
        self.regions.push(map);
        Ok(Blob(blob))
    }

    fn plan_queue(&mut self, depth: Depth) -> Result<Plan<dyn Requester<Checked>>> {
        let (device, settings) = (self.device.clone(), self.settings);
        Ok(Box::new(move || {
            let carrier = Rdma::new(&device, settings, slots(depth, usize::MAX), None)?;
            Ok(Box::new(Messenger::<_, Request, Reply>::new(carrier, depth, None)?))
        }))
    }
}

/// The `doca` fabric at a target.
#[derive(Clone)]
pub struct DocaTarget {
    device: Arc<Device>,
    settings: RdmaSettings,
    volumes: Vec<Arc<Map>>,
    /// Of one connection, in the clone that is its attachment.
    regions: Vec<Arc<Map>>,
}

impl DocaTarget {
    /// The fabric on `device`, with the memory of each of `volumes` registered once and for all.
    pub fn new(
        device: Arc<Device>,
        settings: RdmaSettings,
        volumes: &[Memory],
    ) -> io::Result<Self> {
        let volumes =
            volumes.iter().map(|it| Map::local(&device, it.clone())).collect::<io::Result<_>>()?;
        Ok(Self { device, settings, volumes, regions: Vec::new() })
    }
}

impl TargetFabric for DocaTarget {
    fn transport(&self) -> Transport {
        Transport::Doca
    }

    fn attach(&mut self, _: &Route) -> Result<(Box<dyn TargetAttachment>, Blob)> {
        Ok((Box::new(self.clone()), Blob::default()))
    }
}

impl TargetAttachment for DocaTarget {
    fn import_region(&mut self, bytes: u64, handle: &Blob) -> Result<()> {
        self.regions.push(Map::import(&self.device, &handle.0, bytes)?);
        Ok(())
    }

    fn plan_queue(
        &mut self,
        depth: Depth,
        peer: &Blob,
        local: Memory,
    ) -> Result<Plan<dyn TargetQueue>> {
        let local = match self.volumes.iter().find(|volume| volume.covers(&local)) {
            Some(volume) => volume.clone(),
            None => Map::local(&self.device, local)?,
        };
        let transfers = depth.credits().min(TRANSFERS);
        let payload = Payload { local, regions: self.regions.clone(), slots: transfers };
        let (device, settings, peer) = (self.device.clone(), self.settings, peer.clone());
        Ok(Box::new(move || {
            let carrier = Rdma::new(&device, settings, slots(depth, usize::MAX), Some(payload))?;
            Ok(Box::new(DocaQueue::new(Messenger::new(carrier, depth, Some(&peer))?, transfers)))
        }))
    }
}
