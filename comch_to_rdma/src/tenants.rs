//! The flags that say which channels a relay opens, and for whom.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use clap::Args;
use zcstore_cli::{ChannelFlag, Release, Usage};
use zcstore_os::GroupId;
use zcstore_protocol::control::shown_name;
use zcstore_protocol::limits::MAX_TENANTS;
use zcstore_transport::shm::{AllowedPeers, ChannelName};

use crate::list_file;

#[derive(Args, Debug)]
pub struct TenantFlags {
    #[command(flatten)]
    channel: ChannelFlag,

    /// Let members of this Unix group connect to the relay, in addition to the relay's own user and
    /// root
    #[arg(long, value_name = "GROUP", conflicts_with = "representor")]
    channel_group: Option<GroupId>,

    /// On a BlueField, the PCI address of the representor of the host function to serve; implies
    /// --transport doca
    #[arg(short, long, value_name = "PCI")]
    representor: Option<String>,

    /// Authenticate to the target with the pre-shared key in this file; the target must have the
    /// same key
    #[arg(long, value_name = "FILE")]
    psk_file: Option<PathBuf>,

    /// Open a channel for a tenant, a group of clients that the target's configuration names; may
    /// be repeated
    ///
    /// Write the tenant's name and then any options, separated by commas, as in oltp,user=postgres.
    /// The options user=USER, group=GROUP and representor=PCI say who may connect as the tenant.
    /// psk-file=FILE gives the tenant's own key. channel=NAME names the channel, which otherwise
    /// has the tenant's name.
    #[arg(long, value_name = "TENANT")]
    tenant: Vec<Tenant>,

    /// Read more tenants from this file, one on each line, written as for --tenant; a reload reads
    /// the file again
    #[arg(long, value_name = "FILE")]
    tenant_file: Option<PathBuf>,
}

/// Whoever may open one channel.
#[derive(Clone, Debug)]
pub struct Tenant {
    /// Empty for the default one.
    pub name: String,
    pub channel: ChannelName,
    pub allowed: AllowedPeers,
    pub representor: Option<String>,
    pub psk_file: Option<PathBuf>,
    /// The file and the line that it comes from, if any.
    place: Option<String>,
}

impl Tenant {
    /// Adds the tenant's line to an error about it.
    pub fn blame(&self, error: impl Into<anyhow::Error>) -> anyhow::Error {
        self.place.iter().fold(error.into(), |error, place| error.context(place.clone()))
    }

    fn new(name: &str, channel: ChannelName) -> Self {
        Self {
            name: name.into(),
            channel,
            allowed: AllowedPeers::default(),
            representor: None,
            psk_file: None,
            place: None,
        }
    }

    /// All who can get in as this tenant, but for the relay's user and root if there are others.
    fn principals(&self) -> Vec<String> {
        let AllowedPeers { user, group } = self.allowed;
        let representor = self.representor.as_ref().map(|it| format!("representor {it}"));
        let named = [user.map(|it| it.to_string()), group.map(|it| it.to_string()), representor];
        let named: Vec<_> = named.into_iter().flatten().collect();
        if named.is_empty() { vec!["the relay's own user".into()] } else { named }
    }
}

impl FromStr for Tenant {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut fields = text.split(',').map(str::trim);
        let name = list_file::unquoted(fields.next().unwrap_or_default());
        // Taken for a name, it would open a channel without the user or the key that was meant.
        if name.contains('=') {
            return Err("start with the tenant's name and a comma, as in oltp,user=alice".into());
        }
        let mut tenant = Self::new(name, name.parse()?);
        let mut seen = BTreeSet::new();
        for field in fields.filter(|field| !field.is_empty()) {
            let (key, value) = field.split_once('=').unwrap_or((field, ""));
            match (key.trim_end(), list_file::unquoted(value.trim_start())) {
                (key, _) if !seen.insert(key) => return Err(format!("'{key}' is given twice")),
                (key, "") => return Err(format!("'{key}' has no value; write it as user=alice")),
                ("user", user) => tenant.allowed.user = Some(user.parse()?),
                ("group", group) => tenant.allowed.group = Some(group.parse()?),
                ("representor", address) => tenant.representor = Some(address.into()),
                ("psk-file", path) => tenant.psk_file = Some(path.into()),
                ("channel", name) => tenant.channel = name.parse()?,
                (key, _) => {
                    return Err(format!(
                        "'{key}' is none of user, group, representor, psk-file and channel"
                    ));
                }
            }
        }
        Ok(tenant)
    }
}

impl TenantFlags {
    /// At least one tenant, in the order of their names, each with the flags that it inherits.
    pub fn tenants(&self, release: Release) -> Result<Vec<Tenant>, Usage> {
        let mut tenants = self.tenant.clone();
        if let Some(path) = &self.tenant_file {
            tenants.extend(read_file(path)?);
        }
        if tenants.is_empty() || self.channel.name.as_str() != release.usual_channel() {
            // No target serves both, since one with named tenants has no default one.
            if tenants.iter().any(|tenant| tenant.name == shown_name("")) {
                return Err(Usage::new(
                    "tenant 'default' and the unnamed one of --command-channel-name would share \
                     their metrics; leave that flag out, or write --tenant default,channel=NAME",
                ));
            }
            tenants.push(Tenant::new("", self.channel.name.clone()));
        }
        if tenants.len() > MAX_TENANTS {
            return Err(Usage::new(format!(
                "{} tenants are more than the {MAX_TENANTS} allowed",
                tenants.len()
            )));
        }
        tenants.sort_by(|a, b| a.name.cmp(&b.name));
        let mut channels = BTreeSet::new();
        for tenant in &mut tenants {
            if !channels.insert(tenant.channel.to_string()) {
                let twice = Usage::new(format!("channel '{}' is given twice", tenant.channel));
                return Err(Usage::new(format_args!("{:#}", tenant.blame(twice))));
            }
            tenant.allowed.group = tenant.allowed.group.or(self.channel_group);
            tenant.representor = tenant.representor.take().or(self.representor.clone());
            tenant.psk_file = tenant.psk_file.take().or(self.psk_file.clone());
        }
        warn_of_sharing(&tenants);
        Ok(tenants)
    }
}

fn read_file(path: &Path) -> Result<Vec<Tenant>, Usage> {
    list_file::read(path, "tenant", MAX_TENANTS, |number, line| {
        let mut tenant: Tenant = line.parse()?;
        tenant.psk_file = tenant.psk_file.map(|key| path.with_file_name("").join(key));
        let place = format!("{}: line {number}", path.display());
        if tenant.name.starts_with('-')
            || !tenant.name.chars().all(|it| it.is_alphanumeric() || "-_./@:+".contains(it))
        {
            log::warn!(
                "{place}: all of '{}' is taken for one tenant's name; a line is written as oltp,user=alice",
                tenant.name
            );
        }
        tenant.place = Some(place);
        Ok(tenant)
    })
}

fn warn_of_sharing(tenants: &[Tenant]) {
    let mut sharers: BTreeMap<String, Vec<&ChannelName>> = BTreeMap::new();
    for tenant in tenants {
        tenant
            .principals()
            .into_iter()
            .for_each(|it| sharers.entry(it).or_default().push(&tenant.channel));
    }
    for (principal, names) in sharers {
        if let [first, second, others @ ..] = &names[..] {
            let more = if others.is_empty() {
                String::new()
            } else {
                format!(" (and {} more)", others.len())
            };
            log::warn!(
                "tenants '{first}' and '{second}'{more} share {principal}, so they are not isolated from each other"
            );
        }
    }
}
