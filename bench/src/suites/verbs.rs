//! `verbs` with both ends on one device, against bare RDMA and the kernel's NVMe-oF.

use anyhow::Result;
use zcstore_harness::Wire;

use crate::peers::{nvme_of, perftest};
use crate::rig::{Kind, Rig};

/// Small, since an emulated guest is slow to fault it in.
const CAPACITY: usize = 64 << 20;
const DEPTH: usize = 32;

pub fn run(rig: &mut Rig) -> Result<()> {
    for kind in Kind::BOTH {
        let measure = format!("verbs {}, depth {DEPTH}", kind.name());
        let ours = &mut |rig: &Rig| rig.iops(Wire::Verbs, kind, DEPTH, CAPACITY);
        rig.compare(
            &measure,
            "IOPS",
            ours,
            ("perftest", &mut |rig| perftest::iops(rig, kind, DEPTH)),
        )?;
        let kernel = &mut |rig: &Rig| nvme_of::iops(rig, kind, DEPTH, CAPACITY);
        rig.compare(&measure, "IOPS", ours, ("kernel NVMe-oF with fio", kernel))?;
    }
    Ok(())
}
