//! From the target's flags to the fabrics that need a device.

use anyhow::Context;
use zcstore_cli::{CommonFlags, RdmaFlags};
use zcstore_os::Memory;
use zcstore_transport::TargetFabric;
use zcstore_transport::verbs::VerbsTarget;

/// A device that is open, and becomes a fabric once there is a volume to register with it. It is
/// opened first, so that a wrong flag is reported before a large volume is allocated.
pub type PendingFabric = Box<dyn FnOnce(&[Memory]) -> anyhow::Result<Box<dyn TargetFabric>>>;

pub fn open(
    common: &CommonFlags,
    rdma: &RdmaFlags,
    landing_bytes: u32,
) -> anyhow::Result<Vec<PendingFabric>> {
    #[cfg(feature = "doca")]
    {
        use zcstore_transport::doca::{DocaTarget, sdk};
        if let Some((device, settings)) = rdma.open_doca(common, sdk::Job::Rdma)? {
            let mut devices: Vec<PendingFabric> = vec![Box::new(move |volumes| {
                let fabric = DocaTarget::new(device, settings, volumes);
                Ok(Box::new(fabric.context("cannot register the volume with DOCA")?))
            })];
            if common.fabric.named().is_none() {
                match verbs(common, rdma, landing_bytes) {
                    Ok(verbs) => devices.extend(verbs),
                    Err(error) => log::info!("{error:#}"),
                }
            }
            return Ok(devices);
        }
    }
    Ok(Vec::from_iter(verbs(common, rdma, landing_bytes)?))
}

fn verbs(
    common: &CommonFlags,
    rdma: &RdmaFlags,
    landing_bytes: u32,
) -> anyhow::Result<Option<PendingFabric>> {
    let Some(nic) = rdma.open(common)? else { return Ok(None) };
    Ok(Some(Box::new(move |volumes| {
        let fabric = VerbsTarget::new(nic, volumes, landing_bytes);
        Ok(Box::new(fabric.context("cannot register the volume with the RDMA device")?))
    })))
}
