//! The flags that say which channels a relay opens, and for whom.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use clap::Args;
use zcstore_cli::{ChannelFlag, Release, Usage, check_place};
use zcstore_os::{GroupId, UserId};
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

    /// Let several tenants have the same user, group or representor, who can then act as any of them
    #[arg(long)]
    allow_shared_tenants: bool,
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

    fn mistake(&self, why: impl Display) -> Usage {
        Usage::new(format_args!("{:#}", self.blame(Usage::new(why))))
    }

    /// All who can get in as this tenant, but for the relay's user and root, who can as any.
    fn principals(&self) -> impl Iterator<Item = String> {
        let user = self.allowed.user.filter(|user| ![UserId::ours(), UserId::ROOT].contains(user));
        // A PCI address may be in either case, with or without its domain.
        let function = self
            .representor
            .as_ref()
            .map(|address| address.trim_start_matches("0000:").to_lowercase());
        [
            user.map(|user| user.to_string()),
            self.allowed.group.map(|group| group.to_string()),
            function.map(|address| format!("representor {address}")),
        ]
        .into_iter()
        .flatten()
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
            let channel = tenant.channel.to_string();
            if channel.contains('/') {
                check_place(Path::new(&channel))
                    .map_err(|why| tenant.mistake(format_args!("channel '{channel}': {why}")))?;
            }
            if let Some(channel) = channels.replace(channel) {
                return Err(tenant.mistake(format_args!("channel '{channel}' is given twice")));
            }
            tenant.allowed.group = tenant.allowed.group.or(self.channel_group);
            tenant.representor = tenant.representor.take().or(self.representor.clone());
            tenant.psk_file = tenant.psk_file.take().or(self.psk_file.clone());
        }
        if !self.allow_shared_tenants {
            check_isolation(&tenants)?;
        }
        Ok(tenants)
    }
}

fn read_file(path: &Path) -> Result<Vec<Tenant>, Usage> {
    list_file::read(path, "tenant", MAX_TENANTS, |number, line| {
        let mut tenant: Tenant = list_file::unquoted(line).parse()?;
        if !is_plain(&tenant.name) && !line.starts_with(['"', '\'']) {
            return Err(format!(
                "'{}' does not look like a tenant's name; write a line as oltp,user=alice, start a \
                 comment with '#', or put an unusual name in quotes",
                tenant.name.escape_debug()
            ));
        }
        tenant.psk_file = tenant.psk_file.map(|key| path.with_file_name("").join(key));
        tenant.place = Some(format!("{}: line {number}", path.display()));
        Ok(tenant)
    })
}

/// A heading, a bullet or a line of prose is not.
fn is_plain(name: &str) -> bool {
    let is_letter = |c: char| c.is_alphanumeric() || c == '_';
    name.starts_with(is_letter)
        && !name.ends_with(':')
        && name.chars().all(|c| is_letter(c) || "-./@:+".contains(c))
}

fn check_isolation(tenants: &[Tenant]) -> Result<(), Usage> {
    let mut names = BTreeMap::new();
    for tenant in tenants {
        for principal in tenant.principals() {
            let other = *names.entry(principal.clone()).or_insert(&tenant.name);
            if *other != tenant.name {
                return Err(tenant.mistake(format_args!(
                    "tenants '{}' and '{}' share {principal}, so each could use the other's volumes; \
                     give each its own, which may mean leaving out --channel-group or --representor, \
                     or give --allow-shared-tenants",
                    shown_name(other),
                    shown_name(&tenant.name)
                )));
            }
        }
    }
    Ok(())
}
