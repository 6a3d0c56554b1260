//! An image over `tcp`, against fio's `rbd` engine and SPDK's gateway on the same image.

use anyhow::Result;
use zcstore_harness::{Deployment, Wire};
use zcstore_local_ceph::Cluster;

use super::images::{create_image, target_flags};
use crate::load::{BLOCK_BYTES, Kind, Load};
use crate::peers::spdk::nvmf::{self, Fabric};
use crate::peers::{Missing, fio};
use crate::report::{Row, Samples};
use crate::rig::{Rig, Throughput, cores_used};
use crate::servers::{NvmeTarget, Servers};

const CAPACITY: usize = 256 << 20;
/// Request sizes, each with its depth.
const SIZES: [(usize, usize); 2] = [(BLOCK_BYTES, 32), (1 << 20, 8)];

pub fn run(rig: &mut Rig, cluster: &Cluster) -> Result<()> {
    let image = create_image(cluster, CAPACITY, "")?;
    // So that no read is of a hole.
    cluster
        .rbd(&format!("bench --io-type write --io-size 1M --io-total {CAPACITY} rbd/{image}"))?;
    for (bytes, depth) in SIZES {
        for kind in Kind::BOTH {
            let load = Load { kind, depth, bytes, capacity: CAPACITY };
            compare(rig, cluster, &image, load)?;
            compare_gateways(rig, cluster, &image, load)?;
        }
    }
    Ok(())
}

fn compare(rig: &mut Rig, cluster: &Cluster, image: &str, load: Load) -> Result<()> {
    let measure = format!("rbd {load}");
    if !rig.wants(&measure) {
        return Ok(());
    }
    eprintln!("{measure}");
    let (mut ours, mut fios, mut spdks) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..rig.rounds {
        ours.push(zcstore(rig, cluster, image, load)?);
        fios.push(fio(rig, cluster, image, load));
        spdks.push(nvmf::on_rbd(rig, load, &cluster.configuration(), image));
    }
    let rates = |runs: &[Throughput]| Samples(runs.iter().map(|it| it.iops).collect());
    let costs = |runs: &[Throughput]| {
        Samples(runs.iter().map(Throughput::microseconds_a_request).collect())
    };
    let (gateway, cost) =
        (nvmf::name(Fabric::Tcp, load), format!("{measure}, the gateway's processor time"));
    let spdks: Result<Vec<_>> = spdks.into_iter().collect();
    let spdk_costs = spdks.as_deref().ok().map(|it| (&*gateway, costs(it)));
    rig.rows.push(row(
        &measure,
        rates(&ours),
        "fio's rbd engine",
        fios.into_iter().collect::<Result<_>>().map(Samples),
    )?);
    rig.rows.push(row(&measure, rates(&ours), &gateway, spdks.map(|it| rates(&it)))?);
    rig.rows.push(Row::new(&cost, "us a request", costs(&ours), spdk_costs));
    Ok(())
}

/// Both as NVMe/TCP targets, under the same initiator.
fn compare_gateways(rig: &mut Rig, cluster: &Cluster, image: &str, load: Load) -> Result<()> {
    let ours = &mut |rig: &Rig| {
        let mut target = NvmeTarget::start(rig, Fabric::Tcp, &target_flags(cluster, image))?;
        let throughput = target.measure(rig, load);
        target.process.stop();
        Ok(throughput?.iops)
    };
    let peer = &mut |rig: &Rig| Ok(nvmf::on_rbd(rig, load, &cluster.configuration(), image)?.iops);
    rig.compare(
        &format!("nvme-tcp on rbd, {load}"),
        "IOPS",
        ours,
        (&nvmf::name(Fabric::Tcp, load), peer),
    )
}

fn row(measure: &str, ours: Samples, peer: &str, theirs: Result<Samples>) -> Result<Row> {
    match theirs {
        Err(error) if error.is::<Missing>() => Ok(Row::missing(measure, "IOPS", ours, peer, error)),
        theirs => Ok(Row::new(measure, "IOPS", ours, Some((peer, theirs?)))),
    }
}

/// Nothing is pinned, since the OSDs need most of both cores.
fn zcstore(rig: &Rig, cluster: &Cluster, image: &str, load: Load) -> Result<Throughput> {
    let servers = Deployment::with_flags(Wire::Tcp, &target_flags(cluster, image), "");
    let mut servers = Servers::relayed(servers, false);
    let (iops, cores) = cores_used(&servers.target, || servers.iops(rig, load));
    servers.target.stop();
    Ok(Throughput { iops: iops?, cores })
}

fn fio(rig: &Rig, cluster: &Cluster, image: &str, load: Load) -> Result<f64> {
    let flags = ["--pool=rbd".into(), format!("--rbdname={image}"), format!("--bs={}", load.bytes)];
    fio::run_with(
        rig,
        "rbd",
        &flags,
        load.kind,
        load.depth,
        &[("CEPH_CONF", &cluster.configuration())],
    )?
    .iops()
}
