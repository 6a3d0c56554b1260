//! The flags' meaning in a build with DOCA.

use std::sync::Arc;

use anyhow::{Context, bail};
use zcstore_protocol::control::Transport;
pub use zcstore_transport::doca::sdk;
use zcstore_transport::doca::sdk::{Device, Job, RdmaSettings};

use crate::{CommonFlags, RdmaFlags, Usage};

impl RdmaFlags {
    /// Opens the device for `job`, if the flags mean `doca`: it was named, or it is `auto` and the
    /// device supports it.
    pub fn open_doca(
        &self,
        common: &CommonFlags,
        job: Job,
    ) -> anyhow::Result<Option<(Arc<Device>, RdmaSettings)>> {
        let is_named = common.fabric.named() == Some(Transport::Doca);
        let rdma_device = self.rdma_device.as_ref();
        let wanted = match job {
            Job::Rdma => rdma_device.or(common.fabric.device.as_ref()),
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
            ("--rdma-device", rdma_device.is_some_and(|it| it != wanted)),
            ("--ib-port", self.ib_port.is_some()),
            ("--mtu", self.mtu.is_some()),
            ("--traffic-class", self.traffic_class.is_some()),
        ];
        let opened = match unsupported.into_iter().find(|(_, is_given)| *is_given) {
            Some((flag, _)) => Err(Usage::new(format!("{flag} does not apply to doca")).into()),
            None => Device::open(wanted, job).context("cannot use doca"),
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
