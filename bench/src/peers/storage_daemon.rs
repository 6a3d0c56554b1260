//! qemu-storage-daemon's vhost-user-blk export of a file on tmpfs.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use tempfile::NamedTempFile;
use zcstore_harness::{Process, wait_for};

use crate::rig::{Rig, random_file};

/// A server on the target's core, and its file.
pub fn serve(rig: &Rig, socket: &Path, capacity: usize) -> Result<(Process, NamedTempFile)> {
    super::require("qemu-storage-daemon")?;
    let file = random_file(Path::new("/dev/shm"), capacity)?;
    // It writes this file once it listens.
    let ready = socket.with_extension("pid");
    // QEMU's options take a comma doubled.
    let quoted = |path: &Path| path.to_string_lossy().replace(',', ",,");
    let mut daemon = Command::new("qemu-storage-daemon");
    daemon
        .arg("--blockdev")
        .arg(format!("driver=file,node-name=volume,aio=io_uring,filename={}", quoted(file.path())));
    daemon.arg("--export").arg(format!(
        "type=vhost-user-blk,id=disk,node-name=volume,writable=on,addr.type=unix,addr.path={}",
        quoted(socket)
    ));
    // A child inherits its thread's core.
    let server =
        super::on_cpu(rig.target_cpu, || Ok(Process::spawn(daemon.arg("--pidfile").arg(&ready))))?;
    wait_for("qemu-storage-daemon to listen", || ready.exists().then_some(()));
    Ok((server, file))
}
