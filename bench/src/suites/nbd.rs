//! The NBD export of a memory volume over `shm`, against nbdkit. Both servers have several threads,
//! so nothing is pinned.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use zcstore_harness::Wire;

use crate::load::Kind;
use crate::peers::{fio, nbdkit};
use crate::rig::{Rig, random_file};
use crate::servers::{Export, Servers};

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
    let measure = |socket: &Path| {
        let uri = format!("nbd+unix:///?socket={}", socket.display());
        nbdkit::copy(source, &uri)?;
        client(rig, &uri)
    };
    match server {
        Server::Nbdkit => {
            let folder = zcstore_harness::tempdir()?;
            let socket = folder.path().join("socket");
            let _server = nbdkit::serve(&socket, CAPACITY)?;
            measure(&socket)
        }
        Server::Zcstore => {
            let servers = Servers::relayed(rig.deploy(Wire::Shm, CAPACITY, false), false);
            measure(&Export::start(rig, "nbd", servers)?.socket)
        }
    }
}

/// The rate of a whole copy, in MiB/s.
fn copy(from: &str, to: &str) -> Result<f64> {
    let start = Instant::now();
    nbdkit::copy(from, to)?;
    Ok((CAPACITY >> 20) as f64 / start.elapsed().as_secs_f64())
}
