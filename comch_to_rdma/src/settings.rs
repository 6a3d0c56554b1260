//! What a relay is given when it starts.

use std::sync::Arc;
use std::time::Duration;

use zcstore_metrics::Registry;
use zcstore_protocol::control::{Site, Text};
use zcstore_protocol::{Incarnation, RelayId};
use zcstore_transport::{ChannelListener, Dialer, RelayFabric};
use zcstore_worker::Workers;

/// How a relay behaves.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Which relay this is, across restarts.
    pub relay: RelayId,
    /// Which run of it.
    pub incarnation: Incarnation,
    /// Where it runs.
    pub site: Site,
    /// What runs its workers.
    pub workers: Workers,
    /// How long a peer may take over a step of set-up, and the target may be silent.
    pub control_timeout: Duration,
    /// Shut down when the first connection that opened a queue has ended.
    pub once: bool,
}

/// One tenant's way in.
pub struct Channel {
    /// Empty for the default tenant.
    pub tenant: Text,
    /// Where its initiators come from.
    pub listener: Box<dyn ChannelListener>,
    /// Which of the dialers has its key.
    pub dialer: usize,
}

/// A relay's ways to its peers.
pub struct Io {
    /// One for each tenant.
    pub channels: Vec<Channel>,
    /// The ways to the target, one for each key.
    pub dialers: Vec<Box<dyn Dialer>>,
    /// The fabrics that it may use, in order of preference.
    pub fabrics: Vec<Arc<dyn RelayFabric>>,
    /// Where to count, if anywhere.
    pub meters: Option<Registry>,
}

impl Io {
    /// Those of a relay with only the default tenant.
    pub fn single(
        listener: Box<dyn ChannelListener>,
        dialer: Box<dyn Dialer>,
        fabric: Arc<dyn RelayFabric>,
    ) -> Self {
        let channels = vec![Channel { tenant: Text::default(), listener, dialer: 0 }];
        Self { channels, dialers: vec![dialer], fabrics: vec![fabric], meters: None }
    }
}
