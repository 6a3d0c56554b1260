//! `zcstore admin`: commands for a running target or relay.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use serde_json::{Value, json};
use zcstore_admin::{ConnectionInfo, ConnectionNumber, Eviction, Request, SnapshotInfo, call};
use zcstore_cli::{OutputFormat, VERSION, units};

const TITLES: [&str; 13] = [
    "ID",
    "STATE",
    "TENANT",
    "VOLUME",
    "RELAY",
    "PROCESS",
    "USER",
    "FABRIC",
    "CLAIM",
    "AGE",
    "QUEUES",
    "LENT",
    "IN FLIGHT",
];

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
    /// reload fails, nothing changes.
    #[command(after_help = "Example:\n  zcstore admin --socket target.sock reload")]
    Reload {
        /// Remove or replace volumes even if they are in use, and disconnect their clients
        #[arg(long)]
        force: bool,
    },
    /// List the connected clients, with each connection's ID, tenant and volume
    #[command(after_help = "Example:\n  zcstore admin --socket target.sock connections")]
    Connections,
    /// Disconnect a client from a target, and refuse the client if it returns
    ///
    /// When the command succeeds, none of the client's requests can reach the volume any more. The
    /// output says so if the target cannot recognise the client again.
    #[command(after_help = "Example:\n  zcstore admin --socket target.sock evict 7")]
    Evict {
        /// The connection's ID, as the connections command lists it
        id: u64,
    },
    /// Make a crash-consistent snapshot of one of a target's volumes
    ///
    /// The volume must be a Ceph image, or a file on a file system with reflinks, such as XFS.
    /// Clients can go on using the volume.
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
    let (text, mut object): (String, Value) = match command {
        Command::Reload { force } => {
            let changes: Vec<String> = call(&socket, &Request::Reload { force }, timeout)?;
            let text =
                if changes.is_empty() { "nothing has changed".into() } else { changes.join("\n") };
            (text, json!({ "changes": changes }))
        }
        Command::Connections => {
            let connections: Vec<_> = call(&socket, &Request::Connections, timeout)?;
            (
                crate::table::format(TITLES, connections.iter().map(row)),
                json!({ "connections": connections }),
            )
        }
        Command::Evict { id } => {
            let eviction = call(&socket, &Request::Evict { id: ConnectionNumber(id) }, timeout)?;
            (describe_eviction(&eviction), json!(eviction))
        }
        Command::Snapshot { volume, name } => {
            let made: SnapshotInfo = call(&socket, &Request::Snapshot { volume, name }, timeout)?;
            (
                format!(
                    "made {}; writes were held for {:.1} ms",
                    made.snapshot,
                    made.held_seconds * 1e3
                ),
                json!(made),
            )
        }
    };
    object["version"] = VERSION.into();
    Ok(match output_format {
        OutputFormat::Text => writeln!(io::stdout(), "{text}"),
        OutputFormat::Json => writeln!(io::stdout(), "{object:#}"),
    }?)
}

fn row(it: &ConnectionInfo) -> Vec<String> {
    fn known(value: Option<impl ToString>) -> String {
        value.map_or("-".into(), |it| it.to_string())
    }
    let seconds = it.age_seconds as u64;
    vec![
        it.id.0.to_string(),
        it.state.clone(),
        it.tenant.clone(),
        it.volume.clone(),
        known(it.relay.as_ref()),
        known(it.process),
        known(it.user),
        it.fabric.clone(),
        it.claim.to_string(),
        format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
        it.queues.to_string(),
        units::format_size(it.lent_bytes),
        known(it.in_flight),
    ]
}

fn describe_eviction(Eviction { connections, stays_out }: &Eviction) -> String {
    let connections: Vec<_> = connections.iter().map(ToString::to_string).collect();
    let future = match stays_out {
        true => "its client is refused from now on",
        false => {
            "it has no client id, so its program can connect again unless its grant is removed"
        }
    };
    format!("evicted {}; {future}", connections.join(" and "))
}
