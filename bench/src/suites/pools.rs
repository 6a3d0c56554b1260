//! Pools in a folder: many volumes, snapshots and clones, imports, and I/O. Each time is that of a
//! whole command.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use tempfile::TempDir;
use zcstore_harness::{FREE_PORT, Process, noise, tempdir_in};

use super::file::{self, plain};
use crate::load::{BLOCK_BYTES, Kind, Load};
use crate::peers::{Missing, require};
use crate::rig::{Rig, cpu_flag, figure, milliseconds, random_file};

const MANY: usize = 10_000;
const FEW: usize = 10;
const MIB: u64 = 1 << 20;

/// A folder that is served as the pool `p`.
struct Served {
    _target: Process,
    address: String,
}

impl Served {
    fn start(rig: &Rig, flags: &str) -> Self {
        let target = Process::spawn(
            &mut rig.programs.command("target_rdma", &format!("{FREE_PORT} -l warn {flags}")),
        );
        Self { address: target.address(), _target: target }
    }

    fn pool(rig: &Rig, folder: &Path) -> Result<Self> {
        Ok(Self::start(rig, &format!("--pool p={}", plain(folder)?)))
    }

    fn milliseconds(&self, rig: &Rig, words: &str) -> f64 {
        milliseconds(
            &mut rig.programs.command("zcstore", &format!("{words} --target {}", self.address)),
        )
    }
}

pub fn run(rig: &mut Rig, folder: &Path) -> Result<()> {
    many_volumes(rig, folder)?;
    snapshots(rig, folder)?;
    imports(rig, folder)?;
    rates(rig, folder)
}

fn filled(folder: &Path, volumes: usize) -> Result<TempDir> {
    let pool = tempdir_in(folder)?;
    (0..volumes).try_for_each(|number| {
        File::create(pool.path().join(format!("v{number}")))?.set_len(MIB)
    })?;
    rustix::fs::syncfs(File::open(&pool)?)?;
    Ok(pool)
}

fn many_volumes(rig: &mut Rig, folder: &Path) -> Result<()> {
    let peers = [format!("{FEW} volumes"), format!("{} volumes", MANY / 10)];
    let rows = [("start-up", 0), ("create", 0), ("open", 0), ("list", 1)]
        .map(|(what, peer)| (format!("pool of {MANY} volumes, {what}"), "ms", Some(&*peers[peer])));
    let (few, some, many) =
        (filled(folder, FEW)?, filled(folder, MANY / 10)?, filled(folder, MANY)?);
    rig.tabulate(rows, |rig| {
        let times = |pool: &TempDir| -> Result<[f64; 4]> {
            let start = Instant::now();
            let served = Served::pool(rig, pool.path())?;
            let start_up = start.elapsed().as_secs_f64() * 1e3;
            let [create, open, list, _] = [
                "volume create p/new --size 1G",
                "get /dev/null --volume p/v1 --allow-mixed",
                "volume list",
                "volume remove p/new",
            ]
            .map(|words| served.milliseconds(rig, words));
            Ok([start_up, create, open, list])
        };
        let (few, some, many) = (times(&few)?, times(&some)?, times(&many)?);
        Ok([(many[0], few[0]), (many[1], few[1]), (many[2], few[2]), (many[3], some[3])])
    })
}

/// The volume has 10 TiB, and holds 128 MiB in as many places.
fn snapshots(rig: &mut Rig, folder: &Path) -> Result<()> {
    let pool = tempdir_in(folder)?;
    let volume = File::create(pool.path().join("a"))?;
    volume.set_len(10 << 40)?;
    (0..128).try_for_each(|place| {
        volume.write_all_at(&noise(place, MIB as usize), place * (80 << 30))
    })?;
    volume.sync_all()?;
    drop(volume);
    let served = Served::pool(rig, pool.path())?;
    served.milliseconds(rig, "snapshot create p/a@base");

    let [from, to] = ["a@base", "copy"].map(|name| pool.path().join(name));
    let mut copy = |_: &Rig| {
        let took = milliseconds(Command::new("cp").arg("--reflink=auto").args([&from, &to]));
        Ok(fs::remove_file(&to).map(|()| took)?)
    };
    for (what, make, remove) in [
        ("snapshot", "snapshot create p/a@s", "snapshot remove p/a@s"),
        ("clone", "volume create p/b --from p/a@base", "volume remove p/b"),
    ] {
        let mut ours =
            |rig: &Rig| Ok([make, remove].map(|words| served.milliseconds(rig, words))[0]);
        rig.compare(
            &format!("pool {what} of 10 TiB that holds 128 MiB"),
            "ms",
            &mut ours,
            ("cp --reflink=auto", &mut copy),
        )?;
    }
    Ok(())
}

