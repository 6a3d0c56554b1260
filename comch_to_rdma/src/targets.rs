//! The flags that say which targets a relay has.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr};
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
        let read = |path: &Path| {
            list_file::read(path, "target", MAX_TARGETS, |_, line| {
                server(list_file::unquoted(line))
            })
        };
        let targets =
            [self.target.clone(), self.target_file.as_deref().map_or(Ok(Vec::new()), read)?]
                .concat();
        let mut seen = BTreeSet::new();
        match targets.iter().find(|target| !seen.insert(target.to_lowercase())) {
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
    let is_separator = |c: &char| c.is_whitespace() || ",;".contains(*c);
    if let Some(separator) = text.chars().find(is_separator) {
        return Err(format!(
            "expected one HOST:PORT, with no {separator:?} in it; give each target its own flag or line"
        ));
    }
    if text.contains('/') {
        return Err("expected HOST:PORT, as in 127.0.0.1:7420, and not a URL or a path".into());
    }
    let parts = text.rsplit_once(':').filter(|_| !text.ends_with([']', ':']));
    let (host, port) = parts.ok_or("there is no port; write HOST:PORT, as in 127.0.0.1:7420")?;
    if !is_host(host) {
        return Err(format!(
            "'{}' is not a host name, an IPv4 address such as 192.0.2.1, or [an IPv6 one]",
            host.escape_debug()
        ));
    }
    match port.parse::<u16>() {
        Ok(1..) => Ok(text.into()),
        _ if port.bytes().all(|byte| byte.is_ascii_digit()) => {
            Err(format!("port '{port}' is outside the allowed range of 1 to 65535"))
        }
        _ => Err(format!("port '{}' is not a number", port.escape_debug())),
    }
}

fn is_host(host: &str) -> bool {
    if let Some(inside) = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        let address = inside.split_once('%').map_or(inside, |(address, _interface)| address);
        address.parse::<Ipv6Addr>().is_ok()
    } else if host.chars().all(|c| c.is_ascii_digit() || c == '.') {
        // The resolver would take 10.0.0.010 for 10.0.0.8, and 10.0.1 for 10.0.0.1.
        host.parse::<Ipv4Addr>().is_ok()
    } else {
        host.chars().all(|c| c.is_alphanumeric() || "-._".contains(c))
    }
}
