//! `tcp` on loopback, against the bare wire and SPDK. SPDK's stream is never encrypted.

use std::path::Path;

use anyhow::Result;
use zcstore_harness::{Process, Wire};

use crate::peers::bare_tcp;
use crate::peers::spdk::{self, Fabric};
use crate::rig::{BLOCK_BYTES, Kind, Load, Rig};

pub const READ: Load =
    Load { kind: Kind::Read, depth: 64, bytes: BLOCK_BYTES, capacity: 256 << 20 };
pub const WRITE: Load = Load { kind: Kind::Write, ..READ };
const SMALL_READ: Load = Load { bytes: 1 << 10, ..READ };
const LARGE_READ: Load = Load { bytes: 128 << 10, ..READ };

pub fn run(rig: &mut Rig, spdk: Option<&Path>) -> Result<()> {
    for load in [READ, WRITE, SMALL_READ] {
        compare(rig, load, "bare TCP exchange", |rig| bare_tcp::iops(rig, load))?;
    }
    for load in [READ, WRITE, LARGE_READ, Load { depth: 16, ..LARGE_READ }] {
        let name = spdk::name(Fabric::Tcp, load);
        compare(rig, load, &name, |rig| spdk::iops(rig, spdk, Fabric::Tcp, load))?;
    }
    let folder = zcstore_harness::tempdir()?;
    let key = format!("{}/key", folder.path().display());
    Process::start("zcstore", ["keygen", &key]).wait().exited(0);
    for load in [READ, WRITE, LARGE_READ, Load { depth: 1, ..READ }] {
        let flags = format!("--psk-file {key}");
        rig.compare(
            &format!("encrypted tcp {load}"),
            "k IOPS",
            &mut |rig| Ok(rig.iops_with(Wire::Tcp, load, &flags)? / 1e3),
            (&spdk::name(Fabric::Tcp, load), &mut |rig| {
                Ok(spdk::iops(rig, spdk, Fabric::Tcp, load)? / 1e3)
            }),
        )?;
    }
    Ok(())
}

fn compare(
    rig: &mut Rig,
    load: Load,
    name: &str,
    peer: impl Fn(&Rig) -> Result<f64>,
) -> Result<()> {
    rig.compare(
        &format!("tcp {load}"),
        "k IOPS",
        &mut |rig| Ok(rig.iops(Wire::Tcp, load)? / 1e3),
        (name, &mut |rig| Ok(peer(rig)? / 1e3)),
    )
}
