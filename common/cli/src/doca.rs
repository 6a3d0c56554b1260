//! The flags' meaning in a build with DOCA.

use std::sync::Arc;

use anyhow::{Context, bail};
use zcstore_protocol::control::Transport;
use zcstore_transport::doca::RelayDevices;
pub use zcstore_transport::doca::sdk;
use zcstore_transport::doca::sdk::{Device, DeviceRole, RdmaSettings};

use crate::{CommonFlags, RdmaFlags, Usage};

impl RdmaFlags {
    /// Opens a relay's devices, if the flags mean `doca`.
    pub fn open_doca_relay(
        &self,
        common: &CommonFlags,
    ) -> anyhow::Result<Option<(RelayDevices, RdmaSettings)>> {
        let Some((comch, settings)) = self.open_doca(common, DeviceRole::Server)? else {
            return Ok(None);
        };
        let does_both =
            self.rdma_device.is_none() && comch.info().lacks(DeviceRole::RelayRdma).is_empty();
        let rdma = match self.device(&common.fabric) {
            Some(wanted) if !does_both => {
                Device::open(wanted, DeviceRole::RelayRdma).context("cannot use doca")?
            }
            _ => comch.clone(),
        };
        log::info!("DOCA RDMA on {}", rdma.info());
        Ok(Some((RelayDevices { comch, rdma }, settings)))
    }

    /// Opens the device for `role`, if the flags mean `doca`: it was named, or it is `auto` and the
    /// device supports it.
    pub fn open_doca(
        &self,
        common: &CommonFlags,
        role: DeviceRole,
    ) -> anyhow::Result<Option<(Arc<Device>, RdmaSettings)>> {
        let is_named = common.fabric.named() == Some(Transport::Doca);
        let wanted = match role {
            DeviceRole::Rdma => self.device(&common.fabric),
            _ => common.fabric.device.as_ref(),
        };
        let wanted = match (wanted, common.fabric.named()) {
            (None, Some(Transport::Doca)) => {
                bail!(Usage::new("doca needs --device; `zcstore doctor` lists them"))
            }
            (Some(wanted), None | Some(Transport::Doca)) => wanted,
            _ => return Ok(None),
        };

        let unsupported = [
            ("--pkey", self.pkey.is_some()),
            ("--ib-port", self.ib_port.is_some()),
            ("--mtu", self.mtu.is_some()),
            ("--traffic-class", self.traffic_class.is_some()),
        ];
        let opened = match unsupported.into_iter().find(|(_, is_given)| *is_given) {
            Some((flag, _)) => Err(Usage::new(format!("{flag} does not apply to doca")).into()),
            None => Device::open(wanted, role).context("cannot use doca"),
        };
        match opened {
            Ok(device) => {
                log::info!("DOCA {} on {}", sdk::runtime_version(), device.info());
                Ok(Some((
                    device,
                    RdmaSettings { gid_index: self.gid_index, service_level: self.service_level },
                )))
            }
            Err(error) if is_named => Err(error),
            Err(error) => {
                log::info!("{error:#}; trying verbs");
                Ok(None)
            }
        }
    }
}
