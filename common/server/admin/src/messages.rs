//! What is said on an admin socket: one line of JSON each way, and then the socket is closed.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zcstore_control::{ConnectionInfo, ConnectionNumber, Consequences};

/// What an administrator asks for. A server ignores fields that it does not know.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    /// Read the files again. The result is a list of changes.
    Reload {
        /// Go ahead even if that ends connections or discards data.
        force: bool,
    },
    /// The result is a [`Rehearsal`]. It is no field of `Reload`, which an older server would ignore.
    RehearseReload {
        /// As for the reload.
        force: bool,
    },
    /// The result is a list of [`Listed`].
    Connections,
    /// The result is an [`Eviction`].
    Evict {
        /// Which connection.
        id: ConnectionNumber,
    },
    /// The result is the [`AwayClaim`] that has been freed, if there was one.
    Release {
        /// Of which volume.
        volume: String,
    },
    /// There is no result.
    Readmit {
        /// To which volume.
        volume: String,
        /// The NQN of which host.
        host: String,
    },
    /// The result is a [`SnapshotInfo`].
    Snapshot {
        /// Of which volume.
        volume: String,
        /// What to call it.
        name: String,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reply<T> {
    Result(T),
    /// The files or the request are wrong.
    Mistake(String),
    Error(String),
}

/// What a reload would do.
#[derive(Debug, Serialize, Deserialize)]
pub struct Rehearsal {
    /// The lines that it would print.
    pub changes: Vec<String>,
    /// Why it would be refused instead, if so.
    pub refusal: Option<String>,
}

impl Rehearsal {
    /// That of a reload with these changes to its settings.
    pub fn new(changes: Vec<String>, consequences: Consequences, force: bool) -> Self {
        let refusal = consequences.refusal(force);
        Self { changes: [changes, consequences.ended].concat(), refusal }
    }
}

/// One row of what `connections` shows.
#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Listed {
    /// A client that is here.
    Connection(ConnectionInfo),
    /// One that is not.
    Away(AwayClaim),
}

/// A claim whose client is not connected. Scripts read these fields by their names.
#[derive(Debug, Serialize, Deserialize)]
pub struct AwayClaim {
    /// What `release` takes.
    pub volume: String,
    /// The client's.
    pub tenant: String,
    /// The name of the client's machine, if the client has given one.
    pub host: Option<String>,
    /// When it was last known to be connected, in UTC, as RFC 3339 writes it.
    pub last_connected: String,
}

/// What came of an eviction.
#[derive(Debug, Serialize, Deserialize)]
pub struct Eviction {
    /// The connection that was named, and any others of its client.
    pub connections: Vec<ConnectionNumber>,
    /// Whether the client keeps its id. If not, its program can return as a new client.
    pub stays_out: bool,
}

/// A snapshot that has been made.
#[derive(Debug, Serialize, Deserialize)]
pub struct SnapshotInfo {
    /// Where it is.
    pub snapshot: String,
    /// How long the volume's writes were held at most.
    pub held_seconds: f64,
}

pub(crate) fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    socket.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

pub(crate) fn receive<T: DeserializeOwned>(socket: &UnixStream, max_bytes: u64) -> io::Result<T> {
    let mut line = String::new();
    if BufReader::new(socket.take(max_bytes)).read_line(&mut line)? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(serde_json::from_str(&line)?)
}
