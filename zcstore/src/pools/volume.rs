//! `zcstore volume`.

use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail};
use clap::{ArgGroup, Args, Subcommand};
use serde_json::json;
use zcstore_cli::{Usage, units};
use zcstore_client::{Cause, NewVolume};
use zcstore_protocol::control::pool_prefix;

use super::{Flags, Printout, listing, snapshot_name, volume_name};
use crate::copy::Format;
use crate::copy::import::Image;
use crate::status::describe_claim;

const CREATE_EXAMPLES: &str = "\
Examples:
  # An empty volume
  zcstore volume create vms/data --size 100G --target storage:7420

  # From an image on this machine
  zcstore volume create vms/debian --from debian.qcow2

  # A larger clone of a snapshot
  zcstore volume create vms/web --from vms/debian@v1 --size 20G";

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Create a volume: empty, from a raw or qcow2 image, or as a clone of a snapshot
    ///
    /// The volume appears only once it is whole. If the name is taken, the command succeeds only if that
    /// volume has the same size and contents.
    #[command(after_help = CREATE_EXAMPLES)]
    Create(CreateFlags),

    /// List volumes with their sizes, space used, sources and claims, and each pool's free space
    #[command(after_help = "Example:\n  zcstore volume list vms")]
    List {
        /// The pool to list (default: all of the tenant's pools)
        pool: Option<String>,

        #[command(flatten)]
        flags: Flags,
    },

    /// Grow a volume, even while it is in use
    #[command(after_help = "Example:\n  zcstore volume resize vms/web --size 40G")]
    Resize {
        /// The volume
        #[arg(value_name = "POOL/NAME", value_parser = volume_name)]
        name: String,

        /// The new size, which cannot be smaller than the present one
        #[arg(long, value_name = "SIZE", value_parser = units::size)]
        size: u64,

        /// Go ahead even if the size is more than the pool's whole storage
        #[arg(long)]
        allow_oversize: bool,

        #[command(flatten)]
        flags: Flags,
    },

    /// Give a volume its own limits, which apply at once and are kept with it
    #[command(group = ArgGroup::new("limits").required(true).multiple(true))]
    #[command(
        after_help = "Example:\n  zcstore volume set vms/web --max-iops 5000 --max-bandwidth 200M"
    )]
    Set {
        /// The volume
        #[arg(value_name = "POOL/NAME", value_parser = volume_name)]
        name: String,

        /// The most requests a second, or `none`
        #[arg(long, value_name = "N", group = "limits", value_parser = iops)]
        max_iops: Option<u64>,

        /// The most bytes a second, read and written together, or `none`
        #[arg(long, value_name = "SIZE", group = "limits", value_parser = bandwidth)]
        max_bandwidth: Option<u64>,

        #[command(flatten)]
        flags: Flags,
    },

    /// Remove a volume, and its data, for good
    ///
    /// The command refuses a volume that is open, is claimed, or has snapshots. Clones keep their data.
    #[command(after_help = "Example:\n  zcstore volume remove vms/web", aliases = ["delete", "rm"])]
    Remove {
        /// The volume
        #[arg(value_name = "POOL/NAME", value_parser = volume_name)]
        name: String,

        #[command(flatten)]
        flags: Flags,
    },

    /// Free a volume's claim, if its client is gone and will not return
    ///
    /// An export keeps its claim while it is away, so that nobody else can write its disk. After this
    /// command any writer may have the volume, and that export cannot resume. The command refuses a
    /// volume that has a connected writer.
    #[command(after_help = "Example:\n  zcstore volume release vms/web")]
    Release {
        /// POOL/NAME, or a configured volume's name, which is `default` on a target without --config
        name: String,

        #[command(flatten)]
        flags: Flags,
    },
}

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("contents").required(true).multiple(true))]
pub struct CreateFlags {
    /// The new volume
    #[arg(value_name = "POOL/NAME", value_parser = volume_name)]
    name: String,

    /// Its size, a multiple of 512 bytes (default: that of --from)
    #[arg(long, value_name = "SIZE", group = "contents", value_parser = units::size)]
    size: Option<u64>,

    /// An image on this machine, '-' for standard input, or a snapshot as POOL/NAME@SNAPSHOT
    #[arg(long, value_name = "SOURCE", group = "contents")]
    from: Option<PathBuf>,

    /// What the file is (default: convert qcow2, and refuse other containers and packed files)
    #[arg(long, requires = "from")]
    format: Option<Format>,

