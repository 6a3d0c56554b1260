//! What a relay is given when it starts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use zcstore_metrics::Registry;
use zcstore_protocol::control::{Secrecy, Site, Text};
use zcstore_protocol::{Incarnation, KeyName, RelayId};
use zcstore_transport::shm::AllowedPeers;
use zcstore_transport::{ChannelListener, Dialer, RelayFabric};
use zcstore_worker::Workers;

use crate::upstream::TargetDialers;

/// How a relay behaves.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Which relay this is, across restarts.
    pub relay: RelayId,
    /// Which run of it.
    pub incarnation: Incarnation,
    /// Where it runs.
    pub site: Site,
    /// Whether `tcp` has to be encrypted on links that have a key.
    pub secrecy: Secrecy,
    /// What runs its workers.
    pub workers: Workers,
    /// How long a peer may take over a step of set-up, and the target may be silent.
    pub control_timeout: Duration,
    /// Shut down when the first connection that opened a queue has ended.
    pub once: bool,
}

/// Names a channel for as long as its listener stays the same.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChannelId {
    /// Its name.
    pub name: String,
    /// The host function that it serves, on a BlueField.
    pub representor: Option<String>,
}

/// One tenant's way in.
#[derive(Default)]
pub struct Channel {
    /// Empty for the default tenant.
    pub tenant: Text,
    /// The key of the link that its connections use.
    pub key: Option<KeyName>,
    /// Who may open it.
    pub allowed: AllowedPeers,
    /// Where its initiators come from, unless the relay is listening there already.
    pub listener: Option<Box<dyn ChannelListener>>,
}

/// All that a reload replaces.
#[derive(Default)]
pub struct Channels {
    /// One for each tenant.
    pub channels: BTreeMap<ChannelId, Channel>,
    /// In order of preference. There is at least one.
    pub targets: Vec<TargetDialers>,
}

/// A relay's ways to its peers.
pub struct Io {
    /// Its tenants and its target.
    pub channels: Channels,
    /// The fabrics that it may use, in order of preference.
    pub fabrics: Vec<Arc<dyn RelayFabric>>,
    /// Where to count, if anywhere.
    pub meters: Option<Registry>,
}

impl Io {
    /// Those of a relay with only the default tenant, and a dialer for each target.
    pub fn single(
        listener: Box<dyn ChannelListener>,
        dialers: Vec<Box<dyn Dialer>>,
        fabric: Arc<dyn RelayFabric>,
    ) -> Self {
        let channel = Channel { listener: Some(listener), ..Channel::default() };
        let target = |dialer: Box<dyn Dialer>| TargetDialers {
            address: dialer.to_string(),
            dialers: [(None, dialer)].into(),
        };
        let channels = Channels {
            channels: [(ChannelId::default(), channel)].into(),
            targets: dialers.into_iter().map(target).collect(),
        };
        Self { channels, fabrics: vec![fabric], meters: None }
    }
}
