//! `verbs` with both ends on one device, against bare RDMA, two NVMe-oF targets and `tcp`.

use anyhow::Result;
use zcstore_harness::Wire;

use crate::load::{BLOCK_BYTES, Kind, Load};
use crate::peers::spdk::nvmf::{self, Fabric};
use crate::peers::{nvme_of, perftest, require_rdma};
use crate::rig::{Rig, Run};
use crate::servers::Setup;

/// Small, since an emulated guest is slow to fault it in.
const CAPACITY: usize = 64 << 20;
const DEPTH: usize = 32;

pub fn load(kind: Kind) -> Load {
    Load { kind, depth: DEPTH, bytes: BLOCK_BYTES, capacity: CAPACITY }
}

pub fn iops(rig: &Rig, kind: Kind) -> Result<f64> {
    require_rdma().and_then(|()| Setup::relayed(Wire::Verbs).iops(rig, load(kind)))
}

pub fn run(rig: &mut Rig) -> Result<()> {
    for kind in Kind::BOTH {
        let load = load(kind);
        let peers: [(&str, Run); 4] = [
            ("perftest", &mut |rig| perftest::iops(rig, kind, DEPTH)),
            ("kernel NVMe-oF with fio", &mut |rig| nvme_of::iops(rig, kind, DEPTH, CAPACITY)),
            (&nvmf::name(Fabric::Rdma, load), &mut |rig| {
                Ok(nvmf::measure(rig, Fabric::Rdma, load)?.iops)
            }),
            ("zcstore on tcp", &mut |rig| Setup::relayed(Wire::Tcp).iops(rig, load)),
        ];
        for (name, peer) in peers {
            rig.compare(
                &format!("verbs {load}"),
                "IOPS",
                &mut |rig| iops(rig, kind),
                (name, &mut |rig| require_rdma().and_then(|()| peer(rig))),
            )?;
        }
    }
    Ok(())
}
