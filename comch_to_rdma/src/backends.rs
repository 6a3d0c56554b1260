//! From the relay's flags to its channels and its fabrics.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use anyhow::anyhow;
use zcstore_cli::{CommonFlags, RdmaFlags};
use zcstore_os::outwait_predecessor;
use zcstore_protocol::control::Transport;
use zcstore_transport::shm::{Shm, SocketListener};
use zcstore_transport::tcp::TcpRelay;
use zcstore_transport::verbs::VerbsRelay;
use zcstore_transport::{ChannelListener, RelayFabric, WriteMode};

use crate::tenants::Tenant;

/// Each tenant's channel, and the fabrics in order of preference.
type Backends = (Vec<Box<dyn ChannelListener>>, Vec<Arc<dyn RelayFabric>>);

pub fn open(
    tenants: &[Tenant],
    mode: WriteMode,
    common: &CommonFlags,
    rdma: &RdmaFlags,
) -> anyhow::Result<Backends> {
    #[cfg(feature = "doca")]
    {
        use zcstore_cli::Usage;
        use zcstore_transport::doca::{ComchListener, DocaRelay, sdk};
        if let Some((device, settings)) = rdma.open_doca(common, sdk::Job::Server)? {
            if mode == WriteMode::Push {
                anyhow::bail!(Usage::new(
                    "doca has no memory windows, and cannot push writes; use --write-mode auto"
                ));
            }
            let listeners = listen(tenants, |tenant| {
                if tenant.allowed.user.is_some() || tenant.allowed.group.is_some() {
                    anyhow::bail!(Usage::new(
                        "Comch knows no users or groups; give each tenant a representor"
                    ));
                }
                let Some(representor) = &tenant.representor else {
                    anyhow::bail!(Usage::new(format!(
                        "this device serves a host: give --representor one of: {}; or --transport verbs",
                        device.representors()?.join("; ")
                    )));
                };
                let bind = || ComchListener::bind(&device, representor, tenant.channel.as_str());
                Ok(Box::new(outwait_predecessor(bind)?))
            })?;
            return Ok((listeners, vec![Arc::new(DocaRelay::new(device, settings))]));
        }
    }

    let fabrics: Vec<Arc<dyn RelayFabric>> = match (rdma.open(common)?, common.fabric.named()) {
        (Some(nic), _) => vec![Arc::new(VerbsRelay::new(nic, mode))],
        (None, Some(Transport::Shm)) => vec![Arc::new(Shm)],
        (None, Some(Transport::Tcp)) => vec![Arc::new(TcpRelay(mode))],
        (None, _) => vec![Arc::new(Shm), Arc::new(TcpRelay(mode))],
    };
    let listeners = listen(tenants, |tenant| {
        let listener = outwait_predecessor(|| SocketListener::bind(&tenant.channel))?;
        Ok(Box::new(listener.with_allowed(tenant.allowed)))
    })?;
    Ok((listeners, fabrics))
}

fn listen(
    tenants: &[Tenant],
    bind: impl Fn(&Tenant) -> anyhow::Result<Box<dyn ChannelListener>>,
) -> anyhow::Result<Vec<Box<dyn ChannelListener>>> {
    let explain =
        |tenant: &Tenant, error: anyhow::Error| match error.downcast_ref().map(io::Error::kind) {
            Some(ErrorKind::AddrInUse) => anyhow!(
                "channel '{}' is taken; stop the relay that has it, or give this one another \
                 --command-channel-name or --tenant",
                tenant.channel
            ),
            _ => error,
        };
    tenants.iter().map(|tenant| bind(tenant).map_err(|error| explain(tenant, error))).collect()
}
