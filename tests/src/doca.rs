//! The DOCA back end on the devices of the SDK's test double.

use std::sync::Arc;

use zcstore_transport::doca::sdk::{Device, DeviceRole, RdmaSettings};
use zcstore_transport::doca::{ComchChannel, ComchListener, DocaRelay, DocaTarget, RelayDevices};
use zcstore_transport::{ChannelListener, InitiatorChannel, RelayFabric, TargetFabric};

use crate::PATIENCE;

/// The host's function, and so also the address of its representor.
pub const HOST: &str = "3b:00.0";
/// The DPU's physical function, and its scalable function too.
pub const DPU: &str = "03:00.0";
/// An adapter with RDMA and no Comch.
pub const STORAGE: &str = "81:00.0";

pub(crate) fn initiator_channel(name: &str) -> Box<dyn InitiatorChannel> {
    let device = Device::open(HOST, DeviceRole::Client).unwrap();
    Box::new(ComchChannel::connect(&device, name, PATIENCE).unwrap().unwrap())
}

pub(crate) fn relay_ends(name: &str) -> (Box<dyn ChannelListener>, Arc<dyn RelayFabric>) {
    let [comch, rdma] =
        [DeviceRole::Server, DeviceRole::RelayRdma].map(|role| Device::open(DPU, role).unwrap());
    let devices = RelayDevices { comch, rdma };
    let listener = ComchListener::bind(&devices, HOST, name).unwrap();
    (Box::new(listener), Arc::new(DocaRelay::new(devices.rdma, RdmaSettings::default())))
}

pub(crate) fn target_fabric() -> Arc<dyn TargetFabric> {
    let device = Device::open(STORAGE, DeviceRole::Rdma).unwrap();
    Arc::new(DocaTarget::new(device, RdmaSettings::default()))
}
