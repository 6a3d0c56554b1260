//! `zcstore snapshot`.

use clap::{Args, Subcommand};

use super::{Flags, Printout, listing, snapshot_name, volume_name};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Make a crash-consistent snapshot of a volume, while its clients go on
    ///
    /// If the name is taken, the command succeeds only if the volume still holds what that snapshot does.
    #[command(after_help = "Example:\n  zcstore snapshot create vms/web@monday")]
    Create(OneSnapshot),

    /// List a volume's snapshots, oldest first
    #[command(after_help = "Example:\n  zcstore snapshot list vms/web")]
    List {
        /// The volume
        #[arg(value_name = "POOL/NAME", value_parser = volume_name)]
        name: String,

        #[command(flatten)]
        flags: Flags,
    },

    /// Give a volume the contents of its snapshot, and discard all that has been written since
    ///
    /// The command refuses a volume that is open or claimed. The volume keeps its size, its limits and
    /// all its snapshots.
    #[command(after_help = "Example:\n  zcstore snapshot rollback vms/web@monday")]
    Rollback(OneSnapshot),

    /// Remove a snapshot for good
    ///
    /// The command refuses a snapshot that is being read. Its clones keep their data.
    #[command(after_help = "Example:\n  zcstore snapshot remove vms/web@monday")]
    Remove(OneSnapshot),
}

#[derive(Debug, Args)]
pub struct OneSnapshot {
    /// The snapshot
    #[arg(value_name = "POOL/NAME@SNAPSHOT", value_parser = snapshot_name)]
    name: String,

    #[command(flatten)]
    flags: Flags,
}

pub fn run(command: &Command) -> anyhow::Result<()> {
    match command {
        Command::Create(OneSnapshot { name, flags }) => flags.run(|pools| {
            Ok(Printout::of_change(
                name,
                pools.create_snapshot(name)?,
                "made",
                "exists, and holds what its volume does",
            ))
        }),
        Command::List { name, flags } => {
            flags.run(|pools| Ok(listing::snapshots(&pools.snapshots(name)?)))
        }
        Command::Rollback(OneSnapshot { name, flags }) => flags.run(|pools| {
            pools.roll_back(name)?;
            Ok(Printout::of_change(name, true, "rolled back to", ""))
        }),
        Command::Remove(OneSnapshot { name, flags }) => flags.run(|pools| {
            Ok(Printout::of_change(name, pools.remove_snapshot(name)?, "removed", "does not exist"))
        }),
    }
}
