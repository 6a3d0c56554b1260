//! From the relay's flags to its channel and its fabrics.

use std::io::{self, ErrorKind};

use anyhow::anyhow;
use zcstore_cli::{CommonFlags, RdmaFlags};
use zcstore_os::outwait_predecessor;
use zcstore_protocol::control::Transport;
use zcstore_transport::shm::{ChannelName, Guests, Shm, SocketListener};
use zcstore_transport::tcp::TcpRelay;
use zcstore_transport::verbs::VerbsRelay;
use zcstore_transport::{ChannelListener, RelayFabric};

/// The channel, and the fabrics in order of preference.
type Backends = (Box<dyn ChannelListener>, Vec<Box<dyn RelayFabric>>);

pub fn open(
    name: &ChannelName,
    guests: Guests,
    #[cfg_attr(not(feature = "doca"), expect(unused_variables))] representor: Option<&str>,
    common: &CommonFlags,
    rdma: &RdmaFlags,
) -> anyhow::Result<Backends> {
    let explain = |error: io::Error| match error.kind() {
        ErrorKind::AddrInUse => anyhow!(
            "channel '{name}' is taken; stop the relay that has it, or give this one another \
             --command-channel-name"
        ),
        _ => error.into(),
    };

    #[cfg(feature = "doca")]
    {
        use zcstore_transport::doca::{ComchListener, DocaRelay, sdk};
        if let Some((device, settings)) = rdma.open_doca(common, sdk::Job::Server)? {
            let Some(representor) = representor else {
                anyhow::bail!(zcstore_cli::Usage::new(format!(
                    "this device serves a host: give --representor one of: {}; or --transport verbs",
                    device.representors()?.join("; ")
                )));
            };
            let listener =
                ComchListener::bind(&device, representor, name.as_str()).map_err(explain)?;
            return Ok((Box::new(listener), vec![Box::new(DocaRelay::new(device, settings))]));
        }
    }

    let fabrics: Vec<Box<dyn RelayFabric>> = match (rdma.open(common)?, common.fabric.named()) {
        (Some(nic), _) => vec![Box::new(VerbsRelay::new(nic))],
        (None, Some(Transport::Shm)) => vec![Box::new(Shm)],
        (None, Some(Transport::Tcp)) => vec![Box::new(TcpRelay)],
        (None, _) => vec![Box::new(Shm), Box::new(TcpRelay)],
    };
    Ok((
        Box::new(
            outwait_predecessor(|| SocketListener::bind(name))
                .map_err(explain)?
                .with_guests(guests),
        ),
        fabrics,
    ))
}
