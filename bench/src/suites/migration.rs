//! What a disk adds to a live migration on `tcp`: a pause, and the cost of logging.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use vhost::VhostBackend;
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_OUT;
use zcstore_harness::Wire;
use zcstore_harness::virtio::{Frontend, Interrupts, Queue, Ram};

use super::file;
use crate::load::{Load, READ};
use crate::peers::nbdkit;
use crate::peers::storage_daemon::{self, StorageDaemon};
use crate::peers::virtio::{self, Guest};
use crate::rig::{Rig, random_file};
use crate::servers::{Export, Servers, Setup};

const MIGRATABLE: &str = "vhost --migratable";
const SETUP: Setup = Setup::direct(Wire::Tcp);
const MOVES: usize = 20;
const QUEUE_SIZE: u16 = 128;

pub fn run(rig: &mut Rig, folder: &Path) -> Result<()> {
    for (kind, is_file) in [("memory", false), ("a file", true)] {
        let mut ours = |rig: &Rig| {
            // This process is the guest, so an earlier run's file stays claimed for it.
            let image = is_file.then(|| random_file(folder, READ.capacity)).transpose()?;
            let volume = &match &image {
                Some(image) => format!("--backing-file {}", file::plain(image.path())?),
                None => "--memory 256M".into(),
            };
            let first =
                Export::start(rig, MIGRATABLE, Servers::direct(rig, Wire::Tcp, volume, false))?;
            pause_ms([&first.socket, &first.beside(rig, MIGRATABLE)?.socket])
        };
        let mut theirs = |_: &Rig| {
            let (_nbdkit, port) = nbdkit::serve_tcp(READ.capacity)?;
            let start = || StorageDaemon::vhost(&storage_daemon::nbd(port));
            pause_ms([&start()?.socket, &start()?.socket])
        };
        let measure = format!("migration on {kind}, the disk's pause");
        rig.compare(&measure, "ms", &mut ours, ("qemu-storage-daemon on NBD", &mut theirs))?;
    }
    for load in [READ, Load { bytes: 128 << 10, ..READ }] {
        let iops = |rig: &Rig, command, is_logging| {
            let export = Export::start(rig, command, Servers::start(rig, SETUP, load)?)?;
            let guest = Guest { waits_for_interrupts: true, is_logging, ..Guest::default() };
            virtio::iops(rig, &export.socket, load, guest)
        };
        for (subject, is_logging) in
            [("migration, logging on,", true), ("migration, logging off,", false)]
        {
            let plain = ("an export without --migratable", |rig: &Rig| iops(rig, "vhost", false));
            rig.compare_rates(subject, load, |rig| iops(rig, MIGRATABLE, is_logging), plain)?;
        }
    }
    Ok(())
}

/// The mean time from asking one back end to stop until the other has answered a write. QEMU's own
/// share of the downtime is the same for every back end.
fn pause_ms(sockets: [&Path; 2]) -> Result<f64> {
    let ram = Ram::new(0, 1 << 30);
    let (mut queue, mut source, mut total) =
        (Queue::new(&ram, 0, QUEUE_SIZE), None::<Frontend>, 0.0);
    let interrupts = Interrupts::of(&queue);
    for socket in sockets.iter().cycle().take(MOVES + 1) {
        let mut destination = Frontend::connect(socket, &[]);
        // As during the copy, the exports come to rest.
        std::thread::sleep(std::time::Duration::from_millis(50));
        let start = Instant::now();
        source.as_ref().map(|source| source.socket.get_vring_base(0)).transpose()?;
        if destination.tracks_requests {
            let inflight = destination.new_inflight(1, QUEUE_SIZE);
            destination.set_inflight(&inflight);
        }
        destination.set_memory(&[&ram]);
        destination.start(0, &mut queue);
        queue.submit(VIRTIO_BLK_T_OUT, 0, &[(Queue::BYTES, 4096)]);
        queue.want_interrupt(true);
        queue.publish();
        while !queue.has_answer() {
            interrupts.wait();
        }
        ensure!(queue.wait().status == 0, "a write has failed");
        total += source.replace(destination).map_or(0.0, |_| start.elapsed().as_secs_f64());
    }
    Ok(total * 1e3 / MOVES as f64)
}
