//! The NBD export of a memory volume, against nbdkit. Both servers have several threads, so nothing is
//! pinned.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use zcstore_harness::Wire;

use crate::load::{Kind, Load, READ};
use crate::peers::{fio, nbdkit};
use crate::rig::{Rig, random_file};
use crate::servers::{Export, Servers};

pub const CAPACITY: usize = 1 << 30;
pub const DEPTH: usize = 64;
const PEER: &str = "nbdkit memory";

#[derive(Clone, Copy)]
enum Server {
    Direct,
    Relayed,
    Nbdkit,
}

/// One run of a client against a socket, giving one figure.
type Client<'a> = &'a dyn Fn(&Rig, &Path) -> Result<f64>;

pub fn run(rig: &mut Rig, folder: &Path) -> Result<()> {
    // It stays in the page cache, so the disk plays no part.
    let image = random_file(folder, CAPACITY)?;
    let source = &*image.path().to_string_lossy();
    let mut compare = |measure: String, unit, client: Client| {
        rig.compare(
            &measure,
            unit,
            &mut |rig| measure_on(rig, Server::Direct, source, client),
            (PEER, &mut |rig| measure_on(rig, Server::Nbdkit, source, client)),
        )
    };
    for kind in Kind::BOTH {
        compare(format!("nbd {}, fio at depth {DEPTH}", kind.name()), "k IOPS", &|rig, socket| {
            Ok(fio_iops(rig, socket, kind)? / 1e3)
        })?;
    }
    compare("nbd read, nbdcopy of 1 GiB".into(), "MiB/s", &|_, socket| {
        copy(&nbdkit::uri(socket), "null:")
    })?;
    compare("nbd write, nbdcopy of 1 GiB".into(), "MiB/s", &|_, socket| {
        copy(source, &nbdkit::uri(socket))
    })?;
    rig.record("nbd export's resident memory after one write", "MiB", &mut |rig| {
        let servers = Servers::by_default(rig, &rig.target_flags(CAPACITY, false));
        let (export, block) =
            (Export::start(rig, "nbd", servers)?, tempfile::NamedTempFile::new()?);
        std::fs::write(&block, [1; 4096])?;
        nbdkit::copy(&block.path().to_string_lossy(), &nbdkit::uri(&export.socket))?;
        Ok(export.process.memory("VmRSS:") as f64 / f64::from(1 << 20))
    })
}

/// fio's rate on a relayed export that was filled from the file `source`.
pub fn iops(rig: &Rig, source: &str, kind: Kind) -> Result<f64> {
    measure_on(rig, Server::Relayed, source, &|rig, socket| fio_iops(rig, socket, kind))
}

fn fio_iops(rig: &Rig, socket: &Path, kind: Kind) -> Result<f64> {
    fio::nbd_iops(rig, socket, Load { kind, depth: DEPTH, capacity: CAPACITY, ..READ })
}

/// A fresh server is filled first: nbdkit allocates at the first write, and lets clients skip holes.
fn measure_on(rig: &Rig, server: Server, source: &str, client: Client) -> Result<f64> {
    let measure = |socket: &Path| {
        nbdkit::copy(source, &nbdkit::uri(socket))?;
        client(rig, socket)
    };
    match server {
        Server::Nbdkit => {
            let folder = zcstore_harness::tempdir()?;
            let socket = folder.path().join("socket");
            let _server = nbdkit::serve(&socket, CAPACITY)?;
            measure(&socket)
        }
        Server::Direct | Server::Relayed => {
            let servers = match server {
                Server::Relayed => Servers::relayed(rig.deploy(Wire::Shm, CAPACITY, false), false),
                _ => Servers::by_default(rig, &rig.target_flags(CAPACITY, false)),
            };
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
