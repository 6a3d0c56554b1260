//! The NBD export of a memory volume over `shm`, against nbdkit. Both servers have several threads,
//! so nothing is pinned.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::Result;
use zcstore_harness::{Process, Wire};

use crate::peers::{fio, nbdkit, require};
use crate::rig::{Kind, Rig, random_file};

pub const CAPACITY: usize = 1 << 30;
pub const DEPTH: usize = 64;
const PEER: &str = "nbdkit memory";

#[derive(Clone, Copy)]
enum Server {
    Zcstore,
    Nbdkit,
}

/// One run of a client against a URI, giving one figure.
type Client<'a> = &'a dyn Fn(&Rig, &str) -> Result<f64>;

pub fn run(rig: &mut Rig, folder: &Path) -> Result<()> {
    // It stays in the page cache, so the disk plays no part.
    let image = random_file(folder, CAPACITY)?;
    let source = &*image.path().to_string_lossy();
    let mut compare = |measure: String, unit, client: Client| {
        rig.compare(
            &measure,
            unit,
            &mut |rig| measure_on(rig, Server::Zcstore, source, client),
            (PEER, &mut |rig| measure_on(rig, Server::Nbdkit, source, client)),
        )
    };
    for kind in Kind::BOTH {
        compare(format!("nbd {}, fio at depth {DEPTH}", kind.name()), "k IOPS", &|rig, uri| {
            Ok(fio_iops(rig, uri, kind)? / 1e3)
        })?;
    }
    compare("nbd read, nbdcopy of 1 GiB".into(), "MiB/s", &|_, uri| copy(uri, "null:"))?;
    compare("nbd write, nbdcopy of 1 GiB".into(), "MiB/s", &|_, uri| copy(source, uri))
}

/// fio's rate on an export that was filled from the file `source`.
pub fn iops(rig: &Rig, source: &str, kind: Kind) -> Result<f64> {
    measure_on(rig, Server::Zcstore, source, &|rig, uri| fio_iops(rig, uri, kind))
}

fn fio_iops(rig: &Rig, uri: &str, kind: Kind) -> Result<f64> {
    let flags = [format!("--uri={uri}"), format!("--size={CAPACITY}")];
    fio::run(rig, "nbd", &flags, kind, DEPTH)?.iops()
}

/// A fresh server is filled first: nbdkit allocates at the first write, and lets clients skip holes.
fn measure_on(rig: &Rig, server: Server, source: &str, client: Client) -> Result<f64> {
    let folder = zcstore_harness::tempdir()?;
    let socket = folder.path().join("socket");
    let _running = match server {
        Server::Nbdkit => (nbdkit::serve(&socket, CAPACITY)?, None),
        Server::Zcstore => {
            let servers = rig.deploy(Wire::Shm, CAPACITY, false);
            let flags = format!("nbd --command-channel-name {} --socket", servers.channel);
            let export = Process::spawn(rig.programs.command("zcstore", &flags).arg(&socket));
            export.prints("ready");
            (export, Some(servers))
        }
    };
    let uri = format!("nbd+unix:///?socket={}", socket.display());
    copy(source, &uri)?;
    client(rig, &uri)
}

/// The rate of a whole copy, in MiB/s, with nbdcopy's own choice of connections and requests.
fn copy(from: &str, to: &str) -> Result<f64> {
    require("nbdcopy")?;
    let start = Instant::now();
    Process::spawn(Command::new("nbdcopy").args(["--", from, to])).wait().exited(0);
    Ok((CAPACITY >> 20) as f64 / start.elapsed().as_secs_f64())
}
