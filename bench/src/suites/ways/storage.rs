//! One volume full of data, as each server names it.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;
use tempfile::NamedTempFile;
use zcstore_harness::Process;
use zcstore_local_ceph::Cluster;

use crate::load::{Load, READ};
use crate::peers::spdk::{self, nvmf};
use crate::peers::storage_daemon;
use crate::rig::{Rig, random_file};
use crate::servers::Servers;
use crate::suites::ceph::{self, images};
use crate::suites::file::plain;

pub const CAPACITY: usize = 384 << 20;

pub struct Storage {
    pub name: &'static str,
    pub target_flags: String,
    /// For qemu-storage-daemon, and for SPDK.
    pub blockdev: String,
    pub bdev: Value,
    pub backing: Backing,
}

pub enum Backing {
    /// The file is QEMU's disk, and what a target's fresh volume is filled with.
    Memory(NamedTempFile),
    File(#[expect(dead_code, reason = "dropping it removes the file")] NamedTempFile),
    Ceph(Box<ceph::LocalCluster>),
}

impl Storage {
    pub const ALL: [fn(&Path) -> Result<Self>; 3] = [Self::memory, Self::file, Self::ceph];

    fn memory(_: &Path) -> Result<Self> {
        let file = random_file(Path::new("/dev/shm"), CAPACITY)?;
        Ok(Self {
            name: "memory",
            target_flags: format!("--memory {CAPACITY}"),
            blockdev: storage_daemon::file(file.path(), false),
            bdev: spdk::malloc_bdev(&Load { capacity: CAPACITY, ..READ }),
            backing: Backing::Memory(file),
        })
    }

    fn file(folder: &Path) -> Result<Self> {
        let file = random_file(folder, CAPACITY)?;
        Ok(Self {
            name: "a file",
            target_flags: format!("--backing-file {}", plain(file.path())?),
            blockdev: storage_daemon::file(file.path(), true),
            bdev: spdk::aio_bdev(file.path()),
            backing: Backing::File(file),
        })
    }

    fn ceph(folder: &Path) -> Result<Self> {
        let local = ceph::LocalCluster::start(folder)?;
        let image = images::full_image(&local.cluster, CAPACITY)?;
        let configuration = local.cluster.configuration();
        Ok(Self {
            name: "Ceph",
            target_flags: images::target_flags(&local.cluster, &image),
            blockdev: storage_daemon::rbd(&configuration, &image),
            bdev: nvmf::rbd_bdev(&configuration, &image),
            backing: Backing::Ceph(local.into()),
        })
    }

    pub fn cluster(&self) -> Option<&Cluster> {
        if let Backing::Ceph(local) = &self.backing { Some(&local.cluster) } else { None }
    }

    pub fn serve(&self, rig: &Rig) -> Result<Servers> {
        let servers = Servers::by_default(rig, &self.target_flags);
        if let Backing::Memory(file) = &self.backing {
            Process::spawn(servers.client(rig, "zcstore", "put").arg(file.path())).wait().exited(0);
        }
        Ok(servers)
    }
}
