//! From the relay's flags and files to its channels, at the start and at each reload.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use zcstore_admin::Description;
use zcstore_cli::{Release, read_key};
use zcstore_protocol::control::{Text, shown_name};
use zcstore_transport::link::{Key, TcpDialer};

use crate::backends::ChannelKind;
use crate::targets::TargetFlags;
use crate::tenants::{Tenant, TenantFlags};
use crate::{Channel, ChannelId, Channels, TargetDialers};

/// Targets and tenants that have been checked.
pub struct RelayConfig {
    pub targets: Vec<String>,
    pub tenants: Vec<(Tenant, Option<Key>)>,
}

impl RelayConfig {
    /// Reads the files, and opens no channel.
    pub fn read(
        targets: &TargetFlags,
        tenants: &TenantFlags,
        release: Release,
    ) -> anyhow::Result<Self> {
        let with_key = |tenant: Tenant| {
            let key = tenant
                .psk_file
                .as_deref()
                .map(read_key)
                .transpose()
                .map_err(|error| tenant.blame(error))?;
            Ok((tenant, key))
        };
        let tenants =
            tenants.tenants(release)?.into_iter().map(with_key).collect::<anyhow::Result<_>>()?;
        Ok(Self { targets: targets.targets()?, tenants })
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
    description: Description,
}

impl Loader {
    pub fn new(kind: ChannelKind, dial_timeout: Duration) -> Self {
        Self { kind, dial_timeout, open: BTreeSet::new(), description: Description::default() }
    }

    /// Opens the channels that are new, or changes nothing. The relay has to be given the result,
    /// which comes with a line for each change.
    pub fn load(&mut self, config: &RelayConfig) -> anyhow::Result<(Channels, Vec<String>)> {
        let mut all = Channels::default();
        for (tenant, key) in &config.tenants {
            let id = ChannelId {
                name: tenant.channel.to_string(),
                representor: tenant.representor.clone(),
            };
            self.kind.check(tenant).map_err(|error| tenant.blame(error))?;
            let listener = (!self.open.contains(&id)).then(|| self.kind.listen(tenant));
            let channel = Channel {
                tenant: Text::of(&tenant.name),
                key: key.as_ref().map(Key::name),
                allowed: tenant.allowed,
                listener: listener.transpose().map_err(|error| tenant.blame(error))?,
            };
            all.channels.insert(id, channel);
        }
        let keys: BTreeMap<_, _> =
            config.tenants.iter().map(|(_, key)| (key.as_ref().map(Key::name), key)).collect();
        for address in &config.targets {
            let dialer = |key: &Option<Key>| {
                Box::new(TcpDialer::new(address.clone(), self.dial_timeout).with_key(key.clone()))
                    as _
            };
            let dialers = keys.iter().map(|(&name, key)| (name, dialer(key))).collect();
            all.targets.push(TargetDialers { address: address.clone(), dialers });
        }
        self.open = all.channels.keys().cloned().collect();
        let former = std::mem::replace(&mut self.description, config.describe());
        Ok((all, self.description.changes_since(&former)))
    }
}
