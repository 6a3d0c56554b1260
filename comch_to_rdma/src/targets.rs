//! The flags that say which targets a relay has.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use clap::Args;
use zcstore_cli::Usage;
use zcstore_protocol::limits::MAX_TARGETS;

use crate::list_file;

#[derive(Args, Debug)]
pub struct TargetFlags {
    /// The address of the target; write an IPv6 address as `[::1]:7420`
    ///
    /// If the flag is repeated, only the last address counts. To use several targets, give
    /// --target.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7420", value_parser = server)]
    #[arg(overrides_with = "storage_server")]
    storage_server: String,
    /// The address of one of several targets, in place of --storage-server; repeat it in order of
    /// preference
    ///
    /// The relay sends each client to a target that has the client's volume.
    #[arg(long, value_name = "HOST:PORT", value_parser = server, conflicts_with = "storage_server")]
    target: Vec<String>,
    /// Read more targets from this file, one HOST:PORT on each line; a reload reads the file again
    #[arg(long, value_name = "FILE", conflicts_with = "storage_server")]
    target_file: Option<PathBuf>,
}

impl TargetFlags {
    /// At least one address, in order of preference.
    pub fn targets(&self) -> Result<Vec<String>, Usage> {
        let read =
            |path: &Path| list_file::read(path, "target", MAX_TARGETS, |_, line| server(line));
        let targets =
            [self.target.clone(), self.target_file.as_deref().map_or(Ok(Vec::new()), read)?]
                .concat();
        let mut seen = BTreeSet::new();
        match targets.iter().find(|it| !seen.insert(it.to_lowercase())) {
            Some(twice) => Err(Usage::new(format!("target {twice} is given twice"))),
            None if targets.len() > MAX_TARGETS => {
                Err(Usage::new(format!("a relay has at most {MAX_TARGETS} targets")))
            }
            None if targets.is_empty() => Ok(vec![self.storage_server.clone()]),
            None => Ok(targets),
        }
    }
}

/// Checks the form only: the host is looked up at each attempt, and may not exist yet.
fn server(text: &str) -> Result<String, String> {
    let (host, port) = text.rsplit_once(':').ok_or("expected HOST:PORT, as in 127.0.0.1:7420")?;
    let is_name = |host: &str| host.chars().all(|c| c.is_alphanumeric() || "-._".contains(c));
    let is_ipv6 = host.starts_with('[') && host.ends_with(']');
    if host.is_empty() || !(is_name(host) || is_ipv6) {
        return Err("expected a host name, an IPv4 address or [an IPv6 one] before the port".into());
    }
    match port.parse::<u16>() {
        Ok(1..) => Ok(text.into()),
        _ => Err(format!("port '{port}' is outside the allowed range of 1 to 65535")),
    }
}
