//! A device's name, when it is made from its volume's, could be that of another volume's device.

use anyhow::Context;
use zcstore_cli::Usage;
use zcstore_client::{Monitor, Options};
use zcstore_client_flags::blame_flags;

/// Refuses a volume whose name `shorten` makes the same as that of another of the tenant's.
/// `flag` is what names the device otherwise.
pub fn refuse(options: &Options, flag: &str, shorten: fn(&str) -> String) -> anyhow::Result<()> {
    let Some(name) = options.volume.as_deref().filter(|&name| shorten(name) != name) else {
        return Ok(());
    };
    let short = shorten(name);
    let volumes = Monitor::open(options)
        .and_then(|monitor| monitor.volumes())
        .map_err(blame_flags)
        .with_context(|| format!("cannot check that the default {flag} is this volume's alone"))?;
    let mut others = volumes.iter().map(|volume| &volume.name).filter(|&other| other != name);
    let Some(other) = others.find(|other| shorten(other) == short) else { return Ok(()) };
    Err(Usage::new(format!(
        "the volumes '{name}' and '{other}' have the same default {flag}, so one disk could be \
         taken for the other; give each its own {flag}, and '{short}' to the one that is in use \
         under that"
    ))
    .into())
}
