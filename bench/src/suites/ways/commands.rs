//! The commands that run to an end. Each time is that of a whole command, whose result is on the disk.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use zcstore_harness::tempdir_in;

use super::storage::{CAPACITY, Storage};
use crate::peers::storage_daemon::StorageDaemon;
use crate::peers::{nbdkit, require};
use crate::rig::{Rig, milliseconds, random_file};
use crate::servers::Servers;

const PEER: &str = "nbdcopy with qemu-storage-daemon";

pub fn copies(rig: &mut Rig, storage: &Storage, folder: &Path) -> Result<()> {
    let nbdcopy = |arguments: &dyn Fn(&mut Command, String)| {
        require("nbdcopy")?;
        let (daemon, mut command) =
            (StorageDaemon::nbd(&storage.blockdev)?, Command::new("nbdcopy"));
        arguments(command.arg("--flush"), nbdkit::uri(&daemon.socket));
        anyhow::Ok(milliseconds(&mut command))
    };
    let zcstore = |rig: &Rig, command: &str, file: &Path| {
        let servers = storage.serve(rig)?;
        anyhow::Ok(milliseconds(servers.client(rig, "zcstore", command).arg(file)))
    };
    for mebibytes in [3, CAPACITY >> 20] {
        let source = random_file(folder, mebibytes << 20)?;
        rig.compare(
            &format!("put of {mebibytes} MiB on {}", storage.name),
            "ms",
            &mut |rig| zcstore(rig, "put", source.path()),
            (PEER, &mut |_| nbdcopy(&|command, uri| _ = command.arg(source.path()).arg(uri))),
        )?;
    }
    let copies = tempdir_in(folder)?;
    let copy = copies.path().join("copy");
    // The next copy must not wait for the disk to free this one.
    let remove = |time| {
        fs::remove_file(&copy)?;
        Ok(rustix::fs::syncfs(File::open(&copies)?).map(|()| time)?)
    };
    rig.compare(
        &format!("get of {} MiB on {}", CAPACITY >> 20, storage.name),
        "ms",
        &mut |rig| remove(zcstore(rig, "get", &copy)?),
        (PEER, &mut |_| remove(nbdcopy(&|command, uri| _ = command.arg(uri).arg(&copy))?)),
    )
}

/// The `pools` suite has the same for a folder.
pub fn volumes(rig: &mut Rig, storage: &Storage) -> Result<()> {
    const COMMANDS: [(&str, &str, &str); 7] = [
        ("volume create", "p/a --size 30G --allow-oversize", "create rbd/b --size 30G"),
        ("snapshot create", "p/a@s", "snap create rbd/b@s"),
        ("snapshot rollback", "p/a@s", "snap rollback rbd/b@s"),
        ("snapshot remove", "p/a@s", "snap remove rbd/b@s"),
        ("volume resize", "p/a --size 50G --allow-oversize", "resize rbd/b --size 50G"),
        ("volume list", "p", "list --long rbd"),
        ("volume remove", "p/a", "remove rbd/b"),
    ];
    let Some(cluster) = storage.cluster() else { return Ok(()) };
    let (ceph, config) = (cluster.configuration(), cluster.configuration().with_extension("toml"));
    fs::write(
        &config,
        format!("[[pool]]\nname = 'p'\nrbd = 'rbd'\nceph_conf = '{}'", ceph.display()),
    )?;
    let rows = COMMANDS.map(|(command, ..)| (format!("{command} on Ceph"), "ms", Some("rbd")));
    rig.tabulate(rows, |rig| {
        let servers = Servers::by_default(rig, &format!("--config {}", config.display()));
        Ok(COMMANDS.map(|(command, arguments, peer)| {
            let ours = &mut servers.client(rig, "zcstore", &format!("{command} {arguments}"));
            (milliseconds(ours), milliseconds(&mut cluster.command("rbd", peer.split(' '))))
        }))
    })
}
