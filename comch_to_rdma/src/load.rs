//! From the relay's flags and files to its channels, at the start and at each reload.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use zcstore_admin::Description;
use zcstore_cli::{Release, Usage, read_key};
use zcstore_protocol::control::{Text, shown_name};
use zcstore_relay::{Channel, ChannelId, Channels, TargetDialers};
use zcstore_transport::link::Key;

use crate::backends::ChannelKind;
use crate::targets::TargetFlags;
use crate::tenants::{Tenant, TenantFlags};

/// Targets and tenants that have been checked.
pub struct RelayConfig {
    pub targets: Vec<String>,
    /// There is at least one.
    pub tenants: Vec<(Tenant, Option<Key>)>,
    /// The channels that stay closed since their keys cannot be read, each with its error.
    closed: BTreeMap<String, String>,
}

impl RelayConfig {
    /// Reads the files, and opens no channel.
    pub fn read(
        targets: &TargetFlags,
        tenants: &TenantFlags,
        release: Release,
    ) -> anyhow::Result<Self> {
        let (named, mut tenants, mut closed) =
            (tenants.tenants(release)?, Vec::new(), BTreeMap::new());
        for tenant in named {
            match tenant.psk_file.as_deref().map(read_key).transpose() {
                Ok(key) => tenants.push((tenant, key)),
                Err(error) => {
                    _ = closed
                        .insert(tenant.channel.to_string(), format!("{:#}", tenant.blame(error)))
                }
            }
        }
        let config = Self { targets: targets.targets()?, tenants, closed };
        if config.tenants.is_empty() {
            config.check()?;
        }
        Ok(config)
    }

    /// Fails if any tenant's key cannot be read.
    pub fn check(&self) -> anyhow::Result<()> {
        self.closed.values().next().map_or(Ok(()), |why| Err(Usage::new(why).into()))
    }

    fn describe(&self) -> Description {
        let mut description = Description::default();
        for (place, target) in (1..).zip(&self.targets) {
            description.set(&format!("target {target}"), "preference", place);
        }
        for (Tenant { name, channel, allowed, representor, .. }, key) in &self.tenants {
            for (setting, value) in [
                ("tenant", Some(format!("'{}'", shown_name(name)))),
                ("user", allowed.user.map(|user| user.0.to_string())),
                ("group", allowed.group.map(|group| group.0.to_string())),
                ("representor", representor.clone()),
                ("psk-file", key.as_ref().map(|key| key.name().to_string())),
            ] {
                if let Some(value) = value {
                    description.set(&format!("channel '{channel}'"), setting, value);
                }
            }
        }
        description
    }
}

/// Knows which channels the relay has.
pub struct Loader {
    kind: ChannelKind,
    dial_timeout: Duration,
    open: BTreeSet<ChannelId>,
    closed: BTreeSet<String>,
    description: Description,
}

impl Loader {
    pub fn new(kind: ChannelKind, dial_timeout: Duration) -> Self {
        let (open, closed, description) = Default::default();
        Self { kind, dial_timeout, open, closed, description }
    }

    /// Opens the channels that are new, or changes nothing. The relay has to be given the result,
    /// which comes with a line for each change.
    pub fn load(&mut self, config: &RelayConfig) -> anyhow::Result<(Channels, Vec<String>)> {
        let (mut all, changes) = self.draft(config)?;
        for (tenant, _) in &config.tenants {
            let id = channel_id(tenant);
            if let Some(channel) = all.channels.get_mut(&id).filter(|_| !self.open.contains(&id)) {
                channel.listener =
                    Some(self.kind.listen(tenant).map_err(|error| tenant.blame(error))?);
            }
        }
        for (channel, why) in
            config.closed.iter().filter(|(channel, _)| !self.closed.contains(*channel))
        {
            log::error!("channel '{channel}' stays closed until a reload can read its key: {why}");
        }
        self.open = all.channels.keys().cloned().collect();
        (self.closed, self.description) =
            (config.closed.keys().cloned().collect(), config.describe());
        Ok((all, changes))
    }

    /// The same, but it opens nothing and changes nothing.
    pub fn draft(&self, config: &RelayConfig) -> anyhow::Result<(Channels, Vec<String>)> {
        let (mut all, mut changes) =
            (Channels::default(), config.describe().changes_since(&self.description));
        for (channel, why) in &config.closed {
            // Only a start goes on without a key that it has not missed before.
            if !self.open.is_empty() && !self.closed.contains(channel) {
                return Err(Usage::new(why).into());
            }
            changes.push(format!("channel '{channel}': unavailable: {why}"));
        }
        for (tenant, key) in &config.tenants {
            self.kind.check(tenant).map_err(|error| tenant.blame(error))?;
            let channel = Channel {
                tenant: Text::of(&tenant.name),
                key: key.as_ref().map(Key::name),
                allowed: tenant.allowed,
                listener: None,
            };
            all.channels.insert(channel_id(tenant), channel);
        }
        let keys = || config.tenants.iter().map(|(_, key)| key.as_ref());
        let dialers = |address: &String| TargetDialers::by_tcp(address, keys(), self.dial_timeout);
        all.targets = config.targets.iter().map(dialers).collect();
        Ok((all, changes))
    }
}

fn channel_id(tenant: &Tenant) -> ChannelId {
    ChannelId { name: tenant.channel.to_string(), representor: tenant.representor.clone() }
}
