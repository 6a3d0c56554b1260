//! SPDK's NVMe over Fabrics target on a malloc or RBD bdev, under SPDK's own perf tool, and its
//! vhost target. Each polls on a core of its own.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use zcstore_harness::{Process, in_guest, is_guest};
use zcstore_os::host;

use super::Missing;
use crate::rig::{BLOCK_BYTES, Load, Rig, Throughput, cores_used};

const SUBSYSTEM: &str = "nqn.2016-06.io.spdk:peer";
const TARGET: &str = "build/bin/nvmf_tgt";
const VHOST: &str = "build/bin/vhost";
const PERF: &str = "build/bin/spdk_nvme_perf";

/// What each program needs for its pools, besides the volume.
const TARGET_MEBIBYTES: usize = 512;
const PERF_MEBIBYTES: usize = 256;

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
pub fn name(fabric: Fabric, load: Load) -> String {
    let pages = if fabric == Fabric::Rdma || has_huge_pages(load) { "" } else { ", no huge pages" };
    format!("SPDK NVMe/{}{pages}", fabric.endpoint().0)
}

pub fn iops(rig: &Rig, build: Option<&Path>, fabric: Fabric, load: Load) -> Result<f64> {
    Ok(measure(rig, build, fabric, load, malloc_bdev(load))?.iops)
}

/// The same over TCP, on an image in the pool `rbd`.
pub fn on_rbd(
    rig: &Rig,
    build: Option<&Path>,
    load: Load,
    configuration: &Path,
    image: &str,
) -> Result<Throughput> {
    let volume = json!({
    "name": "volume",
    "pool_name": "rbd",
    "rbd_name": image,
    "block_size": BLOCK_BYTES,
    "cluster_name": "cluster",
    });
    let cluster = json!({ "name": "cluster", "user_id": "admin", "config_file": configuration });
    let calls = [call("bdev_rbd_register_cluster", cluster), call("bdev_rbd_create", volume)];
    measure(rig, build, Fabric::Tcp, load, json!({ "subsystem": "bdev", "config": calls }))
}

fn measure(
    rig: &Rig,
    build: Option<&Path>,
    fabric: Fabric,
    load: Load,
    bdev: Value,
) -> Result<Throughput> {
    let build = find(build, &[TARGET, PERF])?;
    if fabric == Fabric::Rdma {
        ensure!(is_guest(), Missing("it runs only under bench/in-guest".into()));
        reserve_huge_pages(load);
    }
    let (folder, huge) = (zcstore_harness::tempdir()?, has_huge_pages(load));
    let command = |program, mebibytes| command(build, program, folder.path(), mebibytes, huge);
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let mut target = start_server(
        rig,
        command(TARGET, TARGET_MEBIBYTES + (load.capacity >> 20)),
        folder.path(),
        &configuration(fabric, port, load, bdev),
        huge,
    )?;
    target.logs("Target Listening");

    // It takes whole seconds.
    let [seconds, warmup] = [rig.duration, rig.warmup()].map(|time| time.as_secs_f64().ceil());
    let Load { kind, depth, bytes, .. } = load;
    let (transport, address) = fabric.endpoint();
    let flags = format!("-w rand{} -q {depth} -o {bytes} -t {seconds} -a {warmup}", kind.name());
    let mut perf = command(PERF, PERF_MEBIBYTES);
    perf.args(flags.split(' ')).args(["-c", &format!("[{}]", rig.host_cpu), "-r"]).arg(format!(
        "trtype:{transport} adrfam:IPv4 traddr:{address} trsvcid:{port} subnqn:{SUBSYSTEM}"
    ));
    let (printed, cores) =
        cores_used(&target, || Process::spawn(&mut perf).wait().exited(0).stdout);
    // A client of Ceph that is killed holds up the next writer.
    target.stop();
    let total = printed.lines().find(|line| line.starts_with("Total"));
    let iops = total.and_then(|line| line.split_whitespace().nth(2));
    Ok(Throughput {
        iops: iops.with_context(|| format!("no result in: {printed}"))?.parse()?,
        cores,
    })
}