/// A disk of 4 GiB with 1 GiB of data, half of which can be packed.
fn image(folder: &Path, name: &str, flags: &[&str]) -> Result<PathBuf> {
    require("qemu-img")?;
    let (raw, image) = (folder.join("raw"), folder.join(name));
    if !image.exists() {
        let file = File::create(&raw)?;
        file.set_len(4 << 30)?;
        for piece in 0..1024 {
            let mask = if piece % 2 == 0 { 0xFF } else { 0x03 };
            let data =
                Vec::from_iter(noise(piece, MIB as usize).into_iter().map(|byte| byte & mask));
            file.write_all_at(&data, (piece / 16 * 64 + piece % 16) * MIB)?;
        }
        let converted = Command::new("qemu-img")
            .args(["convert", "-O", "qcow2"])
            .args(flags)
            .args([&raw, &image])
            .status()?;
        ensure!(converted.success(), Missing("qemu-img cannot make the image".into()));
        fs::remove_file(raw)?;
        File::open(&image)?.sync_all()?;
    }
    Ok(image)
}

/// Only with `-t writeback` does `qemu-img` put its result on the disk before it ends, as an import does.
fn imports(rig: &mut Rig, folder: &Path) -> Result<()> {
    let (images, pool) = (tempdir_in(folder)?, tempdir_in(folder)?);
    let (served, copy) = (Served::pool(rig, pool.path())?, pool.path().join("copy"));
    for (kind, flags) in [("plain", &[][..]), ("compressed", &["-c"])] {
        for (peer, cache) in [
            ("qemu-img convert -t writeback", "writeback"),
            ("qemu-img convert, unflushed", "unsafe"),
        ] {
            let mut ours = |rig: &Rig| {
                let create = format!(
                    "volume create p/a --from {}",
                    plain(&image(images.path(), kind, flags)?)?
                );
                Ok([&create, "volume remove p/a"].map(|words| served.milliseconds(rig, words))[0])
            };
            let mut theirs = |_: &Rig| {
                let mut convert = Command::new("qemu-img");
                convert
                    .args(["convert", "-O", "raw", "-t", cache])
                    .args([&image(images.path(), kind, flags)?, &copy]);
                let took = milliseconds(&mut convert);
                Ok(fs::remove_file(&copy).map(|()| took)?)
            };
            rig.compare(
                &format!("pool import of a {kind} qcow2"),
                "ms",
                &mut ours,
                (peer, &mut theirs),
            )?;
        }
    }
    Ok(())
}

/// Both sides use the same file.
fn rates(rig: &mut Rig, folder: &Path) -> Result<()> {
    let pool = tempdir_in(folder)?;
    let path = pool.path().join("a");
    random_file(pool.path(), file::CAPACITY)?.persist(&path)?;
    for kind in Kind::BOTH {
        let load = Load { kind, depth: file::DEPTH, bytes: BLOCK_BYTES, capacity: file::CAPACITY };
        let iops = |rig: &Rig, storage: String, volume: &str| {
            let served =
                Served::start(rig, &format!("{storage} {}", cpu_flag(true, rig.target_cpu)));
            let flags = format!(
                "{} {volume} --output-format json --target {}",
                rig.load(kind, load.depth, true),
                served.address
            );
            figure(
                &Process::spawn(&mut rig.programs.command("initiator_comch", &flags))
                    .wait()
                    .exited(0)
                    .json(),
                "/iops",
            )
        };
        rig.compare_rates(
            "pool",
            load,
            |rig| iops(rig, format!("--pool p={}", plain(pool.path())?), "--volume p/a"),
            ("a configured volume", |rig| {
                iops(rig, format!("--backing-file {}", plain(&path)?), "")
            }),
        )?;
    }
    Ok(())
}
