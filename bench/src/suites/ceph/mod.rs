//! Volumes on a throw-away Ceph cluster, which shares the cores with everything else.

mod faults;
mod images;
mod throughput;

use std::path::Path;

use anyhow::Result;
use zcstore_local_ceph::Cluster;

use crate::peers::require;
use crate::report::{Row, Samples};
use crate::rig::Rig;

pub fn run(rig: &mut Rig, folder: &Path) -> Result<()> {
    if let Err(error) = require("ceph-osd") {
        rig.rows.push(Row::missing("rbd", "", Samples::default(), "Ceph", error));
        return Ok(());
    }
    let folder = tempfile::Builder::new().prefix("zcstore-bench-").tempdir_in(folder)?;
    // The peers then have no cache either.
    let mut cluster = Cluster::start(folder.path(), "127.0.0.1", "rbd_cache = false")?;
    throughput::run(rig, &cluster)?;
    faults::failovers(rig, &cluster)?;
    faults::rebuilds(rig, &mut cluster)
}
