//! qemu-storage-daemon's vhost-user-blk export, of a file or of a disk across NBD.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;
use zcstore_harness::{Process, wait_for};

pub const NAME: &str = "qemu-storage-daemon";

pub struct StorageDaemon {
    _process: Process,
    pub socket: PathBuf,
    _folder: TempDir,
}

impl StorageDaemon {
    pub fn on_file(file: &Path, options: &str) -> Result<Self> {
        Self::start(&format!("driver=file,aio=io_uring,{options},filename={}", quoted(file)))
    }

    /// On an NBD server at this port of loopback.
    pub fn on_nbd(port: u16) -> Result<Self> {
        Self::start(&format!(
            "driver=nbd,server.type=inet,server.host=127.0.0.1,server.port={port}"
        ))
    }

    fn start(blockdev: &str) -> Result<Self> {
        super::require(NAME)?;
        let folder = zcstore_harness::tempdir()?;
        // It writes the second file once it listens.
        let [socket, ready] = ["socket", "pid"].map(|name| folder.path().join(name));
        let mut daemon = Command::new(NAME);
        daemon.arg("--blockdev").arg(format!("node-name=volume,{blockdev}"));
        daemon.arg("--export").arg(format!(
            "type=vhost-user-blk,id=disk,node-name=volume,writable=on,num-queues=2,\
             addr.type=unix,addr.path={}",
            quoted(&socket)
        ));
        let _process = Process::spawn(daemon.arg("--pidfile").arg(&ready));
        wait_for("qemu-storage-daemon to listen", || ready.exists().then_some(()));
        Ok(Self { _process, socket, _folder: folder })
    }
}

/// QEMU's options take a comma doubled.
fn quoted(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}
