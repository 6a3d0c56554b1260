//! The addresses of targets, as people write them.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr};

use zcstore_protocol::limits::MAX_TARGETS;

/// Refuses a list that has too many targets, one of them twice, or something that is no address.
pub fn check_targets(targets: &[String]) -> Result<(), String> {
    if targets.len() > MAX_TARGETS {
        return Err(format!("give at most {MAX_TARGETS} targets"));
    }
    let mut seen = BTreeSet::new();
    targets.iter().try_for_each(|target| match target_address(target) {
        Err(why) => Err(format!("target '{}': {why}", target.escape_debug())),
        Ok(_) if seen.insert(target.to_lowercase()) => Ok(()),
        Ok(_) => Err(format!("target {target} is given twice")),
    })
}

/// Checks the form only: the host is looked up at each attempt, and may not exist yet.
pub fn target_address(text: &str) -> Result<String, String> {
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
