//! A tenant, as a running relay knows it. Each has one channel.

use std::sync::Arc;

use zcstore_control::JobGroup;
use zcstore_protocol::KeyName;
use zcstore_protocol::control::Text;
use zcstore_transport::ChannelListener;
use zcstore_transport::shm::AllowedPeers;

use crate::settings::ChannelId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TenantId(pub u64);

impl TenantId {
    pub fn job_group(self) -> JobGroup {
        JobGroup(self.0)
    }
}

#[derive(Default)]
pub struct Tenant {
    pub name: Text,
    /// The tenant, as messages name it.
    pub holder: Arc<str>,
    pub channel: ChannelId,
    pub allowed: AllowedPeers,
    /// The key of the links for its new connections.
    pub key: Option<KeyName>,
    /// Until it is removed, or the relay shuts down.
    pub listener: Option<Box<dyn ChannelListener>>,
    /// Channel ends that are being closed in the background.
    pub closing: usize,
}
