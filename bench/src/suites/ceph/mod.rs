//! Volumes on a throw-away Ceph cluster, which shares the cores with everything else.

mod faults;
pub mod images;
mod throughput;

use std::path::Path;

use anyhow::Result;
use tempfile::TempDir;
use zcstore_local_ceph::Cluster;

use crate::peers::{Missing, require};
use crate::report::{Row, Samples};
use crate::rig::Rig;

pub struct LocalCluster {
    pub cluster: Cluster,
    _folder: TempDir,
}

impl LocalCluster {
    pub fn start(folder: &Path) -> Result<Self> {
        require("ceph-osd")?;
        let _folder = tempfile::Builder::new().prefix("zcstore-bench-").tempdir_in(folder)?;
        // The peers then have no cache either.
        let cluster = Cluster::start(_folder.path(), "127.0.0.1", "rbd_cache = false")?;
        Ok(Self { cluster, _folder })
    }
}

pub fn run(rig: &mut Rig, folder: &Path) -> Result<()> {
    let mut local = match LocalCluster::start(folder) {
        Err(error) if error.is::<Missing>() => {
            rig.add(Row::missing("rbd", "", Samples::default(), "Ceph", error));
            return Ok(());
        }
        local => local?,
    };
    throughput::run(rig, &local.cluster)?;
    faults::failovers(rig, &local.cluster)?;
    faults::rebuilds(rig, &mut local.cluster)
}
