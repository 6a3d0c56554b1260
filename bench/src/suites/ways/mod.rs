//! Every way to a volume on every kind of storage, with default flags, at sizes that nothing was tuned
//! to. Each peer serves the same storage, and only SPDK's programs are pinned.

mod commands;
mod storage;

use std::path::Path;

use anyhow::Result;
use zcstore_cli::units::format_size;
use zcstore_client::{Access, Disk, DiskFile, DiskOptions};
use zcstore_harness::{client_options, noise};

use self::storage::{CAPACITY, Storage};
use crate::load::{Kind, Load};
use crate::peers::spdk::nvmf::{self, Fabric};
use crate::peers::storage_daemon::{self, StorageDaemon};
use crate::peers::virtio::{self, Guest};
use crate::peers::{Missing, fio, rate};
use crate::report::{Cell, Row, Samples};
use crate::rig::Rig;
use crate::servers::{Export, NvmeTarget};

const SIZES: [usize; 2] = [12 << 10, 192 << 10];

/// Starts its servers, and gives the IOPS of each load.
type Side = fn(&Rig, &Storage, &[Load]) -> Result<Vec<f64>>;

struct Way {
    name: &'static str,
    depths: &'static [usize],
    ours: Side,
    peer: (&'static str, Side),
}

const WAYS: [Way; 4] = [
    Way { name: "vhost", depths: &[1, 64], ours: vhost, peer: (storage_daemon::NAME, qemu_vhost) },
    Way { name: "nbd", depths: &[1, 64], ours: nbd, peer: (storage_daemon::NAME, qemu_nbd) },
    Way { name: "DiskFile", depths: &[1], ours: disk_file, peer: (storage_daemon::NAME, qemu_nbd) },
    Way { name: "nvme-tcp", depths: &[1, 64], ours: nvme, peer: ("SPDK", spdk) },
];

pub fn run(rig: &mut Rig, folder: &Path) -> Result<()> {
    for make in Storage::ALL {
        let storage = match make(folder) {
            Err(error) if error.is::<Missing>() => {
                rig.add(Row::missing("ways", "", Samples::default(), "A storage", error));
                continue;
            }
            storage => storage?,
        };
        WAYS.iter().try_for_each(|way| compare(rig, &storage, way))?;
        commands::copies(rig, &storage, folder)?;
        commands::volumes(rig, &storage)?;
    }
    Ok(())
}

fn compare(rig: &mut Rig, storage: &Storage, way: &Way) -> Result<()> {
    let (subject, (peer, theirs)) = (format!("{} on {}", way.name, storage.name), way.peer);
    let measure = |load: &Load| format!("{subject}, {load}");
    let shapes =
        SIZES.iter().flat_map(|&bytes| way.depths.iter().map(move |&depth| (bytes, depth)));
    let loads = Kind::BOTH.iter().flat_map(|&kind| {
        shapes.clone().map(move |(bytes, depth)| Load { kind, depth, bytes, capacity: CAPACITY })
    });
    let loads = Vec::from_iter(loads.filter(|load| rig.wants(&measure(load))));
    if loads.is_empty() {
        return Ok(());
    }
    eprintln!("{subject}, against {peer}");
    let round = |_| Ok([theirs(rig, storage, &loads)?, (way.ours)(rig, storage, &loads)?]);
    let rounds: Vec<_> = match (0..rig.rounds).map(round).collect::<Result<_>>() {
        Err(error) if error.is::<Missing>() => {
            rig.add(Row::missing(&subject, "IOPS", Samples::default(), peer, error));
            return Ok(());
        }
        rounds => rounds?,
    };
    for (index, load) in loads.iter().enumerate() {
        let [theirs, ours] =
            [0, 1].map(|side| Samples(rounds.iter().map(|round| round[side][index]).collect()));
        rig.add(Row::new(&measure(load), "IOPS", ours, Some((peer, theirs))).in_grid(Cell {
            grid: "Rate to the peer's",
            line: format!("{subject}, {}", load.kind.name()),
            column: format!("{}, depth {}", format_size(load.bytes as u64), load.depth),
        }));
    }
    Ok(())
}

fn vhost(rig: &Rig, storage: &Storage, loads: &[Load]) -> Result<Vec<f64>> {
    drive(rig, &Export::start(rig, "vhost", storage.serve(rig)?)?.socket, loads)
}

fn qemu_vhost(rig: &Rig, storage: &Storage, loads: &[Load]) -> Result<Vec<f64>> {
    drive(rig, &StorageDaemon::vhost(&storage.blockdev)?.socket, loads)
}

fn drive(rig: &Rig, socket: &Path, loads: &[Load]) -> Result<Vec<f64>> {
    let guest = Guest { waits_for_interrupts: true, is_unpinned: true, ..Guest::default() };
    loads.iter().map(|&load| virtio::iops(rig, socket, load, guest)).collect()
}

fn nbd(rig: &Rig, storage: &Storage, loads: &[Load]) -> Result<Vec<f64>> {
    let export = Export::start(rig, "nbd", storage.serve(rig)?)?;
    loads.iter().map(|&load| fio::nbd_iops(rig, &export.socket, load)).collect()
}

fn qemu_nbd(rig: &Rig, storage: &Storage, loads: &[Load]) -> Result<Vec<f64>> {
    let daemon = StorageDaemon::nbd(&storage.blockdev)?;
    loads.iter().map(|&load| fio::nbd_iops(rig, &daemon.socket, load)).collect()
}

fn disk_file(rig: &Rig, storage: &Storage, loads: &[Load]) -> Result<Vec<f64>> {
    let (servers, mut options) = (storage.serve(rig)?, DiskOptions::default());
    options.connection = client_options(&servers.place);
    options.connection.access = Access::Exclusive;
    let mut file = DiskFile::new(&Disk::open(&options)?)?;
    let iops = |load: &Load| {
        let mut data = noise(1, load.bytes);
        rate(rig, || {
            let offset = (fastrand::usize(..load.capacity / load.bytes) * load.bytes) as u64;
            match load.kind {
                Kind::Read => file.read_at(&mut data, offset)?,
                Kind::Write => file.write_at(&data, offset)?,
            }
            Ok(1)
        })
    };
    loads.iter().map(iops).collect()
}

fn nvme(rig: &Rig, storage: &Storage, loads: &[Load]) -> Result<Vec<f64>> {
    let target = NvmeTarget::start(rig, Fabric::Tcp, &storage.target_flags)?;
    loads.iter().map(|&load| Ok(target.measure(rig, load)?.iops)).collect()
}

fn spdk(rig: &Rig, storage: &Storage, loads: &[Load]) -> Result<Vec<f64>> {
    let iops = |&load: &Load| Ok(nvmf::on_bdev(rig, load, storage.bdev.clone())?.iops);
    loads.iter().map(iops).collect()
}
