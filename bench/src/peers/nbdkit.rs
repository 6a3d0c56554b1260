//! nbdkit, whose disk is served by the process that holds it.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use zcstore_harness::{Process, wait_for};

use crate::rig::random_file;

/// A RAM disk on `socket`.
pub fn serve(socket: &Path, capacity: usize) -> Result<Process> {
    start(&["--unix", &socket.to_string_lossy(), "memory", &capacity.to_string()])
}

/// A RAM disk with no holes, and its port on loopback.
pub fn serve_tcp(capacity: usize) -> Result<(Process, u16)> {
    let port = super::free_port()?;
    let flags = format!("--ipaddr 127.0.0.1 --port {port} memory {capacity}");
    let server = start(&Vec::from_iter(flags.split(' ')))?;
    let data = random_file(Path::new("/dev/shm"), capacity)?;
    copy(&data.path().to_string_lossy(), &format!("nbd://127.0.0.1:{port}"))?;
    Ok((server, port))
}

/// A file on `socket`, for reading.
pub fn serve_file(socket: &Path, file: &Path) -> Result<Process> {
    start(&["--unix", &socket.to_string_lossy(), "--readonly", "file", &file.to_string_lossy()])
}

pub fn uri(socket: &Path) -> String {
    format!("nbd+unix:///?socket={}", socket.display())
}

/// Copies between files and NBD URIs, with nbdcopy's own choice of connections and requests.
pub fn copy(from: &str, to: &str) -> Result<()> {
    super::require("nbdcopy")?;
    Process::spawn(Command::new("nbdcopy").args(["--", from, to])).wait().exited(0);
    Ok(())
}

fn start(arguments: &[&str]) -> Result<Process> {
    super::require("nbdkit")?;
    let folder = zcstore_harness::tempdir()?;
    // It writes this file once it listens.
    let ready = folder.path().join("pid");
    let mut nbdkit = Command::new("nbdkit");
    let server =
        Process::spawn(nbdkit.args(["--foreground", "--pidfile"]).arg(&ready).args(arguments));
    wait_for("nbdkit to listen", || ready.exists().then_some(()));
    Ok(server)
}
