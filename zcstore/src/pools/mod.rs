//! `zcstore volume` and `zcstore snapshot`: the commands for pools.

mod listing;
pub mod snapshot;
pub mod volume;

use std::io::{self, Write};
use std::sync::OnceLock;

use clap::Args;
use indicatif::ProgressBar;
use serde_json::{Value, json};
use zcstore_cli::{OutputFormat, Usage, VERSION};
use zcstore_client::Pools;
use zcstore_client_flags::blame_flags;
use zcstore_protocol::control::Name;

use crate::connect::ConnectFlags;

/// It shows only once a target has been copying for a moment.
static BAR: OnceLock<ProgressBar> = OnceLock::new();

/// The flags of each of these commands.
#[derive(Debug, Args)]
#[command(mut_arg("volume", |flag| flag.hide(true)), mut_arg("io_timeout", |flag| flag.hide_short_help(true)))]
pub struct Flags {
    /// How to print the result
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t = OutputFormat::Text)]
    output_format: OutputFormat,

    #[command(flatten)]
    connect: ConnectFlags,
}

/// What a command prints, in either format.
struct Printout {
    text: String,
    object: Value,
}

impl Printout {
    /// That of a command which has either `done` something to a volume or a snapshot, or found it `so`.
    fn of_change(name: &impl std::fmt::Display, is_changed: bool, done: &str, so: &str) -> Self {
        let text = if is_changed {
            format!("{done} {name}")
        } else {
            format!("{name} {so}; nothing has changed")
        };
        Self { text, object: json!({ "name": name.to_string(), "changed": is_changed }) }
    }
}

impl Flags {
    /// Connects, has `command` do its work, and prints the result.
    fn run(&self, command: impl FnOnce(&Pools) -> anyhow::Result<Printout>) -> anyhow::Result<()> {
        let options = self.connect.start()?;
        if options.volume.is_some() {
            return Err(
                Usage::new("give the name as the command's argument, without --volume").into()
            );
        }
        let mut pools = Pools::open(&options).map_err(blame_flags)?;
        pools.on_progress(|done, total| {
            if total > 0 {
                let bar = BAR.get_or_init(|| crate::copy::progress(Some(total)));
                bar.set_length(total);
                bar.set_position(done);
            }
        });
        let outcome = command(&pools);
        BAR.get().inspect(|bar| bar.finish_and_clear());
        let Printout { text, mut object } =
            outcome.map_err(|error| error.downcast().map_or_else(|other| other, blame_flags))?;
        object["version"] = VERSION.into();
        Ok(match self.output_format {
            OutputFormat::Text => writeln!(io::stdout(), "{text}"),
            OutputFormat::Json => writeln!(io::stdout(), "{object:#}"),
        }?)
    }
}

fn volume_name(text: &str) -> Result<String, String> {
    match text.parse::<Name>()?.snapshot() {
        None => Ok(text.into()),
        Some(_) => {
            Err("expected a volume; `zcstore snapshot` has the commands for snapshots".into())
        }
    }
}

fn snapshot_name(text: &str) -> Result<String, String> {
    text.parse::<Name>()?
        .snapshot()
        .map(|_| text.into())
        .ok_or("expected a snapshot, as in vms/web@monday".into())
}
