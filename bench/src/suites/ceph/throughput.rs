//! An image through a target, against fio's `rbd` engine on the image itself.

use anyhow::Result;
use zcstore_local_ceph::Cluster;

use super::images::{full_image, target_flags};
use crate::load::{BLOCK_BYTES, Kind, Load};
use crate::peers::fio;
use crate::rig::Rig;
use crate::servers::Servers;

const CAPACITY: usize = 256 << 20;
/// Request sizes, each with its depth.
const SIZES: [(usize, usize); 2] = [(BLOCK_BYTES, 32), (1 << 20, 8)];

/// Nothing is pinned, since the OSDs need most of both cores.
pub fn run(rig: &mut Rig, cluster: &Cluster) -> Result<()> {
    let image = full_image(cluster, CAPACITY)?;
    let flags = target_flags(cluster, &image);
    for (bytes, depth) in SIZES {
        for kind in Kind::BOTH {
            let load = Load { kind, depth, bytes, capacity: CAPACITY };
            rig.compare(
                &format!("rbd {load}"),
                "IOPS",
                &mut |rig| Servers::by_default(rig, &flags).iops(rig, load),
                ("fio's rbd engine", &mut |rig| fio(rig, cluster, &image, load)),
            )?;
        }
    }
    Ok(())
}

fn fio(rig: &Rig, cluster: &Cluster, image: &str, load: Load) -> Result<f64> {
    let flags = ["--pool=rbd".into(), format!("--rbdname={image}"), format!("--bs={}", load.bytes)];
    let variables = [("CEPH_CONF", &*cluster.configuration())];
    fio::run_with(rig, "rbd", &flags, load.kind, load.depth, &variables)?.iops()
}
