//! `zcstore admin`: commands for a running target or relay.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use serde_json::{Value, json};
use zcstore_admin::{
    AwayClaim, ConnectionInfo, ConnectionNumber, Eviction, Listed, Rehearsal, Request,
    SnapshotInfo, call,
};
use zcstore_cli::{OutputFormat, VERSION, units};

const TITLES: [&str; 14] = [
    "ID",
    "STATE",
    "TENANT",
    "VOLUME",
    "PEER",
    "PROCESS",
    "USER",
    "FABRIC",
    "CLAIM",
    "AGE",
    "QUEUES",
    "LENT",
    "IN FLIGHT",
    "HOST",
];
pub const CLAIM_TITLES: [&str; 4] = ["CLAIMED VOLUME", "TENANT", "HOST", "AWAY SINCE"];

const EXAMPLES: &str = "\
Examples:
  # Start a target with an admin socket, and list its clients
  target_rdma --admin-socket target.sock &
  zcstore admin --socket target.sock connections";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// The path that the target or relay was given as --admin-socket
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// How long to wait for the server's answer
    #[arg(long, global = true, value_name = "TIME", default_value = "10m", value_parser = units::positive_duration)]
    timeout: Duration,
    /// How to print the result
    #[arg(long, global = true, value_enum, value_name = "FORMAT", default_value_t = OutputFormat::Text)]
    output_format: OutputFormat,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Make the server read its configuration and key files again, and print what changed
    ///
    /// A target also picks up the new size of a file or device that has grown. If any part of the
    /// reload fails, nothing changes. It fails if it would end a connection, unless the edit plainly
    /// takes that client's access away.
    #[command(after_help = "Example:\n  zcstore admin --socket target.sock reload")]
    Reload {
        /// Go ahead even if that ends connections, discards a memory volume's data, or leaves a tenant
        /// without its key
        #[arg(long)]
        force: bool,
        /// Print what the reload would change, exit as it would, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// List the connected clients, with each connection's ID, tenant, volume and host
    ///
    /// A target also lists the claims whose clients are away.
    #[command(after_help = "Example:\n  zcstore admin --socket target.sock connections")]
    Connections,
    /// Disconnect a client from a target, and refuse the client if it returns
    ///
    /// When the command succeeds, none of the client's requests can reach the volume any more. If
    /// the target cannot record the eviction, nothing changes.
    #[command(after_help = "Example:\n  zcstore admin --socket target.sock evict 7")]
    Evict {
        /// The connection's ID, as the connections command lists it
        id: u64,
    },
    /// Free a volume's claim, if its client is gone and will not return
    ///
    /// An export keeps its claim while it is away, so that nobody else can write its disk. After this
    /// command any writer may have the volume, and that export cannot resume. The command refuses a
    /// volume that has a connected writer.
    #[command(after_help = "Example:\n  zcstore admin --socket target.sock release db")]
    Release {
        /// The volume's name, which is `default` on a target without --config
        volume: String,
    },
    /// Let an NVMe host connect to a volume again
    ///
    /// A host reconnects by itself, and sends its unfinished writes again. So the target refuses one
    /// that was evicted, has lost the volume to another writer, or may have lost unflushed writes.
    /// Unmount and disconnect the disk on the host before you run this.
    #[command(
        after_help = "Example:\n  zcstore admin --socket target.sock readmit db nqn.2014-08.org.example:web"
    )]
    Readmit {
        /// The volume's name, which is `default` on a target without --config
        volume: String,
        /// The host's NQN, as the target's log gives it
        nqn: String,
    },
    /// Make a crash-consistent snapshot of one of a target's volumes
    ///
    /// The volume must be a file or a Ceph image. Clients can go on using the volume. For a pool's
    /// volume, use `zcstore snapshot`.
    #[command(after_help = "Example:\n  zcstore admin --socket target.sock snapshot db copy.img")]
    Snapshot {
        /// The volume's name, which is `default` on a target without --config
        volume: String,
        /// The file to create, relative to the folder that holds the volume's file; on Ceph, the
        /// name of the RBD snapshot
        name: String,
    },
}

