//! A VM's disk across TCP, as a user would compare it. The driver waits for interrupts, as a guest
//! does, and shares the host's core with the vhost server. The storage server has the other core.

use anyhow::Result;
use zcstore_harness::Wire;

use crate::load::{Load, READ, WRITE};
use crate::peers::spdk::{self, vhost::Vhost};
use crate::peers::storage_daemon::{self, StorageDaemon};
use crate::peers::virtio::{self, Guest};
use crate::peers::{nbdkit, on_cpu_if};
use crate::rig::Rig;
use crate::servers::{Export, Setup};

const DIRECT: Setup = Setup::direct(Wire::Tcp);

/// Few users pin anything, so here the driver runs where Linux puts it, as a virtual CPU does. That
/// holds for every side. SPDK's own threads stay pinned, since SPDK cannot run any other way.
const UNPINNED: Setup = Setup { is_pinned: false, ..DIRECT };

/// Its name, and a run that gives its IOPS.
type Peer = (&'static str, fn(&Rig, Setup, Load) -> Result<f64>);

const SPDK: Peer = ("SPDK vhost on NVMe/TCP", spdk);
const QEMU: Peer = ("qemu-storage-daemon on NBD", storage_daemon);

pub fn run(rig: &mut Rig) -> Result<()> {
    let cases: [(Setup, usize, &[Peer]); 5] = [
        (DIRECT, 64, &[SPDK, QEMU]),
        (DIRECT, 1, &[SPDK, QEMU]),
        (UNPINNED, 64, &[SPDK, QEMU]),
        (Setup::relayed(Wire::Tcp), 64, &[SPDK]),
        (Setup { is_encrypted: true, ..DIRECT }, 64, &[SPDK]),
    ];
    for (setup, depth, peers) in cases {
        for (name, peer) in peers {
            for load in [READ, WRITE].map(|load| load.at_depth(depth)) {
                rig.compare_rates(
                    &format!("vm {}", setup.name()),
                    load,
                    |rig| zcstore(rig, setup, load),
                    (name, |rig| peer(rig, setup, load)),
                )?;
            }
        }
    }
    Ok(())
}

/// Every side gets huge pages if there are any, since SPDK needs them.
fn guest(setup: Setup, load: Load) -> Guest {
    Guest {
        has_huge_pages: spdk::has_huge_pages(&load),
        waits_for_interrupts: true,
        is_unpinned: !setup.is_pinned,
        ..Guest::default()
    }
}

fn zcstore(rig: &Rig, setup: Setup, load: Load) -> Result<f64> {
    virtio::iops(rig, &Export::vhost(rig, setup, load)?.socket, load, guest(setup, load))
}

fn spdk(rig: &Rig, setup: Setup, load: Load) -> Result<f64> {
    let vhost = Vhost::remote(rig, load)?;
    virtio::iops(rig, &vhost.socket(), load, guest(setup, load))
}

fn storage_daemon(rig: &Rig, setup: Setup, load: Load) -> Result<f64> {
    let (_nbdkit, port) =
        on_cpu_if(setup.is_pinned, rig.target_cpu, || nbdkit::serve_tcp(load.capacity))?;
    let daemon = on_cpu_if(setup.is_pinned, rig.host_cpu, || {
        StorageDaemon::vhost(&storage_daemon::nbd(port))
    })?;
    virtio::iops(rig, &daemon.socket, load, guest(setup, load))
}
