//! SPDK 26.05's programs. Each of them polls without end on the core that it is given.

pub mod nvmf;
pub mod vhost;

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;
use zcstore_harness::Process;
use zcstore_os::host;

use super::Missing;
use crate::load::{BLOCK_BYTES, Load};
use crate::rig::Rig;

/// One of them, before it starts.
struct Program {
    command: Command,
    folder: TempDir,
    has_huge_pages: bool,
}

/// One that is running.
struct Server {
    process: Process,
    folder: TempDir,
}

impl Program {
    fn new(rig: &Rig, name: &str, mebibytes: usize, has_huge_pages: bool) -> Result<Self> {
        let build = rig.spdk.as_ref();
        let build = build.ok_or(Missing("name a build with --spdk or ZCSTORE_SPDK".into()))?;
        let path = build.join("build/bin").join(name);
        ensure!(path.is_file(), Missing(format!("there is no {}", path.display())));
        let (mut command, folder) = (Command::new(path), zcstore_harness::tempdir()?);
        // DPDK keeps its files in the runtime directory.
        command.env("RUNTIME_DIRECTORY", folder.path());
        command.env("LD_LIBRARY_PATH", build.join("build/lib"));
        command.args(["-s", &mebibytes.to_string(), "--iova-mode", "va"]);
        command.args((!has_huge_pages).then_some("--no-huge"));
        Ok(Self { command, folder, has_huge_pages })
    }

    /// Starts it as a server, and waits until it has logged `ready`.
    fn serve(self, cpu: usize, subsystems: &[Value], ready: &str) -> Result<Server> {
        let Self { mut command, folder, has_huge_pages } = self;
        let path = folder.path().join("config.json");
        std::fs::write(&path, json!({ "subsystems": subsystems }).to_string())?;
        command.args(["--no-pci", "--no-rpc-server", "--disable-cpumask-locks"]);
        command.args(["--num-trace-entries", "0", "-m", &format!("[{cpu}]")]);
        command.args(has_huge_pages.then_some("--huge-unlink"));
        let process = Process::spawn(command.arg("--json").arg(path));
        process.logs(ready);
        Ok(Server { process, folder })
    }
}

fn subsystem(name: &str, calls: &[(&str, Value)]) -> Value {
    let calls = calls.iter().map(|(method, params)| json!({ "method": method, "params": params }));
    json!({ "subsystem": name, "config": Vec::from_iter(calls) })
}

/// A bdev in memory called `volume`.
pub fn malloc_bdev<K>(load: &Load<K>) -> Value {
    let block = load.block_bytes();
    let volume =
        json!({ "name": "volume", "block_size": block, "num_blocks": load.capacity / block });
    subsystem("bdev", &[("bdev_malloc_create", volume)])
}

/// The same in a file, with direct I/O.
pub fn aio_bdev(file: &Path) -> Value {
    let volume = json!({ "name": "volume", "filename": file, "block_size": BLOCK_BYTES });
    subsystem("bdev", &[("bdev_aio_create", volume)])
}

/// What a server needs for its pools and its volume.
fn server_mebibytes<K>(load: &Load<K>) -> usize {
    512 + (load.capacity >> 20)
}

/// What the client's side needs for its pools and its buffers.
fn client_mebibytes<K>(load: &Load<K>) -> usize {
    (128 + ((load.depth * load.bytes) >> 20)).max(256)
}

fn mebibytes<K>(load: &Load<K>) -> usize {
    server_mebibytes(load) + client_mebibytes(load)
}

/// Whether enough are reserved already, and this user may take them.
pub fn has_huge_pages<K>(load: &Load<K>) -> bool {
    let reserved = host::kibibytes("/proc/meminfo", "Hugetlb:").unwrap_or(0);
    reserved as usize >> 20 >= mebibytes(load) && tempfile::tempfile_in("/dev/hugepages").is_ok()
}