pub fn run(Flags { socket, timeout, output_format, command }: Flags) -> anyhow::Result<()> {
    let mut refusal = None;
    let (text, mut object): (String, Value) = match command {
        Command::Reload { force, dry_run: true } => {
            let rehearsal: Rehearsal = call(&socket, &Request::RehearseReload { force }, timeout)?;
            refusal.clone_from(&rehearsal.refusal);
            let end = ["nothing has changed, since this was a dry run".to_owned()];
            ([&rehearsal.changes[..], &end].concat().join("\n"), json!(rehearsal))
        }
        Command::Reload { force, dry_run: false } => {
            let changes: Vec<String> = call(&socket, &Request::Reload { force }, timeout)?;
            let text =
                if changes.is_empty() { "nothing has changed".into() } else { changes.join("\n") };
            (text, json!({ "changes": changes }))
        }
        Command::Connections => describe_list(call(&socket, &Request::Connections, timeout)?),
        Command::Evict { id } => {
            let eviction: Eviction =
                call(&socket, &Request::Evict { id: ConnectionNumber(id) }, timeout)?;
            let but = if eviction.stays_out {
                ""
            } else {
                ", but keeps no id, so its program can connect again as a new client"
            };
            let connections: Vec<_> =
                eviction.connections.iter().map(ToString::to_string).collect();
            (
                format!(
                    "evicted {}; its client is refused from now on{but}",
                    connections.join(" and ")
                ),
                json!(eviction),
            )
        }
        Command::Release { volume } => {
            let released: Option<AwayClaim> = call(&socket, &Request::Release { volume }, timeout)?;
            let text = released.as_ref().map_or("no client had a claim; any writer may have the volume".into(), |claim| {
let AwayClaim { tenant, host, last_connected, .. } = claim;
format!("released the claim of tenant '{tenant}' on host {}, away since {last_connected}", known(host.as_ref()))
});
            (text, json!({ "released": released }))
        }
        Command::Readmit { volume, nqn } => {
            call::<()>(&socket, &Request::Readmit { volume, host: nqn.clone() }, timeout)?;
            (format!("{nqn} may connect again"), json!({ "readmitted": nqn }))
        }
        Command::Snapshot { volume, name } => {
            let made: SnapshotInfo = call(&socket, &Request::Snapshot { volume, name }, timeout)?;
            (
                format!(
                    "made {}; writes were held for at most {:.1} ms",
                    made.snapshot,
                    made.held_seconds * 1e3
                ),
                json!(made),
            )
        }
    };
    object["version"] = VERSION.into();
    match output_format {
        OutputFormat::Text => writeln!(io::stdout(), "{text}"),
        OutputFormat::Json => writeln!(io::stdout(), "{object:#}"),
    }?;
    refusal.map_or(Ok(()), |why| Err(anyhow::anyhow!(why)))
}

fn describe_list(list: Vec<Listed>) -> (String, Value) {
    let (mut connections, mut away) = (Vec::new(), Vec::new());
    for listed in list {
        match listed {
            Listed::Connection(connection) => connections.push(connection),
            Listed::Away(claim) => away.push(claim),
        }
    }
    let mut text = crate::table::format(TITLES, connections.iter().map(row));
    if !away.is_empty() {
        let row = |AwayClaim { volume, tenant, host, last_connected }: &AwayClaim| {
            vec![volume.clone(), tenant.clone(), known(host.as_ref()), last_connected.clone()]
        };
        text = format!("{text}\n\n{}", crate::table::format(CLAIM_TITLES, away.iter().map(row)));
    }
    (text, json!({ "connections": connections, "away": away }))
}

fn known(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

fn row(connection: &ConnectionInfo) -> Vec<String> {
    let seconds = connection.age_seconds as u64;
    vec![
        connection.id.0.to_string(),
        connection.state.clone(),
        connection.tenant.clone(),
        connection.volume.clone(),
        known(connection.relay.as_ref()),
        known(connection.process),
        known(connection.user),
        connection.fabric.clone(),
        connection.claim.to_string(),
        format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
        connection.queues.to_string(),
        units::format_size(connection.lent_bytes),
        known(connection.in_flight),
        known(connection.host.as_ref()),
    ]
}
