//! `nbdkit memory`, a RAM disk that is served by the process that holds it.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use zcstore_harness::{Process, wait_for};

/// A server that listens on `socket`.
pub fn serve(socket: &Path, capacity: usize) -> Result<Process> {
    super::require("nbdkit")?;
    // It writes this file once it listens.
    let ready = socket.with_extension("pid");
    let mut nbdkit = Command::new("nbdkit");
    nbdkit.arg("--foreground").arg("--unix").arg(socket).arg("--pidfile").arg(&ready);
    let server = Process::spawn(nbdkit.args(["memory", &capacity.to_string()]));
    wait_for("nbdkit to listen", || ready.exists().then_some(()));
    Ok(server)
}
