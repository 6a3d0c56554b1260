//! How long administration takes, and how long it holds anything up.

use std::fmt::Write;
use std::fs::{self, File};
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use rustix::process::Signal;
use zcstore_harness::{Deployment, Ended, FREE_PORT, Process, Wire};

use crate::report::{Row, Samples};
use crate::rig::{Rig, figure, random_file};

const VOLUMES: usize = 1000;
const SNAPSHOT_BYTES: usize = 1 << 30;

pub fn run(rig: &mut Rig, folder: &Path) -> Result<()> {
    reload(rig, folder)?;
    snapshot(rig, folder)
}

fn admin(socket: &Path, command: &str) -> Ended {
    let flags = format!("admin --output-format json --socket {} {command}", socket.display());
    Process::start("zcstore", flags.split_whitespace()).wait().exited(0)
}

/// Each volume is a file with a tenant of its own. The time is that of the whole command.
fn reload(rig: &mut Rig, folder: &Path) -> Result<()> {
    let (files, sockets) = (zcstore_harness::tempdir_in(folder)?, zcstore_harness::tempdir()?);
    let (path, socket) = (files.path().join("config.toml"), sockets.path().join("admin"));
    let configure = |first_mib: usize| -> Result<()> {
        let mut config = String::new();
        for index in 0..VOLUMES {
            let mib = if index == 0 { first_mib } else { 1 };
            writeln!(
                config,
                "[[volume]]\nname = 'v{index}'\nfile = '{index}.img'\ncapacity = '{mib}MiB'"
            )?;
            writeln!(config, "[[tenant]]\nname = 't{index}'\nvolumes = ['v{index}']")?;
        }
        config += "[[calibration]]\nvolume = 'v0'\nread = { request_ns = 1000, kib_ns = 100 }\n\
                   write = { request_ns = 2000, kib_ns = 200 }\n\
                   curve = [{ window_us = 220, p95_latency_us = 400, load_percent = 100 }]\n";
        Ok(fs::write(&path, config)?)
    };
    let flags = format!(
        "{FREE_PORT} -l warn --config {} --admin-socket {}",
        path.display(),
        socket.display()
    );
    let measure = format!("reload of {VOLUMES} volumes that grows one");
    rig.tabulate([(measure, "ms", Some("starting the target"))], |_| {
        let mib = fs::metadata(files.path().join("0.img")).map_or(1, |it| it.len() as usize >> 20);
        configure(mib)?;
        if mib == 1 {
            // This creates the files.
            drop(Deployment::start_target(&flags));
        }
        let start = Instant::now();
        let _target = Deployment::start_target(&flags);
        let started = start.elapsed();
        configure(mib + 1)?;
        let start = Instant::now();
        let changes = admin(&socket, "reload").json()["changes"].as_array().map(Vec::len);
        ensure!(changes == Some(1), "the reload made {changes:?} changes");
        Ok([(start.elapsed().as_secs_f64() * 1e3, started.as_secs_f64() * 1e3)])
    })
}

/// The volume keeps its snapshots, so that the random writes leave it in more extents each round.
fn snapshot(rig: &mut Rig, folder: &Path) -> Result<()> {
    let peer = Some("a bare reflink");
    let rows = ["writes held by a snapshot of 1 GiB", "longest write around that snapshot"]
        .map(|it| (it.to_owned(), "ms", peer));
    if !rig.wants("snapshot") {
        return Ok(());
    }
    let (files, sockets) = (zcstore_harness::tempdir_in(folder)?, zcstore_harness::tempdir()?);
    let (image, socket) =
        (random_file(files.path(), SNAPSHOT_BYTES)?, sockets.path().join("admin"));
    let bare_reflink = || -> std::io::Result<f64> {
        let (copy, original, start) =
            (tempfile::tempfile_in(&files)?, File::open(&image)?, Instant::now());
        rustix::fs::ioctl_ficlone(&copy, original)?;
        let ms = start.elapsed().as_secs_f64() * 1e3;
        // Freeing the copy later would disturb the next figure.
        copy.set_len(0).and_then(|()| copy.sync_all()).map(|()| ms)
    };
    if bare_reflink().is_err() {
        let why = "--folder is not on a file system with reflinks, such as XFS";
        rig.add(Row::missing(&rows[0].0, "ms", Samples::default(), "a snapshot", why));
        return Ok(());
    }
    let flags = format!(
        "--backing-file {} --admin-socket {} --cpu {}",
        image.path().display(),
        socket.display(),
        rig.target_cpu
    );
    let servers = Deployment::with_flags(Wire::Shm, &flags, &format!("--cpu {}", rig.host_cpu));
    rig.tabulate(rows, |rig| {
        let flags =
            "--operation write --allow-overwrite --pattern random --queue-depth 32 --duration 1h";
        let mut load =
            servers.initiator(&format!("{flags} --output-format json --cpu {}", rig.host_cpu));
        std::thread::sleep(rig.duration);
        let made = admin(&socket, &format!("snapshot default {}.img", load.id())).json();
        load.signal(Signal::INT);
        let (longest, bare) =
            (figure(&load.wait().json(), "/latency_ns/max")? / 1e6, bare_reflink()?);
        Ok([(figure(&made, "/held_seconds")? * 1e3, bare), (longest, bare)])
    })
}
