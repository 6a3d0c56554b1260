//! What the loss of a target or of an OSD costs a validated load, with the default timeouts.

use std::cell::RefCell;
use std::time::Instant;

use anyhow::Result;
use rustix::process::Signal;
use zcstore_client::{Disk, DiskOptions};
use zcstore_harness::nvme::Host;
use zcstore_harness::{Deployment, FREE_PORT, Process, unique_channel};
use zcstore_local_ceph::{Cluster, OSDS};
use zcstore_validated_load::ValidatedLoad;

use super::images::{POOLS, create_image, target_flags};
use crate::peers::spdk::nvmf::Fabric;
use crate::rig::Rig;
use crate::servers::NvmeTarget;

const BYTES: usize = 16 << 20;
/// What an image holds besides the load's blocks, for the cluster to rebuild.
const BALLAST: usize = 256 << 20;

/// A load on a new image with two targets. The first is the active one.
struct Loaded {
    load: ValidatedLoad,
    targets: [Process; 2],
    relay: Process,
}

impl Loaded {
    fn start(cluster: &Cluster, pool: &str) -> Result<Self> {
        let flags =
            format!("{FREE_PORT} {}", target_flags(cluster, &create_image(cluster, BYTES, pool)?));
        let [(first, a), (second, b)] = [(); 2].map(|()| Deployment::start_target(&flags));
        let mut options = DiskOptions::default();
        options.connection.channel = unique_channel();
        let relay = Process::start(
            "comch_to_rdma",
            ["--target", &a, "--target", &b, "--command-channel-name", &options.connection.channel],
        );
        for (target, address) in [(&first, a), (&second, b)] {
            target.logs("found");
            relay.logs(&format!("linked to the target at {address}"));
        }
        let mut load = ValidatedLoad::start(Disk::open(&options)?, BYTES, 1)?;
        first.logs("opened");
        load.checkpoint()?;
        Ok(Self { load, targets: [first, second], relay })
    }

    fn finish(self) -> Result<()> {
        self.load.finish()?;
        drop((self.relay, self.targets));
        Ok(())
    }
}

pub fn failovers(rig: &mut Rig, cluster: &Cluster) -> Result<()> {
    for (name, signal) in
        [("a kill", Signal::KILL), ("a freeze", Signal::STOP), ("a clean stop", Signal::TERM)]
    {
        rig.tabulate([(format!("rbd failover, the pause after {name}"), "s", None)], |_| {
            let mut loaded = Loaded::start(cluster, "")?;
            loaded.targets[0].signal(signal);
            if signal == Signal::TERM {
                loaded.targets[0].wait();
            }
            let pause = loaded.load.checkpoint()?.longest;
            loaded.finish()?;
            Ok([(pause.as_secs_f64(), 0.0)])
        })?;
    }
    rig.tabulate([("nvme-tcp on rbd, the pause after a kill".into(), "s", None)], |rig| {
        let flags = target_flags(cluster, &create_image(cluster, BYTES, "")?);
        let start = || NvmeTarget::start(rig, Fabric::Tcp, &flags);
        let (targets, host, block) = ([start()?, start()?], Host::new("bench"), [1; 4096]);
        let (mut active, mut standby) = (targets[0].connect(&host)?, targets[1].connect(&host)?);
        active.write(0, &block);
        let start = Instant::now();
        targets[0].process.signal(Signal::KILL);
        while active.try_write(0, &block).is_some() {}
        standby.write(0, &block);
        Ok([(start.elapsed().as_secs_f64(), 0.0)])
    })
}

/// The time includes the few seconds that this cluster waits before it gives an OSD up.
pub fn rebuilds(rig: &mut Rig, cluster: &mut Cluster) -> Result<()> {
    // After several kills in a row, this small cluster has been left with groups down for good.
    let (cluster, rounds) = (RefCell::new(cluster), std::mem::replace(&mut rig.rounds, 1));
    for (pool, flags) in POOLS {
        let row = |what, unit, peer| (format!("rbd rebuild, {pool}, {what}"), unit, peer);
        let healthy = Some("the same load before");
        let rows = [
            row("time", "s", None),
            row("mean latency", "ms", healthy),
            row("longest request", "ms", healthy),
        ];
        rig.tabulate(rows, |rig| {
            let mut cluster = cluster.borrow_mut();
            let ballast = create_image(&cluster, BALLAST, flags)?;
            cluster.rbd(&format!(
                "bench --io-type write --io-size 1M --io-total {BALLAST} rbd/{ballast}"
            ))?;
            let mut loaded = Loaded::start(&cluster, flags)?;
            std::thread::sleep(rig.duration);
            let (before, start) = (loaded.load.checkpoint()?, Instant::now());
            cluster.signal("osd.0", Signal::KILL)?;
            cluster.wait_until_clean(OSDS - 1, || true)?;
            let (time, during) = (start.elapsed(), loaded.load.checkpoint()?);
            loaded.finish()?;
            cluster.rbd(&format!("rm rbd/{ballast}"))?;
            cluster.start_daemon("osd.0")?;
            cluster.wait_until_clean(OSDS, || true)?;
            let ms = |time: std::time::Duration| time.as_secs_f64() * 1e3;
            Ok([
                (time.as_secs_f64(), 0.0),
                (ms(during.mean()), ms(before.mean())),
                (ms(during.longest), ms(before.longest)),
            ])
        })?;
    }
    rig.rounds = rounds;
    Ok(())
}
