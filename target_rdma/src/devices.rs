//! From the target's flags to the fabrics that need a device.

use std::sync::Arc;

use anyhow::Context;
use zcstore_cli::{CommonFlags, RdmaFlags};
use zcstore_transport::TargetFabric;
use zcstore_transport::verbs::VerbsTarget;

pub fn open(
    common: &CommonFlags,
    rdma: &RdmaFlags,
    landing_bytes: u32,
) -> anyhow::Result<Vec<Arc<dyn TargetFabric>>> {
    #[cfg(feature = "doca")]
    {
        use zcstore_transport::doca::{DocaTarget, sdk};

        if let Some((device, settings)) = rdma.open_doca(common, sdk::DeviceRole::Rdma)? {
            let mut fabrics: Vec<Arc<dyn TargetFabric>> =
                vec![Arc::new(DocaTarget::new(device, settings))];
            if common.fabric.named().is_none() {
                match verbs(common, rdma, landing_bytes) {
                    Ok(verbs) => fabrics.extend(verbs),
                    Err(error) => log::info!("{error:#}"),
                }
            }
            return Ok(fabrics);
        }
    }
    Ok(Vec::from_iter(verbs(common, rdma, landing_bytes)?))
}

fn verbs(
    common: &CommonFlags,
    rdma: &RdmaFlags,
    landing_bytes: u32,
) -> anyhow::Result<Option<Arc<dyn TargetFabric>>> {
    let Some(nic) = rdma.open(common)? else { return Ok(None) };
    Ok(Some(Arc::new(VerbsTarget::new(nic, landing_bytes).context("cannot use the RDMA device")?)))
}
