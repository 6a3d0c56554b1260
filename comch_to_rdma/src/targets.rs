//! The flags that say which targets a relay has.

use std::path::{Path, PathBuf};

use clap::Args;
use zcstore_cli::Usage;
use zcstore_protocol::limits::MAX_TARGETS;
use zcstore_transport::link::{check_targets, target_address};

use crate::list_file;

#[derive(Args, Debug)]
pub struct TargetFlags {
    /// The address of the target; write an IPv6 address as `[::1]:7420`
    ///
    /// If the flag is repeated, only the last address counts. To use several targets, give
    /// --target.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7420", value_parser = target_address)]
    #[arg(overrides_with = "storage_server")]
    storage_server: String,
    /// The address of one of several targets, in place of --storage-server; repeat it in order of
    /// preference
    ///
    /// The relay sends each client to a target that has the client's volume.
    #[arg(long, value_name = "HOST:PORT", value_parser = target_address, conflicts_with = "storage_server")]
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
                target_address(list_file::unquoted(line))
            })
        };
        let targets =
            [self.target.clone(), self.target_file.as_deref().map_or(Ok(Vec::new()), read)?]
                .concat();
        check_targets(&targets).map_err(Usage::new)?;
        Ok(if targets.is_empty() { vec![self.storage_server.clone()] } else { targets })
    }
}
