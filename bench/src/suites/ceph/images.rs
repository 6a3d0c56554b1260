//! The images that the measures use.

use anyhow::Result;
use zcstore_local_ceph::Cluster;

/// Each kind of pool, and what `rbd create` needs for it.
pub const POOLS: [(&str, &str); 2] = [("3 copies", ""), ("erasure code 2+1", "--data-pool ec")];

pub fn target_flags(cluster: &Cluster, image: &str) -> String {
    format!("--rbd rbd/{image} --ceph-conf {}", cluster.configuration().display())
}

/// Returns its name.
pub fn create_image(cluster: &Cluster, bytes: usize, flags: &str) -> Result<String> {
    let image = format!("{:x}", fastrand::u64(..));
    cluster.rbd(&format!("create --size {} {flags} rbd/{image}", bytes >> 20))?;
    Ok(image)
}

/// The same with data everywhere, so that no read is of a hole.
pub fn full_image(cluster: &Cluster, bytes: usize) -> Result<String> {
    let image = create_image(cluster, bytes, "")?;
    cluster.rbd(&format!("bench --io-type write --io-size 1M --io-total {bytes} rbd/{image}"))?;
    Ok(image)
}