/// SPDK's vhost target on a malloc bdev, and its socket in `folder`.
pub fn serve_vhost(
    rig: &Rig,
    build: Option<&Path>,
    folder: &Path,
    load: Load,
) -> Result<(Process, PathBuf)> {
    let build = find(build, &[VHOST])?;
    ensure!(has_huge_pages(load), Missing("its vhost target needs huge pages".into()));
    let controller =
        call("vhost_create_blk_controller", json!({ "ctrlr": "socket", "dev_name": "volume" }));
    let config = json!({ "subsystems": [malloc_bdev(load), { "subsystem": "vhost_blk", "config": [controller] }] });
    let mut vhost = command(build, VHOST, folder, TARGET_MEBIBYTES + (load.capacity >> 20), true);
    vhost.arg("-S").arg(folder);
    let (server, socket) =
        (start_server(rig, vhost, folder, &config, true)?, folder.join("socket"));
    server.logs("binding succeeded");
    Ok((server, socket))
}

fn find<'a>(build: Option<&'a Path>, programs: &[&str]) -> Result<&'a Path> {
    let build = build.ok_or(Missing("name a build with --spdk or ZCSTORE_SPDK".into()))?;
    for program in programs.iter().map(|program| build.join(program)) {
        ensure!(program.is_file(), Missing(format!("there is no {}", program.display())));
    }
    Ok(build)
}

fn command(build: &Path, program: &str, folder: &Path, mebibytes: usize, huge: bool) -> Command {
    let mut command = Command::new(build.join(program));
    // DPDK keeps its files in the runtime directory.
    command.env("RUNTIME_DIRECTORY", folder);
    command.env("LD_LIBRARY_PATH", build.join("build/lib"));
    command.args(["-s", &mebibytes.to_string(), "--iova-mode", "va"]);
    command.args((!huge).then_some("--no-huge"));
    command
}

fn start_server(
    rig: &Rig,
    mut server: Command,
    folder: &Path,
    config: &Value,
    huge: bool,
) -> Result<Process> {
    let path = folder.join("config.json");
    std::fs::write(&path, config.to_string())?;
    server.args(["--no-pci", "--disable-cpumask-locks", "--num-trace-entries", "0"]);
    server.args(["-m", &format!("[{}]", rig.target_cpu)]).args(huge.then_some("--huge-unlink"));
    Ok(Process::spawn(server.arg("--json").arg(path).arg("--rpc-socket").arg(folder.join("rpc"))))
}

fn call(method: &str, params: Value) -> Value {
    json!({ "method": method, "params": params })
}

fn malloc_bdev(load: Load) -> Value {
    let volume = json!({ "name": "volume", "block_size": BLOCK_BYTES, "num_blocks": load.capacity / BLOCK_BYTES });
    json!({ "subsystem": "bdev", "config": [call("bdev_malloc_create", volume)] })
}

/// A write's data travels with its command, no request is split, and TCP sends straight from the
/// volume's memory.
fn configuration(fabric: Fabric, port: u16, load: Load, bdev: Value) -> Value {
    let (transport, address) = fabric.endpoint();
    let tuning = json!({
        "trtype": transport,
        "in_capsule_data_size": BLOCK_BYTES,
        "max_io_size": load.bytes.max(128 << 10),
        "zcopy": fabric == Fabric::Tcp,
    });
    let listener = json!({
        "trtype": transport, "adrfam": "IPv4", "traddr": address, "trsvcid": port.to_string(),
    });
    let namespace = json!({ "nqn": SUBSYSTEM, "namespace": { "bdev_name": "volume" } });
    let nvmf = [
        call("nvmf_create_transport", tuning),
        call("nvmf_create_subsystem", json!({ "nqn": SUBSYSTEM, "allow_any_host": true })),
        call("nvmf_subsystem_add_ns", namespace),
        call(
            "nvmf_subsystem_add_listener",
            json!({ "nqn": SUBSYSTEM, "listen_address": listener }),
        ),
    ];
    json!({ "subsystems": [
        bdev,
        { "subsystem": "nvmf", "config": nvmf },
    ]})
}

fn mebibytes(load: Load) -> usize {
    TARGET_MEBIBYTES + PERF_MEBIBYTES + (load.capacity >> 20)
}

/// Whether enough are reserved already, and this user may take them.
pub fn has_huge_pages(load: Load) -> bool {
    let reserved = host::kibibytes("/proc/meminfo", "Hugetlb:").unwrap_or(0);
    reserved as usize >> 20 >= mebibytes(load) && tempfile::tempfile_in("/dev/hugepages").is_ok()
}

/// The guest is thrown away, so it may be reconfigured.
fn reserve_huge_pages(load: Load) {
    let script = format!(
        "echo {} >/proc/sys/vm/nr_hugepages; mkdir -p /dev/hugepages
         mountpoint -q /dev/hugepages || mount -t hugetlbfs none /dev/hugepages",
        mebibytes(load).div_ceil(2),
    );
    in_guest(&script).exited(0);
}
