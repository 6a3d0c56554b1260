//! The kernel's NVMe over Fabrics target on a RAM disk, over RDMA, driven by fio through the
//! kernel's initiator. It reconfigures the kernel, so it runs only in a guest.

use anyhow::{Result, ensure};
use zcstore_harness::{in_guest, is_guest};

use super::{Missing, fio};
use crate::load::Kind;
use crate::rig::Rig;

const DISK: &str = "/dev/nvme0n1";

pub fn iops(rig: &Rig, kind: Kind, depth: usize, capacity: usize) -> Result<f64> {
    ensure!(is_guest(), Missing("it runs only under bench/in-guest".into()));
    ["fio", "nvme"].into_iter().try_for_each(super::require)?;
    if !std::fs::exists(DISK)? {
        export(capacity);
    }
    let flags = [
        format!("--filename={DISK}"),
        "--direct=1".into(),
        format!("--cpus_allowed={}", rig.host_cpu),
    ];
    fio::run(rig, "libaio", &flags, kind, depth)?.iops()
}

/// The RAM disk is written first, so that reads copy real pages.
fn export(capacity: usize) {
    let script = format!(
        "modprobe brd rd_nr=1 rd_size={kibibytes}; modprobe nvmet-rdma; modprobe nvme-rdma
         dd if=/dev/zero of=/dev/ram0 bs=1M count={mebibytes} oflag=direct
         cd /sys/kernel/config/nvmet
         mkdir -p subsystems/peer/namespaces/1 ports/1
         echo 1 >subsystems/peer/attr_allow_any_host
         echo /dev/ram0 >subsystems/peer/namespaces/1/device_path
         echo 1 >subsystems/peer/namespaces/1/enable
         echo rdma >ports/1/addr_trtype; echo ipv4 >ports/1/addr_adrfam
         echo 192.0.2.1 >ports/1/addr_traddr; echo 4420 >ports/1/addr_trsvcid
         ln -s $PWD/subsystems/peer ports/1/subsystems/
         nvme connect -t rdma -a 192.0.2.1 -s 4420 -n peer
         until [ -b {DISK} ]; do sleep 0.1; done",
        kibibytes = capacity >> 10,
        mebibytes = capacity >> 20,
    );
    in_guest(&script).exited(0);
}
