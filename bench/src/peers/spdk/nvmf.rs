//! SPDK's NVMe over Fabrics target on a malloc or RBD bdev, and SPDK's own perf tool as its client.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use zcstore_harness::{Process, in_guest, is_guest};

use super::{
    Program, Server, client_mebibytes, has_huge_pages, malloc_bdev, mebibytes, server_mebibytes,
    subsystem,
};
use crate::load::{BLOCK_BYTES, Load, Mix};
use crate::peers::{Missing, free_port};
use crate::rig::{Rig, Throughput, cores_used};

pub(super) const SUBSYSTEM: &str = "nqn.2016-06.io.spdk:peer";

/// Up to this size, a write's data travels with its command. That saves a round trip, but costs a
/// copy, where a longer write is received straight into the volume.
const MOST_IN_CAPSULE: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fabric {
    Tcp,
    Rdma,
}

impl Fabric {
    /// SPDK's name for it, and this machine's address on it.
    fn endpoint(self) -> (&'static str, &'static str) {
        match self {
            Self::Tcp => ("TCP", "127.0.0.1"),
            Self::Rdma => ("RDMA", "192.0.2.1"),
        }
    }
}

/// Its name in results, which owns up to the handicap of small pages.
pub fn name<K>(fabric: Fabric, load: Load<K>) -> String {
    let has_pages = fabric == Fabric::Rdma || has_huge_pages(&load);
    let pages = if has_pages { "" } else { ", no huge pages" };
    format!("SPDK NVMe/{}{pages}", fabric.endpoint().0)
}

/// One run on a fresh target.
pub fn measure(rig: &Rig, fabric: Fabric, load: Load) -> Result<Throughput> {
    Target::start(rig, fabric, load)?.measure(rig, load)
}

/// An image in the pool `rbd`.
pub fn rbd_bdev(configuration: &Path, image: &str) -> Value {
    let volume = json!({
        "name": "volume",
        "pool_name": "rbd",
        "rbd_name": image,
        "block_size": BLOCK_BYTES,
        "cluster_name": "cluster",
    });
    let cluster = json!({ "name": "cluster", "user_id": "admin", "config_file": configuration });
    subsystem("bdev", &[("bdev_rbd_register_cluster", cluster), ("bdev_rbd_create", volume)])
}

/// One run over TCP, on a fresh target with this bdev.
pub fn on_bdev(rig: &Rig, load: Load, bdev: Value) -> Result<Throughput> {
    let mut target = Target::serve(rig, Fabric::Tcp, &load, bdev)?;
    let throughput = target.measure(rig, load);
    // A client of Ceph that is killed holds up the next writer.
    target.server.process.stop();
    throughput
}

/// A running target, on the target's core.
pub struct Target {
    server: Server,
    /// Where it listens, in the fields of SPDK's transport id.
    pub(super) address: Value,
}

impl Target {
    /// On a malloc bdev, tuned for requests of the load's size at up to its depth.
    pub fn start<K>(rig: &Rig, fabric: Fabric, load: Load<K>) -> Result<Self> {
        Self::serve(rig, fabric, &load, malloc_bdev(&load))
    }

    fn serve<K>(rig: &Rig, fabric: Fabric, load: &Load<K>, bdev: Value) -> Result<Self> {
        if fabric == Fabric::Rdma && rig.spdk.is_some() {
            ensure!(is_guest(), Missing("it runs only under bench/in-guest".into()));
            reserve_huge_pages(mebibytes(load));
        }
        let address = free_address(fabric)?;
        let namespace = json!({ "nqn": SUBSYSTEM, "namespace": { "bdev_name": "volume" } });
        let calls = [
            ("nvmf_create_transport", tuning(fabric, load)),
            ("nvmf_create_subsystem", json!({ "nqn": SUBSYSTEM, "allow_any_host": true })),
            ("nvmf_subsystem_add_ns", namespace),
            ("nvmf_subsystem_add_listener", json!({ "nqn": SUBSYSTEM, "listen_address": address })),
        ];
        let program = Program::new(rig, "nvmf_tgt", server_mebibytes(load), has_huge_pages(load))?;
        let subsystems = [bdev, subsystem("nvmf", &calls)];
        let server = program.serve(rig.target_cpu, &subsystems, "Target Listening")?;
        Ok(Self { server, address })
    }

    pub fn process(&self) -> &Process {
        &self.server.process
    }

    pub fn measure(&self, rig: &Rig, load: Load<impl Into<Mix>>) -> Result<Throughput> {
        perf(rig, load, &self.address, SUBSYSTEM, self.process())
    }
}

/// A free port on this machine, in the fields of SPDK's transport id.
pub fn free_address(fabric: Fabric) -> Result<Value> {
    let ((transport, host), port) = (fabric.endpoint(), free_port()?.to_string());
    Ok(json!({ "trtype": transport, "adrfam": "IPv4", "traddr": host, "trsvcid": port }))
}

/// Runs `spdk_nvme_perf` on the host's core.
pub fn perf(
    rig: &Rig,
    load: Load<impl Into<Mix>>,
    address: &Value,
    subsystem: &str,
    server: &Process,
) -> Result<Throughput> {
    let mut perf =
        Program::new(rig, "spdk_nvme_perf", client_mebibytes(&load), has_huge_pages(&load))?;
    // It takes whole seconds. A run that has been stretched to one has room to warm up in.
    let seconds = rig.duration.as_secs_f64().ceil();
    let warmup = rig.duration.as_secs().div_ceil(5);
    let pattern = match load.kind.into() {
        Mix::Only(kind) => format!("rand{}", kind.name()),
        Mix::Mixed => format!("randrw -M {}", Mix::READ_PERCENT),
    };
    let flags = format!(
        "-w {pattern} -q {} -o {} -t {seconds} -a {warmup} -c [{}] -r",
        load.depth, load.bytes, rig.host_cpu
    );
    let fields = address.as_object().into_iter().flatten();
    let place = String::from_iter(
        fields.map(|(name, value)| format!("{name}:{} ", value.as_str().unwrap_or_default())),
    );
    perf.command.args(flags.split(' ')).arg(format!("{place}subnqn:{subsystem}"));
    let (printed, cores) =
        cores_used(server, || Process::spawn(&mut perf.command).wait().exited(0).stdout);
    let total = printed.lines().find(|line| line.starts_with("Total"));
    let iops = total.and_then(|line| line.split_whitespace().nth(2));
    let iops = iops.with_context(|| format!("no result in: {printed}"))?.parse()?;
    Ok(Throughput { iops, cores })
}

/// No request is split or waits for room in the queue, and TCP uses the volume's memory in place.
fn tuning<K>(fabric: Fabric, load: &Load<K>) -> Value {
    let in_capsule = if load.bytes <= MOST_IN_CAPSULE { load.bytes } else { 0 };
    json!({
        "trtype": fabric.endpoint().0,
        "in_capsule_data_size": in_capsule.max(BLOCK_BYTES),
        "max_io_size": load.bytes.max(128 << 10).next_power_of_two(),
        "max_queue_depth": (2 * load.depth).max(128),
        "zcopy": fabric == Fabric::Tcp,
    })
}

/// The guest is thrown away, so it may be reconfigured.
fn reserve_huge_pages(mebibytes: usize) {
    let script = format!(
        "echo {} >/proc/sys/vm/nr_hugepages; mkdir -p /dev/hugepages
         mountpoint -q /dev/hugepages || mount -t hugetlbfs none /dev/hugepages",
        mebibytes.div_ceil(2),
    );
    in_guest(&script).exited(0);
}
