//! qemu-storage-daemon's vhost-user-blk and NBD exports.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;
use zcstore_harness::{Process, wait_for};

pub const NAME: &str = "qemu-storage-daemon";
const EXPORT: &str = "id=disk,node-name=volume,writable=on";

pub struct StorageDaemon {
    process: Process,
    pub socket: PathBuf,
    _folder: TempDir,
}

/// The block device of a file.
pub fn file(path: &Path, is_direct: bool) -> String {
    let direct = if is_direct { "on" } else { "off" };
    format!("driver=file,aio=io_uring,cache.direct={direct},filename={}", quoted(path))
}

/// That of an image in the pool `rbd`.
pub fn rbd(configuration: &Path, image: &str) -> String {
    format!("driver=rbd,cache.direct=on,pool=rbd,image={image},conf={}", quoted(configuration))
}

/// That of an NBD server at this port of loopback.
pub fn nbd(port: u16) -> String {
    format!("driver=nbd,server.type=inet,server.host=127.0.0.1,server.port={port}")
}

impl StorageDaemon {
    pub fn vhost(blockdev: &str) -> Result<Self> {
        let export = |address| format!("type=vhost-user-blk,num-queues=2,{address},{EXPORT}");
        Self::start(blockdev, |address| vec!["--export".into(), export(address)])
    }

    pub fn nbd(blockdev: &str) -> Result<Self> {
        let export = format!("type=nbd,name=,{EXPORT}");
        Self::start(blockdev, |address| {
            vec!["--nbd-server".into(), address, "--export".into(), export]
        })
    }

    fn start(blockdev: &str, export: impl FnOnce(String) -> Vec<String>) -> Result<Self> {
        super::require(NAME)?;
        let folder = zcstore_harness::tempdir()?;
        // It writes the second file once it listens.
        let [socket, ready] = ["socket", "pid"].map(|name| folder.path().join(name));
        let mut daemon = Command::new(NAME);
        daemon.arg("--blockdev").arg(format!("node-name=volume,{blockdev}"));
        daemon.args(export(format!("addr.type=unix,addr.path={}", quoted(&socket))));
        let process = Process::spawn(daemon.arg("--pidfile").arg(&ready));
        wait_for("qemu-storage-daemon to listen", || ready.exists().then_some(()));
        Ok(Self { process, socket, _folder: folder })
    }
}

/// A client of Ceph that is killed holds up the next writer.
impl Drop for StorageDaemon {
    fn drop(&mut self) {
        self.process.stop();
    }
}

/// QEMU's options take a comma doubled.
fn quoted(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}
