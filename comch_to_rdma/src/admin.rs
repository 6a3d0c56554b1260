//! The relay's admin commands.

use std::sync::{Mutex, PoisonError};

use anyhow::bail;
use zcstore_admin::{
    Administration, ConnectionInfo, ConnectionNumber, Eviction, Rehearsal, SnapshotInfo,
};
use zcstore_cli::Usage;
use zcstore_control::Handle;
use zcstore_relay::Relay;

use crate::load::{Loader, RelayConfig};

pub struct RelayAdmin {
    pub relay: Handle<Relay>,
    pub read_config: Box<dyn Fn() -> anyhow::Result<RelayConfig> + Send + Sync>,
    pub loader: Mutex<Loader>,
}

impl RelayAdmin {
    fn rehearse(
        &self,
        loader: &Loader,
        config: &RelayConfig,
        force: bool,
    ) -> anyhow::Result<Rehearsal> {
        let (draft, changes) = loader.draft(config)?;
        Ok(Rehearsal::new(changes, self.relay.call(move |relay| relay.foresee(&draft))?, force))
    }
}

impl Administration for RelayAdmin {
    fn reload(&self, force: bool) -> anyhow::Result<Vec<String>> {
        let mut loader = self.loader.lock().unwrap_or_else(PoisonError::into_inner);
        let config = (self.read_config)()?;
        if let Some(why) = self.rehearse(&loader, &config, force)?.refusal {
            bail!(why);
        }
        let (channels, changes) = loader.load(&config)?;
        let reloaded = self.relay.call(move |relay| relay.reload(channels))?;
        Ok([changes, reloaded.ended].concat())
    }

    fn rehearse_reload(&self, force: bool) -> anyhow::Result<Rehearsal> {
        let loader = self.loader.lock().unwrap_or_else(PoisonError::into_inner);
        self.rehearse(&loader, &(self.read_config)()?, force)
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
