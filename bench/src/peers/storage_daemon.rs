//! qemu-storage-daemon's vhost-user-blk export of a file.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use tempfile::NamedTempFile;
use zcstore_harness::{Process, wait_for};

use crate::rig::{Rig, random_file};

/// A server on the target's core, and its file on tmpfs.
pub fn serve_memory(rig: &Rig, socket: &Path, capacity: usize) -> Result<(Process, NamedTempFile)> {
    let file = random_file(Path::new("/dev/shm"), capacity)?;
    // A child inherits its thread's core.
    let server = super::on_cpu(rig.target_cpu, || serve(socket, file.path(), "cache.direct=off"))?;
    Ok((server, file))
}

pub fn serve(socket: &Path, file: &Path, options: &str) -> Result<Process> {
    super::require("qemu-storage-daemon")?;
    // It writes this file once it listens.
    let ready = socket.with_extension("pid");
    // QEMU's options take a comma doubled.
    let quoted = |path: &Path| path.to_string_lossy().replace(',', ",,");
    let mut daemon = Command::new("qemu-storage-daemon");
    daemon.arg("--blockdev").arg(format!(
        "driver=file,node-name=volume,aio=io_uring,{options},filename={}",
        quoted(file)
    ));
    daemon.arg("--export").arg(format!(
        "type=vhost-user-blk,id=disk,node-name=volume,writable=on,num-queues=2,\
         addr.type=unix,addr.path={}",
        quoted(socket)
    ));
    let server = Process::spawn(daemon.arg("--pidfile").arg(&ready));
    wait_for("qemu-storage-daemon to listen", || ready.exists().then_some(()));
    Ok(server)
}
