//! A failover with both zcstore's fabric and Ceph's cluster network on Soft-RoCE.

use std::time::Duration;

use rustix::process::Signal;
use zcstore_client::{Access, Disk, DiskOptions};
use zcstore_harness::{Deployment, FREE_PORT, Process, in_guest, is_guest, unique_channel};
use zcstore_local_ceph::Cluster;
use zcstore_validated_load::ValidatedLoad;

/// Small enough for an emulated guest. The last line lets the pool `ec` be made on `memstore`.
const SETTINGS: &str = "\
cluster_addr = 192.0.2.1
ms_cluster_type = async+rdma
ms_async_rdma_polling_us = 0
ms_async_rdma_receive_buffers = 512
ms_async_rdma_send_buffers = 128
ms_async_rdma_receive_queue_len = 128
osd_heartbeat_grace = 120
osd_objectstore = memstore
mon_debug_no_require_bluestore_for_ec_overwrites = true
";

#[test]
#[ignore = "needs a large guest: tests/scripts/ceph-rdma"]
fn a_load_survives_a_killed_and_a_frozen_target() {
    assert!(is_guest(), "run this with tests/scripts/ceph-rdma");
    let device = zcstore_verbs::inventory::Inventory::default().find(None).unwrap();
    let gid = device.ports[0].gids.iter().find(|it| it.ip().is_ipv4()).unwrap();
    let port = format!("/sys/class/infiniband/{}/ports/1", device.name);
    let local = std::fs::read_to_string(format!("{port}/gids/{}", gid.index)).unwrap();
    let settings = format!(
        "{SETTINGS}ms_async_rdma_device_name = {}\nms_async_rdma_gid_idx = {}\nms_async_rdma_local_gid = {local}",
        device.name, gid.index
    );
    let folder = zcstore_harness::tempdir().unwrap();
    let cluster = Cluster::start(folder.path(), "192.0.2.1", &settings).unwrap();
    cluster.rbd("create --size 1 rbd/disk").unwrap();
    let pairs = in_guest("rdma resource show qp").exited(0).stdout;
    assert!(
        pairs.contains("ceph-osd") || pairs.contains("msgr-worker"),
        "the OSDs have no queue pairs:\n{pairs}"
    );

    let common = "--transport verbs --control-timeout 60s";
    let flags = format!(
        "{FREE_PORT} {common} --rbd rbd/disk --ceph-conf {}",
        cluster.configuration().display()
    );
    let targets = [(); 3].map(|()| Deployment::start_target(&flags));
    let (channel, addresses) =
        (unique_channel(), targets.each_ref().map(|it| format!("--target {}", it.1)).join(" "));
    let relay = Process::start(
        "comch_to_rdma",
        format!("{common} --command-channel-name {channel} {addresses}").split(' '),
    );
    for (target, address) in &targets {
        target.logs("found the image");
        relay.logs(&format!("linked to the target at {address}, transport verbs"));
    }

    let mut options = DiskOptions::default();
    options.connection = Deployment::options(&channel);
    (options.connection.access, options.connection.io_timeout) =
        (Access::Exclusive, Duration::from_secs(20));
    options.reconnect_timeout = Duration::from_secs(240);
    let mut load = ValidatedLoad::start(Disk::open(&options).unwrap(), 1 << 20, 1).unwrap();
    let mut left: Vec<_> = targets.iter().map(|it| &it.0).collect();
    for signal in [Signal::KILL, Signal::STOP] {
        load.checkpoint().unwrap();
        let active = left.iter().position(|it| it.log().contains("opened volume")).unwrap();
        left.remove(active).signal(signal);
        println!("{signal:?}: {:?}", load.checkpoint().unwrap().longest);
    }
    let (content, exported) = (load.finish().unwrap(), folder.path().join("export"));
    left[0].logs("over verbs");
    cluster.rbd(&format!("export rbd/disk {}", exported.display())).unwrap();
    assert!(std::fs::read(exported).unwrap() == content);
}
