//! PostgreSQL in a virtual machine, on the vhost export and on qemu-storage-daemon. Both serve the
//! same file with direct I/O, and nothing is pinned.

use std::cell::Cell;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use super::file;
use crate::peers::storage_daemon::{self, StorageDaemon};
use crate::peers::{Missing, require};
use crate::rig::{Rig, random_file};
use crate::servers::{Export, Servers};

const CAPACITY: usize = 1 << 30;
const MEASURE: &str = "pgbench in a virtual machine, 4 clients";

/// A run lasts this many times `--duration`, since an emulated guest is slow to get going.
const DURATIONS: u32 = 10;

pub fn run(rig: &mut Rig, folder: &Path) -> Result<()> {
    let image = Image { file: random_file(folder, CAPACITY)?, has_database: Cell::new(false) };
    let path = image.file.path();
    rig.compare(
        MEASURE,
        "transactions/s",
        &mut |rig| {
            let flags = format!("--backing-file {}", file::plain(path)?);
            let export = Export::start(rig, "vhost", Servers::by_default(rig, &flags))?;
            image.transactions_per_second(rig, &export.socket)
        },
        (storage_daemon::NAME, &mut |rig| {
            image.transactions_per_second(
                rig,
                &StorageDaemon::vhost(&storage_daemon::file(path, true))?.socket,
            )
        }),
    )
}

struct Image {
    file: NamedTempFile,
    has_database: Cell<bool>,
}

impl Image {
    /// Boots a guest on the server at `socket`, so each run starts with an empty page cache.
    fn transactions_per_second(&self, rig: &Rig, socket: &Path) -> Result<f64> {
        require("qemu-system-x86_64")?;
        if !Path::new("/usr/lib/postgresql").exists() {
            return Err(Missing("run guest/install postgresql e2fsprogs".into()).into());
        }
        if !self.has_database.replace(true) {
            in_guest(socket, &["create"])?;
        }
        let seconds = (rig.duration * DURATIONS).as_secs().max(1);
        let printed = in_guest(socket, &["run", &seconds.to_string()])?;
        let rate = printed.lines().find_map(|it| it.strip_prefix("tps = ")?.split(' ').next());
        Ok(rate.with_context(|| format!("no result in: {printed}"))?.parse()?)
    }
}

fn in_guest(socket: &Path, arguments: &[&str]) -> Result<String> {
    let bench = Path::new(env!("CARGO_MANIFEST_DIR"));
    let output = Command::new(bench.join("../guest/run"))
        .args(["--module", "ext4", "--env", "ZCSTORE_TEST_GUEST=1", "--vhost-user-blk"])
        .args([socket, &bench.join("pgbench-in-guest")])
        .args(arguments)
        .output()
        .context("cannot start guest/run; this suite needs the source tree")?;
    let [printed, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    ensure!(output.status.success(), "the guest failed:\n{printed}{errors}");
    Ok(printed.into())
}
