//! The relay's admin commands.

use std::sync::{Mutex, PoisonError};

use anyhow::bail;
use zcstore_admin::{Administration, ConnectionInfo, ConnectionNumber, Eviction, SnapshotInfo};
use zcstore_cli::Usage;
use zcstore_control::Handle;

use crate::Relay;
use crate::load::{Loader, RelayConfig};

pub struct RelayAdmin {
    pub relay: Handle<Relay>,
    pub read_config: Box<dyn Fn() -> anyhow::Result<RelayConfig> + Send + Sync>,
    pub loader: Mutex<Loader>,
}

impl Administration for RelayAdmin {
    /// It has no volumes, and so nothing to force.
    fn reload(&self, _force: bool) -> anyhow::Result<Vec<String>> {
        let mut loader = self.loader.lock().unwrap_or_else(PoisonError::into_inner);
        let (channels, changes) = loader.load(&(self.read_config)()?)?;
        let reloaded = self.relay.call(move |relay| relay.reload(channels))?;
        Ok([changes, reloaded.ended].concat())
    }

    fn connections(&self) -> anyhow::Result<Vec<ConnectionInfo>> {
        Ok(self.relay.call(|relay| relay.connections())?)
    }

    fn evict(&self, _: ConnectionNumber) -> anyhow::Result<Eviction> {
        bail!(Usage::new(
            "only a target can keep a client out; use its admin socket, and the id that it lists"
        ))
    }

    fn snapshot(&self, _: &str, _: &str) -> anyhow::Result<SnapshotInfo> {
        bail!(Usage::new("a relay has no volumes; use the admin socket of its target"))
    }
}
