//! From the relay's flags to its kind of channel and its fabrics.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use anyhow::{anyhow, ensure};
use zcstore_cli::{CommonFlags, RdmaFlags, Usage};
use zcstore_os::outwait_predecessor;
use zcstore_transport::shm::SocketListener;
use zcstore_transport::{ChannelListener, RelayFabric, WriteMode, open_fabrics};

use crate::tenants::Tenant;

/// What all of a relay's channels are.
pub enum ChannelKind {
    Socket,
    #[cfg(feature = "doca")]
    Comch(zcstore_transport::doca::RelayDevices),
}

/// The fabrics are in order of preference.
pub fn open(
    mode: WriteMode,
    common: &CommonFlags,
    rdma: &RdmaFlags,
) -> anyhow::Result<(ChannelKind, Vec<Arc<dyn RelayFabric>>)> {
    #[cfg(feature = "doca")]
    {
        use zcstore_transport::doca::DocaRelay;

        if let Some((devices, settings)) = rdma.open_doca_relay(common)? {
            ensure!(
                mode != WriteMode::Push,
                Usage::new(
                    "doca has no memory windows, and cannot push writes; use --write-mode auto"
                )
            );
            return Ok((
                ChannelKind::Comch(devices.clone()),
                vec![Arc::new(DocaRelay::new(devices.rdma, settings))],
            ));
        }
    }
    Ok((ChannelKind::Socket, open_fabrics(rdma.fabric(&common.fabric)?, mode, &common.cpus())?))
}

impl ChannelKind {
    /// Refuses a tenant that this kind of channel cannot tell from others.
    pub fn check(&self, tenant: &Tenant) -> anyhow::Result<()> {
        match self {
            Self::Socket => ensure!(
                tenant.representor.is_none(),
                Usage::new("a representor needs a relay that was started with --transport doca")
            ),
            #[cfg(feature = "doca")]
            Self::Comch(devices) => {
                ensure!(
                    tenant.allowed.user.is_none() && tenant.allowed.group.is_none(),
                    Usage::new("Comch knows no users or groups; give each tenant a representor")
                );
                ensure!(
                    tenant.representor.is_some(),
                    Usage::new(format!(
                        "this device serves a host: give --representor one of: {}; or --transport verbs",
                        devices.comch.representors()?.join("; ")
                    ))
                );
            }
        }
        Ok(())
    }

    /// Opens the channel of a tenant that has been checked.
    pub fn listen(&self, tenant: &Tenant) -> anyhow::Result<Box<dyn ChannelListener>> {
        outwait_predecessor(|| self.bind(tenant)).map_err(|error| match error.kind() {
            ErrorKind::AddrInUse => anyhow!(
                "channel '{}' is taken; stop the relay that has it, or give this one another \
                 --command-channel-name or --tenant",
                tenant.channel
            ),
            _ => error.into(),
        })
    }

    fn bind(&self, tenant: &Tenant) -> io::Result<Box<dyn ChannelListener>> {
        Ok(match self {
            Self::Socket => Box::new(SocketListener::bind(&tenant.channel)?),
            #[cfg(feature = "doca")]
            Self::Comch(devices) => {
                let representor = tenant.representor.as_deref().unwrap_or_default();
                Box::new(zcstore_transport::doca::ComchListener::bind(
                    devices,
                    representor,
                    tenant.channel.as_str(),
                )?)
            }
        })
    }
}
