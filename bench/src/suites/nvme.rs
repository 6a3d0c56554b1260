//! zcstore and SPDK as NVMe over Fabrics targets. SPDK's own initiator is the host of both.

use anyhow::Result;
use zcstore_harness::is_guest;
use zcstore_harness::nvme::Host;

use super::verbs;
use crate::load::{Kind, Load, READ, WRITE};
use crate::peers::spdk::nvmf::{self, Fabric};
use crate::rig::{Rig, idle_percent};
use crate::servers::NvmeTarget;

pub fn run(rig: &mut Rig) -> Result<()> {
    let long = |load| Load { bytes: 128 << 10, ..load };
    let (fabric, subject, loads) = match is_guest() {
        true => (Fabric::Rdma, "nvme-rdma", Kind::BOTH.map(verbs::load).into()),
        false => (
            Fabric::Tcp,
            "nvme-tcp",
            vec![READ, WRITE, READ.at_depth(1), WRITE.at_depth(1), long(READ), long(WRITE)],
        ),
    };
    for load in loads {
        let ours = |rig: &Rig| {
            let target = NvmeTarget::start(rig, fabric, &rig.target_flags(load.capacity, true))?;
            Ok(target.measure(rig, load)?.iops)
        };
        let peer = |rig: &Rig| Ok(nvmf::measure(rig, fabric, load)?.iops);
        rig.compare_rates(subject, load, ours, (&nvmf::name(fabric, load), peer))?;
    }
    rig.record("nvme-tcp target with an idle host", "% of a core", &mut |rig| {
        let target = NvmeTarget::start(rig, Fabric::Tcp, &rig.target_flags(1 << 20, false))?;
        let mut controller = target.connect(&Host::new("idle"))?;
        controller.write(0, &[1; 4096]);
        Ok(idle_percent(rig, &target.process))
    })
}