    /// Copy the file even if it is in use or changes, although the copy can then mix old and new data
    #[arg(long, requires = "from")]
    allow_mixed: bool,

    /// Go ahead even if the size is more than the pool's whole storage
    #[arg(long)]
    allow_oversize: bool,

    #[command(flatten)]
    flags: Flags,
}

/// Zero stands for none, as in the library. A user who types it may mean to stop all I/O.
fn limit(text: &str, parse: fn(&str) -> Result<u64, String>) -> Result<u64, String> {
    match text {
        "none" => Ok(0),
        text => Some(parse(text)?)
            .filter(|&rate| rate > 0)
            .ok_or("give more than zero, or `none` for no limit".into()),
    }
}

fn iops(text: &str) -> Result<u64, String> {
    limit(text, |text| text.parse().or(Err("expected a whole number, or `none`".into())))
}

fn bandwidth(text: &str) -> Result<u64, String> {
    limit(text, |text| units::size(text.trim_end_matches("/s")))
}

pub fn run(command: &Command) -> anyhow::Result<()> {
    match command {
        Command::Create(flags) => create(flags),
        Command::List { pool, flags } => {
            listing::volumes(flags, pool.as_deref().map(|pool| pool.trim_end_matches('/')))
        }
        Command::Resize { name, size, allow_oversize, flags } => flags.run(|pools| {
            Ok(Printout::of_change(
                name,
                pools.resize(name, *size, *allow_oversize)?,
                "resized",
                "has that size",
            ))
        }),
        Command::Set { name, max_iops, max_bandwidth, flags } => flags.run(|pools| {
            let is_changed = pools.set_limits(name, *max_iops, *max_bandwidth)?;
            Ok(Printout::of_change(name, is_changed, "set the limits of", "has those limits"))
        }),
        Command::Remove { name, flags } => flags.run(|pools| {
            Ok(Printout::of_change(name, pools.remove(name)?, "removed", "does not exist"))
        }),
        Command::Release { name, flags } => flags.run(|pools| {
            let released = pools.release(name)?;
            let done = released.as_ref().map(|claim| {
                format!(
                    "released the claim of tenant '{}' on host '{}' to the volume",
                    claim.tenant, claim.host
                )
            });
            let mut printout = Printout::of_change(
                name,
                done.is_some(),
                &done.unwrap_or_default(),
                "has no claim",
            );
            printout.object["released"] = json!(released.as_ref().map(describe_claim));
            Ok(printout)
        }),
    }
}

/// Beside a pool's folder, a volume's name is also the path of its file.
fn may_mean_volume(source: &Path, new_volume: &str) -> bool {
    let Some(source_name) = source.to_str().filter(|text| volume_name(text).is_ok()) else {
        return false;
    };
    !source.exists() || pool_prefix(source_name) == pool_prefix(new_volume)
}

fn create(
    CreateFlags { name, size, from, format, allow_mixed, allow_oversize, flags }: &CreateFlags,
) -> anyhow::Result<()> {
    let snapshot = from.as_deref().and_then(Path::to_str).and_then(|text| snapshot_name(text).ok());
    let file = match (from, &snapshot) {
        (Some(path), None) if may_mean_volume(path, name) => {
            let other = if path.exists() {
                format!("for the file, write ./{}", path.display())
            } else {
                "there is no such file".into()
            };
            let why = format!(
                "--from {0}: to clone a volume, name one of its snapshots, as in {0}@v1; {other}",
                path.display()
            );
            bail!(Usage::new(why))
        }
        (_, Some(_)) if format.is_some() || *allow_mixed => {
            bail!(Usage::new(
                "--format and --allow-mixed are for a file, and --from names a snapshot; for a file of that name, write ./ before it"
            ))
        }
        (Some(path), None) => Some(Image::open(path, *format, *allow_mixed)?),
        _ => None,
    };
    flags.run(|pools| {
        let is_new = match file {
            Some(image) => image.import(pools, name, *size, *allow_oversize)?,
            None => {
                let mut new = NewVolume::empty(0);
                (new.size, new.snapshot, new.allow_oversize) = (*size, snapshot, *allow_oversize);
                pools.create(name, &new).map_err(|error| {
                    match from.as_ref().filter(|path| path.exists()) {
                        Some(path) if error.cause() == Cause::NoSuchVolume => anyhow!(
                            "{error}. For the file of that name, write ./{}",
                            path.display()
                        ),
                        _ => error.into(),
                    }
                })?
            }
        };
        Ok(Printout::of_change(name, is_new, "created", "exists with that size and those contents"))
    })
}
