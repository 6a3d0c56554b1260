//! The vhost-user-blk export on one machine, against SPDK's and QEMU's. The driver polls, and shares
//! the host's core with our export. Our target, or the peer, has the other core.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use vhost::vhost_user::VhostUserFrontend;
use zcstore_harness::Wire;
use zcstore_harness::virtio::{Frontend, Queue, Ram};

use super::file;
use crate::load::{Kind, Load, READ, WRITE};
use crate::peers::on_cpu;
use crate::peers::spdk::{self, vhost::Vhost};
use crate::peers::storage_daemon::{self, StorageDaemon};
use crate::peers::virtio::{self, Guest};
use crate::rig::{Rig, idle_percent, random_file};
use crate::servers::{Export, Setup};

const LARGE: Load = Load { kind: Kind::Read, depth: 8, bytes: 1 << 20, capacity: file::CAPACITY };

pub fn run(rig: &mut Rig, folder: &Path) -> Result<()> {
    for load in [READ, WRITE, READ.at_depth(1), WRITE.at_depth(1)] {
        against_other_back_ends(rig, load)?;
    }
    scattered_pages(rig, folder)?;
    for wire in [Wire::Shm, Wire::Tcp] {
        let (subject, setup) = (format!("vhost on {}", wire.name()), Setup::direct(wire));
        rig.record(&format!("{subject}, an idle device"), "% of a core", &mut |rig| {
            idle(rig, setup)
        })?;
        rig.record(&format!("{subject}, lending 64 GiB"), "ms", &mut |rig| lending_ms(rig, setup))?;
    }
    Ok(())
}

fn against_other_back_ends(rig: &mut Rig, load: Load) -> Result<()> {
    const SUBJECT: &str = "vhost on shm";
    let guest = Guest { has_huge_pages: spdk::has_huge_pages(&load), ..Guest::default() };
    let iops = |rig: &Rig, socket: &Path| virtio::iops(rig, socket, load, guest);
    let ours = |rig: &Rig| iops(rig, &Export::vhost(rig, Setup::direct(Wire::Shm), load)?.socket);
    let spdk = |rig: &Rig| iops(rig, &Vhost::local(rig, load)?.socket());
    let qemu = |rig: &Rig| {
        let file = random_file(Path::new("/dev/shm"), load.capacity)?;
        let start = || StorageDaemon::vhost(&storage_daemon::file(file.path(), false));
        iops(rig, &on_cpu(rig.target_cpu, start)?.socket)
    };
    rig.compare_rates(SUBJECT, load, ours, ("SPDK vhost", spdk))?;
    rig.compare_rates(SUBJECT, load, ours, (storage_daemon::NAME, qemu))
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
            let export = Export::start(rig, "vhost", file::deploy(rig, path, true)?)?;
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
fn idle(rig: &Rig, setup: Setup) -> Result<f64> {
    let (export, ram) = (Export::vhost(rig, setup, READ)?, Ram::new(0, 2 * Queue::BYTES));
    let (mut frontend, mut queue) =
        (Frontend::connect(&export.socket, &[]), Queue::new(&ram, 0, 128));
    frontend.set_memory(&[&ram]);
    frontend.start(0, &mut queue);
    queue.run(virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN, 0, &[(Queue::BYTES, 4096)]);
    Ok(idle_percent(rig, &export.process))
}

fn lending_ms(rig: &Rig, setup: Setup) -> Result<f64> {
    let (export, ram) = (Export::vhost(rig, setup, READ)?, Ram::new(0, 64 << 30));
    let (mut frontend, start) = (Frontend::connect(&export.socket, &[]), Instant::now());
    frontend.socket.add_mem_region(&ram.description())?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}
