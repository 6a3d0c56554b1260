//! `tcp` on loopback, against the bare wire.

use anyhow::Result;
use zcstore_harness::Wire;

use crate::peers::bare_tcp;
use crate::rig::{Kind, Rig};

const CAPACITY: usize = 256 << 20;
const DEPTH: usize = 64;

pub fn run(rig: &mut Rig) -> Result<()> {
    for kind in Kind::BOTH {
        rig.compare(
            &format!("tcp {}, depth {DEPTH}", kind.name()),
            "k IOPS",
            &mut |rig| Ok(rig.iops(Wire::Tcp, kind, DEPTH, CAPACITY)? / 1e3),
            ("bare TCP exchange", &mut |rig| Ok(bare_tcp::iops(rig, kind, DEPTH, CAPACITY)? / 1e3)),
        )?;
    }
    Ok(())
}
