//! The vhost-user-blk export, against SPDK's and QEMU's, and against zcstore's own initiator.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use tempfile::TempDir;
use vhost::vhost_user::VhostUserFrontend;
use zcstore_harness::virtio::{Frontend, Queue, Ram};
use zcstore_harness::{Deployment, Process, Wire};

use super::{file, tcp};
use crate::peers::virtio::{self, Guest};
use crate::peers::{spdk, storage_daemon};
use crate::rig::{Kind, Load, Rig, cpu_flag, random_file};

const LARGE: Load = Load { kind: Kind::Read, depth: 8, bytes: 1 << 20, capacity: file::CAPACITY };

/// If it is pinned, the export runs on the host's core, with the driver and the relay.
pub struct Export {
    process: Process,
    _servers: Deployment,
    pub socket: PathBuf,
    _folder: TempDir,
}

impl Export {
    pub fn start(rig: &Rig, servers: Deployment, pinned: bool) -> Result<Self> {
        let folder = zcstore_harness::tempdir()?;
        let (socket, flags) = (
            folder.path().join("socket"),
            format!(
                "vhost {} --command-channel-name {} --socket",
                cpu_flag(pinned, rig.host_cpu),
                servers.channel
            ),
        );
        let process = Process::spawn(rig.programs.command("zcstore", &flags).arg(&socket));
        process.prints("ready");
        Ok(Self { process, _servers: servers, socket, _folder: folder })
    }

    fn of_memory(rig: &Rig, wire: Wire) -> Result<Self> {
        Self::start(rig, rig.deploy(wire, tcp::READ.capacity, true), true)
    }
}

pub fn run(rig: &mut Rig, spdk: Option<&Path>, folder: &Path) -> Result<()> {
    against_other_back_ends(rig, spdk)?;
    for load in [tcp::READ, tcp::WRITE] {
        rig.compare(
            &format!("vhost on tcp {load}"),
            "k IOPS",
            &mut |rig| {
                Ok(virtio::iops(
                    rig,
                    &Export::of_memory(rig, Wire::Tcp)?.socket,
                    load,
                    Guest::default(),
                )? / 1e3)
            },
            ("zcstore's initiator", &mut |rig| Ok(rig.iops(Wire::Tcp, load)? / 1e3)),
        )?;
    }
    scattered_pages(rig, folder)?;
    rig.record("vhost, an idle device", "% of a core", &mut idle_percent)?;
    for wire in [Wire::Shm, Wire::Tcp] {
        rig.record(&format!("vhost on {}, lending 64 GiB", wire.name()), "ms", &mut |rig| {
            lending_ms(rig, wire)
        })?;
    }
    Ok(())
}

fn against_other_back_ends(rig: &mut Rig, spdk: Option<&Path>) -> Result<()> {
    for load in
        [tcp::READ, tcp::WRITE, Load { depth: 1, ..tcp::READ }, Load { depth: 1, ..tcp::WRITE }]
    {
        let guest = Guest { has_huge_pages: spdk::has_huge_pages(load), ..Guest::default() };
        let (measure, unit) = match load.depth {
            1 => (format!("vhost on shm {load}, mean latency"), "us"),
            _ => (format!("vhost on shm {load}"), "k IOPS"),
        };
        let figure = |rig: &Rig, socket: &Path| {
            virtio::iops(rig, socket, load, guest)
                .map(|it| if load.depth == 1 { 1e6 / it } else { it / 1e3 })
        };
        let ours = &mut |rig: &Rig| figure(rig, &Export::of_memory(rig, Wire::Shm)?.socket);
        rig.compare(
            &measure,
            unit,
            ours,
            ("SPDK vhost", &mut |rig| {
                let folder = zcstore_harness::tempdir()?;
                let (_server, socket) = spdk::serve_vhost(rig, spdk, folder.path(), load)?;
                figure(rig, &socket)
            }),
        )?;
        rig.compare(
            &measure,
            unit,
            ours,
            ("qemu-storage-daemon", &mut |rig| {
                let folder = zcstore_harness::tempdir()?;
                let socket = folder.path().join("socket");
                let _server = storage_daemon::serve_memory(rig, &socket, load.capacity)?;
                figure(rig, &socket)
            }),
        )?;
    }
    Ok(())
}

fn scattered_pages(rig: &mut Rig, folder: &Path) -> Result<()> {
    let measure = |kind| format!("vhost on a file, {}, scattered pages", Load { kind, ..LARGE });
    if !Kind::BOTH.iter().any(|&kind| rig.wants(&measure(kind))) {
        return Ok(());
    }
    let image = random_file(folder, LARGE.capacity)?;
    let path = file::plain(image.path())?;
    for kind in Kind::BOTH {
        let rate = |rig: &Rig, is_scattered| {
            let export = Export::start(rig, file::deploy(rig, path, true)?, true)?;
            virtio::iops(
                rig,
                &export.socket,
                Load { kind, ..LARGE },
                Guest { is_scattered, ..Guest::default() },
            )
        };
        rig.compare(
            &measure(kind),
            "MiB/s",
            &mut |rig| rate(rig, true),
            ("contiguous buffers", &mut |rig| rate(rig, false)),
        )?;
    }
    Ok(())
}

/// The export's own use, with a guest on small pages that has a queue running.
fn idle_percent(rig: &Rig) -> Result<f64> {
    let (export, ram) = (Export::of_memory(rig, Wire::Shm)?, Ram::new(0, 2 * Queue::BYTES));
    let (mut frontend, mut queue) =
        (Frontend::connect(&export.socket, &[]), Queue::new(&ram, 0, 128));
    frontend.set_memory(&[&ram]);
    frontend.start(0, &mut queue);
    queue.run(virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN, 0, &[(Queue::BYTES, 4096)]);
    let (start, before) = (Instant::now(), export.process.cpu_seconds());
    std::thread::sleep(5 * rig.duration);
    Ok(100.0 * (export.process.cpu_seconds() - before) / start.elapsed().as_secs_f64())
}

fn lending_ms(rig: &Rig, wire: Wire) -> Result<f64> {
    let (export, ram) = (Export::of_memory(rig, wire)?, Ram::new(0, 64 << 30));
    let (mut frontend, start) = (Frontend::connect(&export.socket, &[]), Instant::now());
    frontend.socket.add_mem_region(&ram.description())?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}
