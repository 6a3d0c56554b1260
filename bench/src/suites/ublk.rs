//! A block device of the host through ublk, against the kernel's NBD client on our own export. It makes
//! devices as root, so it runs only in a guest.

use std::process::Command;

use anyhow::Result;
use zcstore_harness::{Process, Wire, is_guest};

use crate::load::Kind;
use crate::peers::{Missing, fio, require};
use crate::rig::Rig;

const CAPACITY: usize = 64 << 20;
const DEPTH: usize = 64;

pub fn run(rig: &mut Rig) -> Result<()> {
    for kind in Kind::BOTH {
        let measure = format!("ublk {}, depth {DEPTH}", kind.name());
        rig.compare(
            &measure,
            "IOPS",
            &mut |rig| ublk(rig, kind),
            ("the kernel's NBD client", &mut |rig| nbd(rig, kind)),
        )?;
    }
    Ok(())
}

fn ublk(rig: &Rig, kind: Kind) -> Result<f64> {
    with_export(rig, "ublk --id 0", || iops(rig, "/dev/ublkb0", kind))
}

fn nbd(rig: &Rig, kind: Kind) -> Result<f64> {
    require("nbd-client")?;
    let client = |flags: &str| {
        Process::spawn(Command::new("nbd-client").args(flags.split(' '))).wait().exited(0)
    };
    with_export(rig, "nbd --socket /run/bench.socket", || {
        client("-unix /run/bench.socket /dev/nbd0 -block-size 4096");
        let rate = iops(rig, "/dev/nbd0", kind);
        client("-d /dev/nbd0");
        rate
    })
}

/// Nothing is pinned, since the kernel has its own threads for both.
fn with_export(rig: &Rig, flags: &str, measure: impl FnOnce() -> Result<f64>) -> Result<f64> {
    if !is_guest() || !std::path::Path::new("/dev/ublk-control").exists() {
        return Err(Missing("it needs a guest with ublk; try bench/in-guest ublk".into()).into());
    }
    let servers = rig.deploy(Wire::Shm, CAPACITY, false);
    let mut export = Process::spawn(
        &mut rig
            .programs
            .command("zcstore", &format!("{flags} --command-channel-name {}", servers.channel)),
    );
    export.prints("ready");
    let rate = measure();
    export.stop().exited(0);
    rate
}

fn iops(rig: &Rig, device: &str, kind: Kind) -> Result<f64> {
    fio::run(rig, "io_uring", &[format!("--filename={device}"), "--direct=1".into()], kind, DEPTH)?
        .iops()
}
